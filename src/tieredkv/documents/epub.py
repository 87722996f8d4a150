"""EPUB books: the chapters, in the order of the spine."""

import re
from collections.abc import Iterator
from typing import IO

from tieredkv.documents import html
from tieredkv.documents.decoding import decode
from tieredkv.documents.package import Package
from tieredkv.documents.reading import Part, Reading

CONTAINER = "META-INF/container.xml"
_ENCRYPTION = "META-INF/encryption.xml"
_UNSEEN = html.UNSEEN | {"title"}  # each chapter repeats the book's
_DEFINITIONS = re.compile(r"<!DOCTYPE[^\[>]{0,500}\[(.*?)(?:\]\s*>|\Z)", re.DOTALL)
_NESTED_ENTITY = re.compile(r"&\w+;")


def read(file: IO[bytes], reading: Reading) -> Iterator[Part]:
    package = Package(file, reading)
    chapters = _chapters(package, reading)
    if _encrypted(package) & set(chapters):  # books with no DRM list their fonts there
        raise reading.refusal("is encrypted with DRM: only a copy without it can be read")
    if missing := [name for name in chapters if name not in package]:
        if missing == chapters:
            raise reading.refusal("is broken: it lacks all its chapters")
        reading.note(f"{reading.name} lacks {len(missing)} of its {len(chapters)} chapters, such as {missing[0]}")
        chapters = [name for name in chapters if name in package]

    size, done, gap = package.admit(chapters), 0, ""
    # The format fixes the encoding, so the user's is for other files.
    own_encoding = Reading(reading.name, None, reading.note)
    for name in chapters:
        with package.open(name) as chapter:
            markup = _without_definitions(decode(chapter, own_encoding, html.declared_encoding), package)
            for index, text in enumerate(filter(None, html.shown_text(markup, _UNSEEN))):
                reading.done = (done + chapter.tell()) / size
                yield Part(text if index else gap + text)
                gap = "\n"
        done += package.size(name)


def _chapters(package: Package, reading: Reading) -> list[str]:
    roots = [found["full-path"] for _, found in package.elements(CONTAINER) if "full-path" in found]
    if not roots:
        raise reading.refusal(f"is broken: {CONTAINER} names no book")
    root = package.resolve("", roots[0])
    elements = package.elements(root)
    links = {
        found.get("id"): found["href"]
        for tag, found in elements
        if tag == "item" and "href" in found and not found.get("media-type", "").startswith("image/")
    }
    spine = [found.get("idref") for tag, found in elements if tag == "itemref"]
    return list(dict.fromkeys(package.resolve(root, links[key]) for key in spine if key in links))


def _encrypted(package: Package) -> set[str]:
    elements = package.elements(_ENCRYPTION) if _ENCRYPTION in package else []
    return {package.resolve("", found.get("URI", "")) for tag, found in elements if tag == "CipherReference"}


def _without_definitions(markup: Iterator[str], package: Package) -> Iterator[str]:
    """Old books define &nbsp; and the like, which the HTML parser knows. It would show the definitions as text."""
    start = next(markup, "")
    if found := _DEFINITIONS.search(start):
        if _NESTED_ENTITY.search(found[1]):
            package.refuse_entities()
        start = start[found.end() :]
    yield start
    yield from markup
