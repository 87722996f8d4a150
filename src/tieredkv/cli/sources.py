"""Which file each source of an archive is. A file has many names, and a name means other files in other folders."""

import hashlib
import json
import os

from tieredkv.archive.passage import CONVERSATION, UNNAMED
from tieredkv.checked import parsed
from tieredkv.documents import name_of
from tieredkv.errors import StateError

FILES_NOTE = "files"


class Sources:
    """`notes` keep a digest of each name and of its real path, so nothing that is forgotten stays in them."""

    def __init__(self, names: list[str], notes: dict[str, str]) -> None:
        try:
            known = parsed(dict[str, str], str(notes.get(FILES_NOTE, "{}")))
        except ValueError as error:
            raise StateError(f"the state has a note named {FILES_NOTE!r} that no command wrote ({error})") from None
        files = [name for name in names if name not in (CONVERSATION, UNNAMED) and "\0" not in name]
        self._name_at = {known.get(_digest(name)) or _place(name): name for name in files}
        self._taken = {CONVERSATION, UNNAMED, *names}

    @property
    def notes(self) -> dict[str, str]:
        return {FILES_NOTE: json.dumps({_digest(name): place for place, name in self._name_at.items()})}

    def find(self, path: str | os.PathLike[str]) -> str | None:
        return None if "\0" in os.fspath(path) else self._name_at.get(_place(path))

    def name(self, path: str | os.PathLike[str]) -> str:
        """The name that it has, or else the path as it was given, made longer if that is taken."""
        if not (name := self.find(path)):
            given, real = name_of(os.path.normpath(path)), name_of(os.path.realpath(path))
            names = [given, real, *(f"{real} ({number})" for number in range(2, 100))]
            self._name_at[_place(path)] = name = next(each for each in names if each not in self._taken)
            self._taken.add(name)
        return name


def _place(path: str | os.PathLike[str]) -> str:
    return _digest(os.path.realpath(path))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]
