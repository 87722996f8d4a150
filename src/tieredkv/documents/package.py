"""A zip file of XML, as Word documents and EPUB books are."""

import io
import posixpath
import zipfile
from collections.abc import Callable, Iterable, Iterator
from typing import IO, NoReturn
from urllib.parse import unquote
from xml.parsers import expat

from tieredkv.documents.limits import over_limit, unpacking_limit
from tieredkv.documents.reading import Reading

Attributes = dict[str, str]
_BLOCK = 2**18
_ENCRYPTED = 0x1
_DEEPEST = 1000  # elements inside each other, each of which costs the parser memory
_LARGEST_INDEX = 8 * 2**20  # bytes of a member whose elements are all kept


class Package:
    """Tags and attributes are given with no namespace."""

    def __init__(self, file: IO[bytes], reading: Reading) -> None:
        self._reading = reading
        self._limit = unpacking_limit(file.seek(0, io.SEEK_END))
        self._admitted = 0
        try:
            self._zip = zipfile.ZipFile(file)
        except zipfile.BadZipFile:
            raise reading.refusal("is broken: it is cut short, or the index at its end is damaged") from None
        # Writers on Windows are careless of case and of the slash.
        self._members = {_key(member.filename): member for member in self._zip.infolist()}

    def __contains__(self, name: str) -> bool:
        return _key(name) in self._members

    def size(self, name: str) -> int:
        if name not in self:
            raise self._reading.refusal(f"is broken: it lacks {name}")
        return self._members[_key(name)].file_size

    def admit(self, names: Iterable[str]) -> int:
        """Refuses a bomb before it is unpacked, and gives the size. zipfile never gives more than is declared."""
        size = sum(map(self.size, names))
        self._admitted += size
        if self._admitted > self._limit:
            raise self._reading.refusal(over_limit(self._limit))
        return size

    def open(self, name: str) -> IO[bytes]:
        member = self._members[_key(name)]
        if member.flag_bits & _ENCRYPTED:
            raise self._reading.refusal("is encrypted: save a copy without the password")
        # Neither format allows another method, and zipfile unpacks those without a bound.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise self._reading.refusal(f"is broken: {name} is compressed by a method other than deflate")
        return self._zip.open(member)

    def parse(
        self,
        name: str,
        start: Callable[[str, Attributes], None],
        end: Callable[[str], None] = lambda tag: None,
        text: Callable[[str], None] | None = None,
    ) -> Iterator[int]:
        """Reports the XML of a member as it is read, and yields the size of each block that is done."""
        depth = 0

        def enter(tag: str, found: Attributes) -> None:
            nonlocal depth
            if (depth := depth + 1) > _DEEPEST:
                raise self._reading.refusal(f"looks like an XML bomb: it nests deeper than the limit of {_DEEPEST:,}")
            start(_local(tag), {_local(key): found[key] for key in found})

        def leave(tag: str) -> None:
            nonlocal depth
            depth -= 1
            end(_local(tag))

        parser = expat.ParserCreate(namespace_separator=" ")
        parser.buffer_text = True
        parser.StartElementHandler, parser.EndElementHandler, parser.CharacterDataHandler = enter, leave, text
        parser.EntityDeclHandler = self.refuse_entities
        with self.open(name) as member:
            # Expat may start an unfinished tag again with each block, so the blocks grow with such a tag.
            while block := member.read(max(_BLOCK, member.tell() - parser.CurrentByteIndex)):
                parser.Parse(block)
                yield len(block)
        parser.Parse(b"", True)

    def elements(self, name: str) -> list[tuple[str, Attributes]]:
        """Every element of a member that lists others."""
        if self.admit([name]) > _LARGEST_INDEX:
            raise self._reading.refusal(over_limit(_LARGEST_INDEX))
        found: list[tuple[str, Attributes]] = []
        for _ in self.parse(name, lambda tag, attributes: found.append((tag, attributes))):
            pass
        return found

    def resolve(self, base: str, link: str) -> str:
        """The member that `link` in the member `base` leads to."""
        literal, unquoted = (posixpath.join(posixpath.dirname(base), each) for each in (link, unquote(link)))
        return posixpath.normpath(literal if literal in self else unquoted).lstrip("/")

    def refuse_entities(self, *_: object) -> NoReturn:
        raise self._reading.refusal("looks like an XML entity bomb: it defines entities, and the limit is none")


def _local(tag: str) -> str:
    return tag.rpartition(" ")[2]


def _key(name: str) -> str:
    return posixpath.normpath(name.replace("\\", "/")).lstrip("/").lower()
