"""What speed.py saved, as Markdown tables."""

from statistics import fmean, median

import numpy as np
from speed_contender import BATCH, PIECE, TITLES

MIB = 2**20


def rows_of(results, name):
    """A contender's figures, by position."""
    return {int(position): rows[name] for position, rows in results["positions"].items() if name in rows}


def slowest(times):
    """The 99th percentile."""
    return float(np.percentile(times, 99))


def floor(results, name, row):
    return (results["contenders"][name]["weight_bytes"] + row["state_bytes"]) / results["bandwidth"]


def batch_speeds(times):
    """Tokens a second with one row, and with a batch."""
    return [rows / fmean(times[str(rows)]) for rows in (1, BATCH)]


def print_report(results):
    task = results["task"]
    print(f"{results['machine']}{task['model']}, {task['dtype']}, {task['memory']}")
    for name, about in results["contenders"].items():
        if "kl" in about:
            print(f"{TITLES[name]}: KL from the Hugging Face model at most {about['kl']:.2g}; {about['build']}")
    titles = ["position", "contender", "tokens timed", "mean, ms", "median", "99th percentile", "floor"]
    titles += ["reading, tokens/s", "state, MiB", "peak, MiB"]
    _table(f"At each position; the floor is at {results['bandwidth'] / 1e9:.1f} GB/s", titles, _positions(results))
    _table("Reading from the start", ["contender", "tokens", "seconds", "tokens/s"], _reading(results))
    batches = [
        [TITLES[name], *(f"{speed:,.1f}" for speed in batch_speeds(times))]
        for name, times in results["batches"].items()
    ]
    _table("Tokens a second in a batch", ["contender", "1 row", f"{BATCH} rows"], batches)
    _table("The fastest settings", ["contender", "measure", "settings"], _settings(results))


def _positions(results):
    for position, rows in results["positions"].items():
        for name in filter(rows.__contains__, TITLES):
            row, times = rows[name], rows[name]["times"]
            seconds = (fmean(times), median(times), slowest(times), floor(results, name, row))
            yield [
                f"{int(position):,}",
                TITLES[name],
                str(len(times)),
                *(f"{1000 * each:,.1f}" for each in seconds),
                f"{PIECE / row['read_seconds']:,.0f}" if "read_seconds" in row else "",
                f"{row['state_bytes'] / MIB:,.1f}",
                f"{row['peak_bytes'] / MIB:,.0f}",
            ]


def _reading(results):
    for name in filter(results["reading"].__contains__, TITLES):
        for tokens in sorted({results["task"]["read"], results["task"]["long"]}):
            if seconds := results["reading"][name].get(str(tokens)):
                yield [TITLES[name], f"{tokens:,}", f"{seconds:,.1f}", f"{tokens / seconds:,.0f}"]


def _settings(results):
    for name in TITLES:
        chosen = {f"reading {results['task']['read']:,} tokens": results["reading_settings"].get(name)}
        for position, row in rows_of(results, name).items():
            chosen[f"reading at {position:,}"] = row.get("read_settings")
            chosen[f"decoding at {position:,}"] = row.get("settings")
        yield from ([TITLES[name], measure, settings] for measure, settings in chosen.items() if settings)


def _table(caption, titles, lines):
    if lines := list(lines):
        print(f"\n{caption}\n")
        print("\n".join(f"| {' | '.join(line)} |" for line in [titles, ["---"] * len(titles), *lines]))
