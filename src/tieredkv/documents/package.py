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
_LARGEST_INDEX = 8 * 2**20  # bytes of a member whose elements are all kept


class Package:
    """Tags are given as `namespace name`, and attributes by their name alone."""

    def __init__(self, file: IO[bytes], reading: Reading) -> None:
        self._reading = reading
        self._limit = unpacking_limit(file.seek(0, io.SEEK_END))
        self._admitted = 0
        self._zip = zipfile.ZipFile(file)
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
        end: Callable[[str], None] | None = None,
        text: Callable[[str], None] | None = None,
    ) -> Iterator[int]:
        """Reports the XML of a member as it is read, and yields the size of each block that is done."""
        parser = expat.ParserCreate(namespace_separator=" ")
        parser.buffer_text = True
        parser.StartElementHandler = lambda tag, found: start(tag, {local(key): found[key] for key in found})
        parser.EndElementHandler, parser.CharacterDataHandler = end, text
        parser.EntityDeclHandler = self.refuse_entities
        with self.open(name) as member:
            # Expat may start an unfinished tag again with each block, so the blocks grow with such a tag.
            while block := member.read(max(_BLOCK, member.tell() - parser.CurrentByteIndex)):
                parser.Parse(block)
                yield len(block)
        parser.Parse(b"", True)

    def elements(self, name: str) -> list[tuple[str, Attributes]]:
        """Every element of a member that lists others, with no namespaces."""
        if self.admit([name]) > _LARGEST_INDEX:
            raise self._reading.refusal(over_limit(_LARGEST_INDEX))
        found: list[tuple[str, Attributes]] = []
        for _ in self.parse(name, lambda tag, attributes: found.append((local(tag), attributes))):
            pass
        return found

    def resolve(self, base: str, link: str) -> str:
        """The member that `link` in the member `base` leads to."""
        literal, unquoted = (posixpath.join(posixpath.dirname(base), each) for each in (link, unquote(link)))
        return posixpath.normpath(literal if literal in self else unquoted).lstrip("/")

    def refuse_entities(self, *_: object) -> NoReturn:
        raise self._reading.refusal("looks like an XML entity bomb: it defines entities, and the limit is none")


def local(tag: str) -> str:
    return tag.rpartition(" ")[2]


def _key(name: str) -> str:
    return posixpath.normpath(name.replace("\\", "/")).lstrip("/").lower()
