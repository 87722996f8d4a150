"""The tables of docs/benchmarks.md. Each function takes a benchmark's records and gives rows, as {column: text}."""

from decimal import Decimal
from statistics import fmean, stdev

from records import MIB
from speed import PEER

from tieredkv.evaluate.story import share

FULL, NO_STORY, PASSAGES = "full cache", "no story", "found passages alone"


def markdown(rows):
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns), *([row.get(column, "") for column in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if rows else ""


def digits(figure, count=3):
    """At most `count` significant digits. No zero is padded on."""
    return f"{figure:,.0f}" if abs(figure) >= 10**count else f"{Decimal(f'{figure:.{count}g}'):f}"


def grouped(records, key):
    groups = {}
    for part, record in records.items():
        groups.setdefault(key(part, record), {})[part] = record
    return groups


def origin(records):
    """One line: the processors, threads and commits of the runs."""
    runs = [record["run"] for record in records.values()]

    def each(key):
        return "/".join(dict.fromkeys(str(run[key]) for run in runs if run.get(key)))

    threads = each("threads") + (" thread" if each("threads") == "1" else " threads")
    return f"<sub>{', '.join(filter(None, [each('processor'), threads, each('commit')]))}</sub>"


def setting(part, _=None):
    """A part's name is its setting, and may go on with " | " and a row."""
    return part.partition(" | ")[0]


def rows_of(records):
    return {part.rpartition(" | ")[2]: record["figures"] for part, record in records.items()}


def _each(records):
    return ((part, record["run"]["arguments"], record["figures"]) for part, record in records.items())


def questions(records):
    for row, parts in grouped(records, lambda part, _: part.rpartition(" | ")[2]).items():
        scores = {}
        for record in parts.values():
            for category, more in record["figures"]["scores"].items():
                scores.setdefault(category, []).extend(more)
        size = max(record["figures"].get("bytes", 0) for record in parts.values())
        cells = {f"{category} ({len(each)})": _mean(each) for category, each in scores.items()}
        yield {"the model has": row, "KV MiB": f"{size / MIB:.0f}" if size else ""} | cells


def _mean(scores):
    return f"{fmean(scores):.2f}" + (f" ± {stdev(scores) / len(scores) ** 0.5:.2f}" if len(scores) > 1 else "")


def search(records):
    for name, row in rows_of(records).items():
        shares = {key: f"{row[key]:.2f}" for key in ("ours", "BM25", "CPU seconds")}
        yield {"questions": f"{name} ({row['questions']})", "tokens": f"{row['tokens']:,.0f}"} | shares


def skimming(records):
    parts, lines = rows_of(records), {}
    if groups := parts.get("facts", {}).values():
        right, asked = (sum(group[key] for group in groups) for key in ("right", "asked"))
        lines["planted facts answered, with their passage among the sources"] = f"{right} of {asked}"
    if speed := parts.get("speed"):
        for label, keys in {
            "seconds to the first token, and with a hundredth of the text": ("wait", "short wait"),
            "seconds to save a turn, and with a hundredth of the text": ("save", "short save"),
            "seconds to skim, and for bare FTS5 inserts of the same text": ("skim", "bare"),
            "seconds to open the state": ("open",),
        }.items():
            lines[label] = " and ".join(f"{speed['seconds'][key]:.2f}" for key in keys)
        lines["bytes of the state file"] = f"{speed['state bytes']:,}"
    if folder := parts.get("folder"):
        chat = "and the chat" if folder["chat kept"] else "but not the chat"
        lines["files that are kept"] = f"{folder['files kept']:,} of {folder['files']:,}, {chat}"
        pairs = {"peak MiB of skimming, and for a tenth of the text": folder["peak"]}
        pairs["CPU seconds of the slowest `search`, and in a hundredth"] = max(folder["search seconds"].values())
        pairs["seconds to save a turn, and with a hundredth"] = folder["save seconds"]
        for label, (large, small) in pairs.items():
            digits = 2 if large < 10 else 0
            lines[label] = f"{large:,.{digits}f} and {small:,.{digits}f}"
        lines["MB of the state, and of its index"] = (
            f"{folder['state bytes'] / 1e6:,.0f} and {folder['index bytes'] / 1e6:,.0f}"
        )
    if turns := parts.get("turns"):
        label = "turns that keep asking for one fact, in a hundredth of the text"
        counts = f"{turns['original first']} with its passage first, {turns['right']} right, {turns['looping']} looping"
        lines[label] = f"of {turns['turns']}: {counts}"
    return ({"measure": label, "figures": text} for label, text in lines.items())


def _by_size(records, *digests):
    rows = rows_of(records)
    if any(len({row[key] for row in rows.values()}) > 1 for key in digests):
        raise SystemExit(f"The rows of {setting(next(iter(records)))} are from different texts: run them all again.")
    return dict(sorted(rows.items(), key=lambda item: (item[0] != NO_STORY, round(item[1]["MiB"]), item[0])))


def whole_story(records):
    """A peer in another runtime has that runtime's losses for the full cache and no story."""
    rows = _by_size(records, "tokens")
    references = {name: rows[name]["losses"] for name in (NO_STORY, FULL) if name in rows}
    for name, row in rows.items():
        own = references | row
        kept = share(*(fmean(own[key]) for key in ("losses", NO_STORY, FULL))) if {NO_STORY, FULL} <= {*own} else None
        yield {
            "the model has": name,
            "MiB": "" if name == NO_STORY else f"{row['MiB']:.0f}",
            f"loss, of {len(row['losses'])} answers": f"{fmean(row['losses']):.3f}",
            "share": "" if kept is None or name in references else f"{kept:.0%}",
        }


def per_byte(records):
    rows = _by_size(records, "tokens", "cues")
    texts = dict.fromkeys(text for row in rows.values() for text in row["kl"])
    for name, row in rows.items():
        cells = {"memory": name, "MiB": f"{row['MiB']:.1f}"}
        cells |= {f"KL, {text}": f"{row['kl'][text]:.4f}" if text in row["kl"] else "" for text in texts}
        full = {} if name == FULL else row.get(FULL) or rows.get(FULL, {})  # a peer's is from its own runtime
        for key, total in (("recalled", "facts"), ("quoted", "quotable")):
            if key in row:
                of_full = f" ({row[key] / full[key]:.0%})" if full.get(key) else ""
                cells[f"{key}, of {row[total]}"] = f"{row[key]}{of_full}"
        yield cells


def gguf_kl(records):
    for name, kl in rows_of(records).items():
        yield {"file and text": name} | {spec: f"{each:.4f}" for spec, each in kl.items()}


def speed(records):
    """A column for each contender. A ratio is ours over the peer's."""
    parts, rows = rows_of(records), {}

    def beside_peer(figures):
        return {
            name: digits(figure) + (f" ({figure / figures[PEER]:.2f} ×)" if name != PEER and PEER in figures else "")
            for name, figure in figures.items()
        }

    if prefill := parts.get("prefill"):
        tokens = prefill["stops"][-1]
        speeds = {name: tokens / sum(seconds) for name, seconds in prefill["seconds"].items()}
        rows[f"prefill of {tokens:,}, tokens a second"] = beside_peer(speeds)
    if decode := parts.get("decode"):
        times = {name: {int(at): ms for at, ms in own.items()} for name, own in decode["ms"].items()}
        for at in sorted({at for own in times.values() for at in own}):
            rows[f"ms a token at {at:,}"] = beside_peer({name: own[at] for name, own in times.items() if at in own})
    if peak := parts.get("peak"):
        memories = peak["memories"].items()
        rows[f"peak MiB after {peak['tokens']:,} tokens"] = {
            name: f"{own['MiB']:,.0f} ({own['MiB'] / own['stock MiB']:.2f} ×, {own['MiB'] - own['stock MiB']:+,.0f})"
            for name, own in memories
        }
        rows["stock's, with a context of the same bytes"] = {name: f"{own['stock MiB']:,.0f}" for name, own in memories}
    if start := parts.get("start"):
        for label, run, key in [
            ("seconds from the command to one token", "warm", "seconds"),
            ("the same, the first time ever", "first", "seconds"),
            ("peak MiB of that command", "warm", "MiB"),
        ]:
            rows[label] = beside_peer({start["memory"]: start[run][key], PEER: start[PEER][key]})
    return ({"measure": label} | cells for label, cells in rows.items())


def serving(records):
    for _, _, figures in _each(records):
        yield from ({"measure": label, "figure": digits(figure)} for label, figure in figures.items())


def serving_documents(records):
    """A column for each size of folder."""
    rows = {}
    for figures in rows_of(records).values():
        for label, figure in figures.items():
            files, _, measure = label.partition(": ")
            if "opened" not in measure:
                rows.setdefault(measure, {"measure": measure})[files] = digits(figure)
    return rows.values()


def tuning(records):
    for _, arguments, figures in _each(records):
        row = {"memory": arguments["memory"], "steps": str(arguments["steps"])}
        for half, title in (("early", "KL, first"), ("late", "KL, next")):
            before, after = (fmean(figures[half][when]) for when in ("before", "after"))
            row[f"{title} {arguments['length'] // 2:,} tokens"] = f"{before:.3f} to {after:.3f}"
        row |= {f"rise in cross-entropy at {tokens} tokens": f"{x:.3f}" for tokens, x in figures["rise"].items()}
        yield row | {"core minutes": f"{figures['core minutes']:.0f}"}


def gain(totals):
    """How many times as fast decoding is with drafts."""
    return totals["drafts tokens"] / totals["drafts seconds"] / (totals["plain tokens"] / totals["plain seconds"])


def drafts(records):
    """Tokens a second."""
    ((_, arguments, figures),) = _each(records)
    at = f"at {arguments['position']:,}"
    for name, own in figures["tasks"].items():
        short, deep = own["short"], own["deep"]
        row = {"task": f"{name} ({short['plain tokens']} tokens)"}
        row["no drafts"] = digits(short["plain tokens"] / short["plain seconds"])
        row["drafts"] = f"{digits(short['drafts tokens'] / short['drafts seconds'])} ({gain(short):.2f} ×)"
        columns = {"plain": "no drafts", "drafts": "drafts", "stock": "stock", "stock lookup": "stock with lookup"}
        yield row | {
            f"{at}: {text}": digits(deep["plain tokens"] / deep[f"{key} seconds"]) for key, text in columns.items()
        }


_OWN = [
    whole_story,
    per_byte,
    gguf_kl,
    speed,
    drafts,
    search,
    questions,
    skimming,
    serving_documents,
    tuning,
]
TABLES = {table.__name__: table for table in _OWN} | dict.fromkeys(["serving", "agent", "answers", "in_vllm"], serving)


def render(benchmark, records):
    """A table for each setting, under its name and its origin."""
    blocks = []
    for group in grouped(records, setting).values():
        blocks += [f"**{setting(next(iter(group)))}** {origin(group)}", markdown(list(TABLES[benchmark](group)))]
    return "\n\n".join(blocks)
