"""An office file while it is mended, before anydoc reads it."""

import io
import posixpath
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from typing import TypeAlias
from urllib.parse import unquote

from lxml import etree

from tieredkv.documents.reading import Reading

SLIDE = "\ufdd1"  # a paragraph of this starts each slide, since anydoc runs them together
PADDED = "\ufdd3"  # before a clause's number that has two digits, as 01 does
CHUNK = "\ufdd2"  # on both sides of an index into `Source.chunks`
Element: TypeAlias = etree._Element


class Source:
    def __init__(self, data: bytes, reading: Reading) -> None:
        self.data, self.reading = data, reading
        self.unread: set[str] = set()  # what the note names
        self.chunks: list[bytes] = []  # whole documents that stand in the text
        self.sheet: str | None = None  # the first one's name, which anydoc leaves out if there is no other
        self.members: dict[str, bytes] = {}
        self.batches: defaultdict[int, dict[str, bytes]] = defaultdict(dict)  # of members too large to read at once
        self._spellings: dict[str, str] = {}  # writers on Windows are careless of case and of the slash

    def unpack(self) -> None:
        """Leaves out pictures, films and embedded files, which anydoc would keep in memory."""
        with zipfile.ZipFile(io.BytesIO(self.data)) as archive:
            for name in archive.namelist():
                if not {"media", "embeddings", "Pictures", "fonts"} & set(name.split("/")[:-1]):
                    self.members[name.replace("\\", "/").lstrip("/")] = archive.read(name)
        self._spellings = {name.lower(): name for name in self.members}

    def _respell(self, name: str) -> str:
        if name not in self.members and (stored := self._spellings.get(unquote(name).lower())):
            self.members[name] = self.members[stored]
        return name

    def packed(self) -> Iterator[bytes]:
        """The mended file, once for each batch."""
        for batch in self.batches.values() or [{}]:
            with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
                for name, data in (self.members | batch).items():
                    archive.writestr(name, data)
            yield file.getvalue() if self.members else self.data

    def xml(self, name: str) -> Element:
        """An empty element if there is no such member."""
        parser = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True)
        root = etree.fromstring(self.members.get(self._respell(name)) or b"<none/>", parser)
        if (definitions := root.getroottree().docinfo.internalDTD) is not None and definitions.entities():
            raise self.reading.refusal("looks like an XML entity bomb: it defines entities, and the limit is none")
        return root

    def store(self, name: str, root: Element) -> None:
        self.members[name] = etree.tostring(root, encoding="utf-8")

    def related(self, name: str) -> dict[str, tuple[str, str]]:
        """The kind and name of each member that `name` refers to, by the id of the link."""
        folder, file = posixpath.split(name)
        found = {}
        for link in self.xml(posixpath.join(folder, "_rels", f"{file}.rels")):
            target = posixpath.normpath(posixpath.join(folder, link.get("Target", ""))).lstrip("/")
            kind = link.get("Type", "").rpartition("/")[2]
            found[link.get("Id", target)] = kind, self._respell(target)
        return found

    def main(self, usual: str) -> str:
        return dict(self.related("").values()).get("officeDocument", usual)


def add_margins(body: Element, margins: list[tuple[str, Element]]) -> None:
    """Headers go before the text and footers after it, once, though each section repeats them."""
    distinct = {("header" in kind, "".join(margin.itertext())): margin for kind, margin in margins}
    for (is_header, _), margin in distinct.items():
        place = 0 if is_header else len(body)
        body[place:place] = list(margin)


def attribute(element: Element | None, name: str = "val") -> str:
    """In whichever namespace, since strict and transitional files differ in that."""
    found = [] if element is None else element.items()
    return next((value for key, value in found if key.endswith("}" + name)), "")
