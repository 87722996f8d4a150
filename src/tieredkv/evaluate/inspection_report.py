"""An inspection as text."""

import math
from contextlib import suppress

import numpy as np

from tieredkv import container
from tieredkv.archive import storage
from tieredkv.archive.archive import UNLIMITED
from tieredkv.evaluate.inspection import Inspection
from tieredkv.memory import spec
from tieredkv.memory.files import FilePath, read_header
from tieredkv.stream.record import Record

STRETCHES, BAR, MOST_SOURCES = 16, 30, 50
MARKS = "#+."  # for exact, folded and faded; any terminal has them


def title(inspection: Inspection) -> str:
    header = inspection.header
    return f"{header.model}, {header.dtype}, {spec.parse(header.spec)}"


def render(inspection: Inspection) -> str:
    total = inspection.recurrent_bytes + sum(head.nbytes for head in inspection.heads)
    summary = f"{title(inspection)}\n{inspection.length:,} tokens in {total:,} bytes"
    if inspection.recurrent_bytes:
        summary += f", {inspection.recurrent_bytes:,} of them recurrent state. Only attention layers are numbered"
    if inspection.header.provisional:
        summary += "\nIt is still exact. The heads get their own rules and sizes when it is nearly full."
    return "\n\n".join(filter(None, [summary, _heads(inspection), _weights(inspection), _stretches(inspection)]))


def archive_of(path: FilePath) -> str:
    """Its size and sources, or nothing if the state has none."""
    with container.opened(path) as file:
        if not file:
            return ""
        archive = storage.load(file)
        with suppress(ValueError):
            record = Record.of(read_header(file).notes)
            archive.limit, archive.dropped = record.archive_limit or UNLIMITED, record.dropped
    sources = archive.sources
    lines = [f"{len(archive.of_source(name)):9,}  {name}" for name in sources[:MOST_SOURCES]]
    more = [f"and {len(sources) - MOST_SOURCES:,} more sources"] * (len(sources) > MOST_SOURCES)
    return "\n".join([archive.summary, " passages  source", *lines, *more])


def _heads(inspection: Inspection) -> str:
    rows = [
        [x.layer, x.index, x.kind, x.pinned, x.recent, len(x.ages), x.capacity, x.bits, x.nbytes]
        for x in inspection.heads
    ]
    return _table(["layer", "head", "kind", "pinned", "recent", "slots used", "slots", "bits", "bytes"], rows)


def _weights(inspection: Inspection) -> str:
    ages, weights = (np.concatenate([getattr(head, name) for head in inspection.heads]) for name in ("ages", "weights"))
    octaves, rows = np.log2(ages.clip(1)).astype(int), []
    for octave in np.unique(octaves).tolist():
        own = weights[octaves == octave]
        rows.append([f"{2**octave:,} to {2 ** (octave + 1) - 1:,}", len(own), f"{own.mean():.2f}", f"{own.max():.2f}"])
    return _table(["age", "slots", "mean weight", "most"], rows) if rows else ""


def _stretches(inspection: Inspection) -> str:
    edges, rows = inspection.edges(STRETCHES).astype(int).tolist(), []
    for start, stop, shares in zip(edges, edges[1:], inspection.fates(STRETCHES).mean(0), strict=False):
        widths = np.diff((BAR * shares.cumsum()).round().astype(int), prepend=0).tolist()
        bar = "".join(mark * width for mark, width in zip(MARKS, widths, strict=True))
        rows.append([f"{start + 1:,} to {stop:,}", *(f"{abs(share):.0%}" for share in shares.tolist()), bar])
    table = _table(["tokens", "# exact", "+ folded", ". faded", "over all heads"], rows)
    if inspection.age_cap == math.inf:
        return table
    return (
        f"{table}\nSlots older than {inspection.age_cap:,} do not know their place, and are spread evenly before that."
    )


def _table(titles: list[str], rows: list[list]) -> str:
    cells = [titles, *([f"{cell:,}" if isinstance(cell, int) else cell for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in cells)
