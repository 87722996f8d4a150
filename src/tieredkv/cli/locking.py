"""Keeping two commands from saving over each other's text."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from tieredkv.atomic import hidden_beside
from tieredkv.errors import StateError


@contextmanager
def holding(state: Path | None) -> Iterator[None]:
    """Refuses at once a state that another command may save, or that cannot be saved, before work that would be lost.

    The lock is the system's, so it ends with the process.
    """
    if state is None:
        yield
        return
    path = hidden_beside(state, "tieredkv-lock")
    lock = FileLock(path, blocking=False)
    try:
        os.listdir(path.parent)  # noqa: PTH208 (filelock would make the folder)
        lock.acquire()
    except Timeout:
        raise StateError(f"{state} is in use by another command: wait for it, or read it with --from") from None
    except OSError as error:
        raise StateError(f"cannot save {state} in {state.parent}: {error.strerror}") from None
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()
        lock.release()
