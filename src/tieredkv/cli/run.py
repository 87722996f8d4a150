"""`tieredkv run`."""

from tieredkv.errors import UnsupportedError


def run() -> None:
    """Read files, then continue them or answer a prompt."""
    raise UnsupportedError("run is not built yet")
