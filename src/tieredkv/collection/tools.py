"""The MCP server, whose tools search and read a collection. They reach its archive, and never a file."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from importlib.metadata import version
from itertools import groupby
from typing import Annotated

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from pydantic import Field

from tieredkv.archive import ranking
from tieredkv.archive.archive import Archive
from tieredkv.archive.passage import Passage
from tieredkv.collection.collection import Collection

PIECE = 8000  # characters that one `read` gives
PATIENCE = 20.0  # seconds that a call waits for the first indexing. Many clients give up after 60
_UNFINISHED = "[The documents are still being indexed, so some are missing. Try again in a while.]"
_PLACE = re.compile(r"lines? (?P<line>\d{1,15})(-\d+)?|(.*, )?page (?P<page>\d{1,15})")


def create(collection: Collection) -> MCPServer:
    names = ", ".join(collection.names)
    instructions = f"The user's documents in {names}. Find passages with `search`, then `read` around the best."
    server = MCPServer("tieredkv", instructions=instructions, version=version("tieredkv"), log_level="WARNING")
    hints = ToolAnnotations(read_only_hint=True, open_world_hint=False)

    def documents() -> tuple[Archive, str]:
        is_ready = collection.is_ready.wait(PATIENCE)
        return collection.current(), "" if is_ready else f"\n\n{_UNFINISHED}"

    @server.tool(
        description=f"Search the user's documents ({names}). Gives short passages, best first, each under its [place]. "
        "Pass a place to `read` for the text around it. It matches words, not meaning: use the names and terms that "
        "the text would have, and try other words if nothing fits.",
        annotations=hints,
        structured_output=False,
    )
    def search(
        query: Annotated[str, Field(min_length=1, max_length=10_000, description="Words or a question. No syntax.")],
        limit: Annotated[int, Field(ge=1, le=100, description="The most passages to give.")] = 8,
    ) -> str:
        archive, caveat = documents()
        found = "\n\n".join(f"[{each.place}]\n{each.text.strip()}" for each in ranking.search(archive, query, limit))
        return (found or 'No passage matches. Try other words, or list the documents: `read` with source "".') + caveat

    @server.tool(
        description=f"Read up to {PIECE:,} characters of a document as text, from its beginning or from a place, line "
        "or page. If there is more, the last line says how to go on. For a folder it lists the documents.",
        annotations=hints,
        structured_output=False,
    )
    def read(
        source: Annotated[
            str,
            Field(
                max_length=10_000,
                description='A name or a place from `search`, such as "docs/a.md" or "docs/b.pdf, page 3". '
                'A folder\'s name, or "" for all, gives a list.',
            ),
        ],
        line: Annotated[int | None, Field(ge=1, description="Begin at this line.")] = None,
        page: Annotated[int | None, Field(ge=1, description="Begin at this page of a PDF.")] = None,
        start: Annotated[int | None, Field(ge=0, description="Begin at this character, to go on reading.")] = None,
    ) -> str:
        archive, caveat = documents()
        try:
            return excerpt(archive, source, line, page, start) + caveat
        except ToolError as error:
            raise ToolError(f"{error}{caveat}") from None

    return server


def excerpt(archive: Archive, source: str, line: int | None, page: int | None, start: int | None) -> str:
    """`start` counts before `line`, that before `page`, and each of them before the place in `source`."""
    name, within = _split(archive, source)
    if not (positions := archive.of_source(name)):
        archive, name, within = _listing(archive, source), source or "documents", ""
        positions = archive.of_source(name)
    if within and not (line or page or start is not None):
        if place := _PLACE.fullmatch(within):
            line, page = int(place["line"] or 0), int(place["page"] or 0)
        else:
            start = next((each.start for each in map(archive.passage, positions) if each.section == within), None)
            if start is None:
                raise ToolError(f"{name} has no part {within!r}. Give its name alone, or a place from `search`.")
    if start is None:
        start = _start_of(archive, positions, line, page)
    last = archive.passage(positions[-1])
    size = last.start + len(last.text)
    extent = f"{size:,} characters, to " + (f"page {last.page}" if last.page else f"line {_last_line(last)}")
    if start >= size:
        raise ToolError(f"That is past the end of {name}, which has {extent}.")
    blocks = []
    for _, run in groupby(_piece(archive, positions, start), lambda each: (each.page, each.section)):
        passages = list(run)
        whole = passages[0]._replace(text="".join(each.text for each in passages))
        blocks.append(f"[{whole.place}]\n" + whole.text.strip("\n"))
        start = passages[-1].start + len(passages[-1].text)
    blocks.append(f"[It has {extent}. To go on, read it with start={start}.]" if start < size else "[The end.]")
    return "\n\n".join(blocks)


def _split(archive: Archive, place: str) -> tuple[str, str]:
    """The source that a place begins with, and the rest. A file's name can hold commas and brackets too."""
    for text in (place, place.strip().removeprefix("[").removesuffix("]")):
        pieces = text.split(", ")
        for count in range(len(pieces), 0, -1):
            if archive.of_source(name := ", ".join(pieces[:count])):
                return name, ", ".join(pieces[count:])
    return place, ""


def _listing(archive: Archive, folder: str) -> Archive:
    """The names of a folder's documents as a text, so that a long list is paged like any other."""
    sources = sorted(archive.sources)
    names = [name for name in sources if not folder or name.startswith(folder.rstrip("/") + "/")]
    if not names:
        wanted = folder.partition(", ")[0].rpartition("/")[2].casefold()
        alike = ", ".join([repr(name) for name in sources if wanted and wanted in name.casefold()][:5])
        hint = f"Did you mean {alike}?" if alike else 'Give a name from `search`, or "" for a list.'
        raise ToolError(f"No document is named {folder[:200]!r}. {hint}" if sources else "There are no documents.")
    listing = Archive()
    listing.add("\n".join(names), folder or "documents", skimmed=True)
    return listing


def _start_of(archive: Archive, positions: list[int], line: int | None, page: int | None) -> int:
    """The character at which a line or a page begins, or the end of the text if it has none so late."""
    last = archive.passage(positions[-1])
    if line and line <= _last_line(last):
        passage = archive.passage(
            positions[bisect_left(positions, line, key=lambda at: _last_line(archive.passage(at)))]
        )
        return passage.start + len(passage.text) - len(passage.text.split("\n", max(line - passage.line, 0))[-1])
    if page and not line:
        if not last.page:
            raise ToolError(f"{last.source} has no pages: give `line` instead.")
        if page <= last.page:
            at = bisect_left(positions, page, key=lambda at: archive.passage(at).page or 0)
            return archive.passage(positions[at]).start
    return last.start + len(last.text) if line or page else 0


def _last_line(passage: Passage) -> int:
    return passage.line + passage.text.removesuffix("\n").count("\n")


def _piece(archive: Archive, positions: list[int], start: int) -> Iterator[Passage]:
    """Passages from the character `start` on, for as long as they fit."""
    first = bisect_left(positions, start + 1, key=lambda at: archive.passage(at).start) - 1
    room = PIECE
    for passage in map(archive.passage, positions[max(first, 0) :]):
        before = max(start - passage.start, 0)
        passage = passage._replace(text=passage.text[:before]).following(passage.text[before:][:PIECE])
        room -= len(passage.text)
        if room < 0:
            return
        yield passage
