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
    draft, file = _new_draft(target, mode)
    try:
        with file:
            if target.exists():
                draft.chmod(target.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
            if sys.platform == "win32":  # which renames no open file
                file.close()
            draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def remove_drafts(path: str | os.PathLike[str]) -> None:
    """Those of `path` that a killed process left. A living writer holds a lock on its own."""
    pattern = hidden_beside(path, f"*{DRAFT}")
    for draft in pattern.parent.glob(pattern.name):
        with suppress(OSError):
            if sys.platform == "win32":  # which removes no open file
                draft.unlink()
                continue
            with draft.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                draft.unlink()


def hidden_beside(path: str | os.PathLike[str], ending: str) -> Path:
    """A name that belongs to `path`, and is short however long that one is."""
    target = Path(path).resolve()
    return target.parent / f".{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]}.{ending}"


def _new_draft(target: Path, mode: int) -> tuple[Path, BinaryIO]:
    while True:
        draft = hidden_beside(target, secrets.token_hex(8) + DRAFT)
        file = open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode))  # noqa: SIM115 (it is returned)
        if sys.platform != "win32":
            with suppress(OSError):  # some file systems have no locks
                fcntl.flock(file, fcntl.LOCK_EX)
        if draft.exists():  # until it was locked, another writer could take it for a dead one
            return draft, file
        file.close()
