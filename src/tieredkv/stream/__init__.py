"""Text in and text out, in constant memory."""

from tieredkv.stream.stream import Stream

__all__ = ["Stream"]
