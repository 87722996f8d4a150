"""The tables of docs/benchmarks.md. Each function takes a benchmark's records and gives rows, as {column: text}."""

from decimal import Decimal
from statistics import fmean, stdev

import ruler_scores
from records import MIB
from speed import PEER

FULL = "full cache"


def markdown(rows):
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns), *([row.get(column, "") for column in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if rows else ""


def digits(figure, count=3):
    """At most `count` significant digits. None is padded on, so a figure that was kept rounded stays so."""
    if isinstance(figure, list):
        return " to ".join(digits(each, count) for each in figure)
    return f"{figure:,.0f}" if abs(figure) >= 10**count else f"{Decimal(f'{figure:.{count}g}'):f}"


def grouped(records, key):
    groups = {}
    for part, record in records.items():
        groups.setdefault(key(part, record), {})[part] = record
    return groups


def origin(records):
    """A line for each machine and commit. It names the parts if they are from several."""

    def describe(_, record):
        run = record["run"]
        threads = run["threads"] and f"{run['threads']} thread" + "s" * (run["threads"] > 1)
        commit = f"published in {run['published in']}" if "published in" in run else run["commit"]
        return ", ".join(filter(None, [run["processor"], threads, commit, run.get("precision")]))

    groups = grouped(records, describe)
    if len(groups) == 1:
        return f"<sub>Run: {next(iter(groups))}.</sub>"
    names = {run: dict.fromkeys(part.rpartition(" | ")[2] for part in parts) for run, parts in groups.items()}
    return "<sub>" + "<br>\n".join(f"{'; '.join(names[run])}: {run}." for run in groups) + "</sub>"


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
        pairs["CPU seconds of skimming, and for a tenth"] = folder["skim seconds"]
        for name, seconds in folder["search seconds"].items():
            pairs[f"CPU seconds of `search` for {name}, and in a hundredth"] = seconds
        pairs["seconds to save a turn, and with a hundredth"] = folder["save seconds"]
        for label, (large, small) in pairs.items():
            digits = 2 if large < 10 else 0
            lines[label] = f"{large:,.{digits}f} and {small:,.{digits}f}: {large / small:.2f} ×"
        lines["MB of the state, and of its index"] = (
            f"{folder['state bytes'] / 1e6:,.0f} and {folder['index bytes'] / 1e6:,.0f}"
        )
    if turns := parts.get("turns"):
        label = "turns that keep asking for one fact, in a hundredth of the text"
        counts = f"{turns['original first']} with its passage first, {turns['right']} right, {turns['looping']} looping"
        lines[label] = f"of {turns['turns']}: {counts}"
    return ({"measure": label, "figures": text} for label, text in lines.items())


def per_byte(records):
    rows = rows_of(records)
    if any(len({row[key] for row in rows.values() if key in row}) > 1 for key in ("tokens", "cues")):
        raise SystemExit(f"The rows of {setting(next(iter(records)))} are from different texts: run them all again.")
    texts = dict.fromkeys(text for row in rows.values() for text in row["kl"])
    for name, row in sorted(rows.items(), key=lambda item: round(item[1]["MiB"], 1)):
        kl = {f"KL, {text}": f"{row['kl'][text]:.4f}" if text in row["kl"] else "" for text in texts}
        recalled = {f"recalled, of {row['facts']}": str(row["recalled"])} if "recalled" in row else {}
        yield {"memory": name, "MiB": f"{row['MiB']:.1f}"} | kl | recalled | _quoted(row, rows.get(FULL, {}))


def _quoted(row, full):
    if "quoted" not in row:
        return {}
    share = f" ({row['quoted'] / full['quoted']:.0%})" if full.get("quoted") and row is not full else ""
    return {f"quoted, of {row['quotable']}": f"{row['quoted']}{share}"}


def ruler(records):
    rows = ruler_scores.by_memory(records)
    for name, tasks in rows.items():
        is_late = not all(each["streams"] for each in tasks.values())
        row = {"memory": name + ", after the whole text" * is_late}
        row["MiB"] = f"{max(each['MiB'] for each in tasks.values()):.1f}"
        row |= {task: f"{fmean(each['scores']):.2f} ({len(each['scores'])})" for task, each in tasks.items()}
        ours, full = ruler_scores.paired(tasks, rows.get(FULL, {}))
        yield row | {"of the full cache's": f"{ours / full:.0%}" if full and name != FULL else ""}


def fidelity(records):
    for name, kl in rows_of(records).items():
        yield {"text": name} | {spec: f"{each:.4f}" for spec, each in kl.items()}


def exactness(records):
    for name, gaps in rows_of(records).items():
        yield {"model": name} | {label: digits(gap, 2) for label, gap in gaps.items()}


def long_stream(records):
    for spec, losses in rows_of(records).items():
        yield {"memory": spec} | {stretch: f"{loss:.3f}" for stretch, loss in losses.items()}


def tuning_memory(records):
    for _, _, peaks in _each(records):
        yield {f"MiB at {int(tokens):,} tokens": f"{peak:,.0f}" for tokens, peak in peaks["MiB"].items()}


def speed(records):
    """A column for each contender, and then the settings that the peer chose. A ratio is ours over the peer's."""
    parts, rows, settings = rows_of(records), {}, {}

    def beside_peer(figures):
        return {
            name: digits(figure) + (f" ({figure / figures[PEER]:.2f} ×)" if name != PEER else "")
            for name, figure in figures.items()
        }

    if prefill := parts.get("prefill"):
        tokens = prefill["stops"][-1]
        speeds = {name: tokens / sum(seconds) for name, seconds in prefill["seconds"].items()}
        rows[f"prefill of {tokens:,}, tokens a second"] = beside_peer(speeds)
        settings[f"prefill of {tokens:,}"] = prefill["settings"]
    if decode := parts.get("decode"):
        times = {name: {int(at): ms for at, ms in own.items()} for name, own in decode["ms"].items()}
        for at in sorted({at for own in times.values() for at in own}):
            rows[f"ms a token at {at:,}"] = {name: digits(own[at]) for name, own in times.items() if at in own}
        for at, stock in times[PEER].items():
            slowest = {name: f"{max(own.values()) / stock:.2f} ×" for name, own in times.items() if name != PEER}
            rows[f"a token at our slowest position / stock's at {at:,}"] = slowest
        settings |= {f"decoding at {int(at):,}": text for at, text in decode["settings"].items()}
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
    measures = [{"measure": label} | cells for label, cells in rows.items()]
    chosen = [{"stock": label, "its fastest settings": text} for label, text in settings.items()]
    return "\n\n".join(filter(None, [markdown(measures), markdown(chosen)]))


def serving(records):
    for _, _, figures in _each(records):
        yield from ({"measure": label, "figure": digits(figure)} for label, figure in figures.items())


def serving_limits(records):
    for _, _, figures in _each(records):
        for request, row in figures.items():
            times = {"seconds": f"{row['seconds']:.2f}", "slowest `/health`": f"{row['health']:.2f}"}
            yield {"request": request, "status": str(row["status"])} | times | {"MiB": f"{row['MiB']:.0f}"}


def tuning(records):
    for _, arguments, figures in _each(records):
        row = {"memory": arguments["memory"], "steps": str(arguments["steps"])}
        row |= {f"KL {when}": f"{figures[when]:.4f}" for when in ("before", "after")}
        row |= {f"rise in cross-entropy at {tokens} tokens": f"{x:.3f}" for tokens, x in figures["rise"].items()}
        yield row | {"minutes": f"{figures['minutes']:.0f}"}


def gain(totals):
    """How many times as fast decoding is with drafts."""
    return totals["drafts tokens"] / totals["drafts seconds"] / (totals["plain tokens"] / totals["plain seconds"])


def drafts(records):
    """Tokens a second, and then what a pass costs."""
    ((_, arguments, figures),) = _each(records)
    rows, at = [], f"at {arguments['position']:,}"
    for name, own in figures["tasks"].items():
        short, deep = own["short"], own["deep"]
        row = {"task": f"{name} ({short['plain tokens']} tokens)"}
        row["no drafts"] = digits(short["plain tokens"] / short["plain seconds"])
        row["drafts"] = f"{digits(short['drafts tokens'] / short['drafts seconds'])} ({gain(short):.2f} ×)"
        row["tokens a pass"] = f"{short['drafts tokens'] / short['drafts passes']:.2f}"
        columns = {"plain": "no drafts", "drafts": "drafts", "stock": "stock", "stock lookup": "stock with lookup"}
        rows.append(
            row
            | {f"{at}: {text}": digits(deep["plain tokens"] / deep[f"{key} seconds"]) for key, text in columns.items()}
        )
    passes = {"tokens in a pass": f"ms {at}"} | {str(size): digits(ms) for size, ms in figures["ms a pass"].items()}
    return f"{markdown(rows)}\n\n{markdown([passes])}"


TABLES = {
    table.__name__: table
    for table in (questions, skimming, per_byte, ruler, fidelity, exactness, long_stream, tuning_memory, speed)
} | {table.__name__: table for table in (search, serving, serving_limits, tuning, drafts)}
TABLES |= {
    "gguf_kl": fidelity,
    "agent": serving,
    "answers": serving,
    "in_vllm": serving,
    "serving_documents": serving,
}


def render(benchmark, records):
    """A table for each setting, between its name and its origin."""
    blocks = []
    for group in grouped(records, setting).values():
        table = TABLES[benchmark](group)
        table = table if isinstance(table, str) else markdown(list(table))
        blocks += [f"**{setting(next(iter(group)))}**", table, origin(group)]
    return "\n\n".join(blocks)
