"""Replacing a file in one step."""

import hashlib
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

DRAFT = ".tieredkv-draft"  # ends the name of what is not yet whole
PRIVATE = 0o600  # for a file that quotes the user's text


def replace_file(path: str | os.PathLike[str], data: bytes, mode: int = 0o666) -> None:
    with replacing(path, mode) as file:
        file.write(data)


@contextmanager
def replacing(path: str | os.PathLike[str], mode: int = 0o666) -> Iterator[BinaryIO]:
    """Whatever happens, `path` is either the old file or the whole new one.

    Links and permissions are kept, so `mode` is that of a new file.
    """
    target = Path(path).resolve()
    remove_drafts(target)
    draft = hidden_beside(target, secrets.token_hex(8) + DRAFT)
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if target.exists():
                draft.chmod(target.stat().st_mode)
            with suppress(OSError):  # some file systems have no locks
                _claim(file)
            yield file
            file.flush()
            os.fsync(file.fileno())
            if sys.platform == "win32":  # which renames no open file
                file.close()
            draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def remove_drafts(path: str | os.PathLike[str]) -> None:
    """Those of `path` that a killed process left."""
    pattern = hidden_beside(path, f"*{DRAFT}")
    for draft in pattern.parent.glob(pattern.name):
        with suppress(OSError):
            with draft.open("rb") as file:
                _claim(file)
            draft.unlink()


def hidden_beside(path: str | os.PathLike[str], ending: str) -> Path:
    """A name that belongs to `path`, and is short however long that one is."""
    target = Path(path).resolve()
    return target.parent / f".{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]}.{ending}"


def _claim(file: BinaryIO) -> None:
    """Raises OSError while its writer lives. Windows refuses to remove an open file anyway."""
    if sys.platform != "win32":
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
