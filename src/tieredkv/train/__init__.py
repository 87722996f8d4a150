"""Tuning a model with its memory in place. It needs the `tune` extra."""

from tieredkv.errors import require_extra

require_extra("tune", "accelerate", "peft", "matplotlib")

from tieredkv.train.tuning import Tuned, tune  # noqa: E402

__all__ = ["Tuned", "tune"]
