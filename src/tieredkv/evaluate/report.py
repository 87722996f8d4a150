"""A comparison as plain data, and that data as tables."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tieredkv.evaluate import WIDTH
from tieredkv.evaluate.comparison import Comparison, Trace
from tieredkv.evaluate.extras import Extra
from tieredkv.memory.policies.window import Sink
from tieredkv.memory.spec import parse

COUNT_TITLES = {"nerode_merges": "Nerode merges", "refusals": "gate refusals"}
LOSSES = ("merges", "nerode_merges", "deaths", "refusals")


def summarise(comparison: Comparison) -> dict[str, Any]:
    """What `compare --json` prints. A figure that has no meaning here, or is not finite, is None."""
    scored = comparison.scored

    def mean(values: np.ndarray) -> float | None:
        value = values[scored].mean().item()
        return value if math.isfinite(value) else None

    def figures(trace: Trace) -> dict[str, Any]:
        return {
            "memory": trace.name,
            "cross_entropy": mean(trace.loss),
            "kl": mean(trace.kl) if comparison.has_reference else None,
            "top1_agreement": mean(trace.agreement) if comparison.has_reference else None,
            "bytes": trace.nbytes,
            "read_tokens_per_second": trace.reading.tokens_per_second,
            "decode_tokens_per_second": trace.decoding.tokens_per_second,
            "counts": trace.reader.counts,
        }

    return {
        "tokens": comparison.length,
        "trained_length": comparison.trained_length,
        "scored_tokens": scored.stop - scored.start,
        "full": None if comparison.full is None else figures(comparison.full),
        "memories": [figures(trace) for trace in comparison.memories],
        "notes": _notes(comparison),
    }


def _notes(comparison: Comparison) -> list[str]:
    notes = []
    if comparison.length > comparison.trained_length:
        notes.append(
            f"The text runs past the trained length of {comparison.trained_length:,} tokens, where the full cache is "
            "no reference. Cross-entropy alone measures quality."
        )
    for trace in comparison.memories:
        if trace.name != "exact" and not _has_folded(trace, comparison.length):
            notes.append(f"{trace.name} held the whole text and folded nothing. Try more tokens or a smaller memory.")
    for trace in comparison.traces:
        if not np.isfinite(trace.loss).all():
            notes.append(f"With {trace.name} the model's output was not finite. Try a wider dtype.")
    return notes


def _has_folded(trace: Trace, length: int) -> bool:
    policy = parse(trace.name)
    if isinstance(policy, Sink):  # it has no bank, so it counts nothing
        return length > policy.pins + policy.window
    return any(trace.reader.counts[name] for name in LOSSES)


def render(summary: dict[str, Any], extras: Sequence[Extra] = ()) -> str:
    """The tables and notes of a summary, within 80 columns. Its rows hold the figures of `extras`."""
    memories = summary["memories"]
    rows = [summary["full"], *memories] if summary["full"] else memories
    columns = {
        "cross-\nentropy": [_number(row["cross_entropy"], ".3f") for row in rows],
        "KL from\nfull": [_number(row["kl"], ".4f") for row in rows],
        "top-1\nagrees": [_number(row["top1_agreement"], ".1%") for row in rows],
        "bytes": [format_bytes(row["bytes"]) for row in rows],
        "read\ntok/s": [format_speed(row["read_tokens_per_second"]) for row in rows],
        "decode\ntok/s": [format_speed(row["decode_tokens_per_second"]) for row in rows],
    }
    counts = {
        COUNT_TITLES.get(name, name).replace(" ", "\n"): [f"{row['counts'][name]:,}" for row in memories]
        for name in memories[0]["counts"]
    }
    scope = f"Read {summary['tokens']:,} tokens and scored the second half. Cross-entropy is in nats a token."
    return "\n\n".join(
        [
            textwrap.fill(scope, WIDTH),
            table([row["memory"] for row in rows], columns),
            table([row["memory"] for row in memories], counts),
            *(text for extra in extras for text in _extra_tables(extra, rows, summary["full"])),
            *(textwrap.fill(note, WIDTH) for note in summary["notes"]),
        ]
    )


def _extra_tables(extra: Extra, rows: list[dict[str, Any]], full: dict[str, Any] | None) -> Iterator[str]:
    cells = [extra.tables(row[extra.key], full and full[extra.key]) for row in rows]
    for caption, titles in cells[0].items():
        columns = {title: [each[caption][title] for each in cells] for title in titles}
        yield f"{textwrap.fill(caption, WIDTH)}\n\n{table([row['memory'] for row in rows], columns)}"


def table(names: Sequence[str], columns: dict[str, list[str]]) -> str:
    """A row for each memory. `columns` maps a title of one or two lines to its cells. Long specs wrap at commas."""
    columns = {title: cells for title, cells in columns.items() if set(cells) != {"-"}}
    titles = [title.rpartition("\n")[::2] for title in columns]
    widths = [2 + max(map(len, [*title, *cells])) for title, cells in zip(titles, columns.values(), strict=True)]
    name_width = min(max(map(len, ["memory", *names])), WIDTH - sum(widths))

    def line(name: str, cells: Sequence[str]) -> str:
        return name.ljust(name_width) + "".join(map(str.rjust, cells, widths))

    above, below = zip(*titles, strict=True)
    lines = [line("", above), line("memory", below), "-" * (name_width + sum(widths))]
    for name, *cells in zip(names, *columns.values(), strict=True):
        first, *rest = [name] if len(name) <= name_width else wrap_spec(name, name_width)
        lines += [line(first, cells), *(f"  {part}" for part in rest)]
    return "\n".join(text.rstrip() for text in lines if text.strip())


def wrap_spec(spec: str, width: int) -> list[str]:
    return [part.replace(", ", ",") for part in textwrap.wrap(spec.replace(",", ", "), width)]


def format_bytes(nbytes: int) -> str:
    power = min(3, max(1, (nbytes.bit_length() - 1) // 10))
    return f"{nbytes / 1024**power:.1f} {'KMG'[power - 1]}iB"


def format_speed(tokens_per_second: float) -> str:
    return format(tokens_per_second, ",.0f" if tokens_per_second >= 100 else ".1f")


def _number(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)
