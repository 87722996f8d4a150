"""EPUB books: the chapters, in the order of the spine, each read as HTML."""

import posixpath
import re
import zipfile
from collections.abc import Iterator
from typing import IO
from urllib.parse import unquote

import turbohtml

from tieredkv.documents import html
from tieredkv.documents.reading import Part, Reading, UnreadableError

CONTAINER = "META-INF/container.xml"
_ENCRYPTION = "META-INF/encryption.xml"
_NOT_TEXT = re.compile(r"image/(?!svg)|audio/|video/|font/|application/(pdf|octet-stream)")
# A doctype with definitions, at the start only: further on, a chapter may quote one.
_DEFINITIONS = re.compile(r"(?>\s|<\?.*?\?>|<!--.*?-->)*+<!DOCTYPE[^\[>]*+\[(.*?)]\s*>", re.DOTALL)
_ENTITY = re.compile(r"""<!ENTITY\s+([\w.-]+)\s+(?:"([^"]*)"|'([^']*)')""")
_REFERENCE = re.compile(r"&([\w.-]+);")


def read(file: IO[bytes], reading: Reading) -> Iterator[Part]:
    book = _Book(file, reading)
    chapters = book.spine()
    if book.encrypted() & set(chapters):  # books with no DRM list their fonts there
        raise reading.refusal("is encrypted with DRM: only a copy without it can be read")
    if missing := [name for name in chapters if name not in book]:
        if len(missing) == len(chapters):
            raise reading.refusal("is broken: it lacks all its chapters")
        reading.note(f"{reading.name} lacks {len(missing)} of its {len(chapters)} chapters, such as {missing[0]}")

    unread, gap = [], ""
    for name, media_type in chapters.items():
        if name not in book:
            continue
        markup = None if _NOT_TEXT.match(media_type) else book.markup(name)
        if markup is None:
            unread.append(name)
        elif text := html.markdown(html.from_xhtml(_expanded(markup, reading)), "title"):  # each repeats the book's
            yield Part(f"{gap}{text}\n")
            gap = "\n"
    if unread:
        reading.note(f"{reading.name} has no readable text in {len(unread)} of its chapters, such as {unread[0]}")


def _expanded(markup: str, reading: Reading) -> str:
    """Old books define entities of their own, which an HTML parser would show as text."""
    if not (found := _DEFINITIONS.match(markup)):
        return markup
    entities = {name: double or single for name, double, single in _ENTITY.findall(found[1])}
    if any(name in entities for value in entities.values() for name in _REFERENCE.findall(value)):
        raise reading.refusal("looks like an XML entity bomb: it defines entities by other entities")
    return _REFERENCE.sub(lambda used: entities.get(used[1], used[0]), markup[found.end() :])


class _Book:
    def __init__(self, file: IO[bytes], reading: Reading) -> None:
        self._reading = reading
        self._zip = zipfile.ZipFile(file)
        # Writers on Windows are careless of case and of the slash.
        self._members = {name.replace("\\", "/").lower(): name for name in self._zip.namelist()}

    def __contains__(self, name: str) -> bool:
        return name.lower() in self._members

    def markup(self, name: str) -> str | None:
        """None if the member is binary. The format fixes the encoding, so the user's is for other files."""
        data = self._zip.read(self._members[name.lower()])
        try:
            return html.decoded(data, Reading(self._reading.name, None, self._reading.note))
        except UnreadableError:
            return None

    def spine(self) -> dict[str, str]:
        """The name and media type of each chapter."""
        roots = [self._resolve("", each.get("full-path", "")) for each in self._elements(CONTAINER, "rootfile")]
        if not roots or roots[0] not in self:
            raise self._reading.refusal(f"is broken: {CONTAINER} names no book that it holds")
        items = {item.get("id"): item for item in self._elements(roots[0], "item")}
        chapters = {}
        for reference in self._elements(roots[0], "itemref"):
            item = items.get(key := reference.get("idref", ""), {"href": key})
            if not re.search("html|svg", item.get("media-type", "")):
                item = items.get(item.get("fallback", ""), item)
            chapters[self._resolve(roots[0], item.get("href", key))] = item.get("media-type", "")
        return chapters

    def encrypted(self) -> set[str]:
        return {self._resolve("", each.get("uri", "")) for each in self._elements(_ENCRYPTION, "cipherreference")}

    def _elements(self, name: str, tag: str) -> list[dict[str, str]]:
        """The attributes of each. An HTML parser forgives the faults that the indexes of real books have."""
        page = turbohtml.parse(html.from_xhtml(name in self and self.markup(name) or ""))
        found = page.find_all(re.compile(f"(^|:){tag}$"))
        return [{key: each.attr(key) or "" for key in each.attrs} for each in found]

    def _resolve(self, base: str, link: str) -> str:
        paths = [posixpath.join(posixpath.dirname(base), each) for each in (link, unquote(link.partition("#")[0]))]
        literal, unquoted = (posixpath.normpath(path).lstrip("/") for path in paths)
        return literal if literal in self else unquoted
