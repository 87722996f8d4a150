"""A run's result as a table and a picture."""

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from tieredkv.memory.spec import parse
from tieredkv.tuned import Record

MEASURES = {
    "kl": "KL from the untuned model's full cache",
    "cross_entropy": "cross-entropy, with the memory",
    "short": "cross-entropy on short contexts",
}


def table(record: Record) -> str:
    width = max(map(len, MEASURES.values()))
    lines = [f"{'held-out text, nats a token':{width}}  {'before':>8}  {'after':>8}  {'change':>8}"]
    for name, title in MEASURES.items():
        if name in record.before:
            before, after = record.before[name], record.after[name]
            change = f"{after / before - 1:+.0%}" if name == "kl" and before > 0 else f"{after - before:+.4f}"
            lines.append(f"{title:{width}}  {before:8.4f}  {after:8.4f}  {change:>8}")
    if "full" in record.before:
        lines.append(f"{'cross-entropy, with the full cache':{width}}  {record.before['full']:8.4f}")
    return "\n".join(lines)


def draw(record: Record) -> Figure:
    measure, steps = "kl" if "kl" in record.before else "cross_entropy", len(record.losses)
    figure = Figure(figsize=(7, 4), dpi=110, layout="constrained")
    panel = figure.subplots()
    panel.plot(range(1, steps + 1), record.losses, linewidth=1.2, label="each step's sequences")
    held_out = [record.before[measure], record.after[measure]]
    panel.plot([0, steps], held_out, "o", label="held-out text, before and after")
    panel.set(xlabel="step", ylabel=MEASURES[measure], title=str(parse(record.memory)))
    panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    panel.grid(alpha=0.25)
    panel.legend(frameon=False)
    return figure
