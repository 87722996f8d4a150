"""Print the verdicts and tables of findings.py's results, as Markdown, and draw their plots.

python experiments/report.py SMALL.json PRETRAINED.json --plots FOLDER
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import claims
import plan
from claims import Finding, Results
from noise import show, verdict
from plots import figures

RULE = f"""\
Every memory gets the same passages and seeds, and differences are taken pair by pair. A figure is their mean ± its 95%
interval (Student's t); one with no ± is a count, a ratio of counts or a maximum, taken as it is. A check holds if the
whole interval is in the range claimed, does not hold if the whole of it is outside, and otherwise cannot be told. The
least differences that count are {claims.NATS} nats, {claims.RATIO} of distinct ratio and {claims.POSITIONS} position \
of 70. A finding holds if all its checks
do, and does not if any one fails; checks marked "beside" have no part in that. A seed collapses if its floor is under
half the distinct ratio of the real text. Counts are summed over passages or seeds, layers and heads."""
EVENTS = ["births", "merges", "nerode_merges", "deaths", "refusals"]


def table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [titles, ["---"] * len(titles), *rows])


def verdicts(models: list[Results]) -> str:
    def cell(finding: Finding) -> str:
        return f"**{verdict(finding.checks)}**: {finding.ours}" if finding.checks else "cannot be tested"

    rows = [
        [same[0].title, same[0].claim, same[0].paper, *map(cell, same)]
        for same in zip(*map(claims.findings, models), strict=True)
    ]
    return table(["finding", "claim", "paper", *(results.name for results in models)], rows)


def checks(models: list[Results]) -> str:
    rows = []
    for same in zip(*map(claims.findings, models), strict=True):
        for index, alike in enumerate(zip(*(finding.checks + finding.beside for finding in same), strict=True)):
            title = same[0].title if index < len(same[0].checks) else f"{same[0].title}, beside"
            claimed = " / ".join(dict.fromkeys(check.claim for check in alike))
            rows.append([title, alike[0].what, claimed, *(f"{show(c.samples)}: {c.verdict}" for c in alike)])
    return table(["finding", "check", "claimed", *(results.name for results in models)], rows)


def measures(results: Results) -> str:
    rows = []
    for name in plan.PLAN["validation"]:
        probed, streamed = name in plan.PLAN["probe"], name in plan.STREAMED
        rows.append(
            [
                f"`{name}`",
                *(f"{results.loss(name, part).mean():.3f}" for part in ("losses", "past_trained")),
                *(f"{results.agreement(name, memory).mean():.1f}" if probed else "" for memory in ("empty", "full")),
                show(results.floor(name), ".2f") if streamed else "",
                f"{results.floor(name).min():.2f}" if streamed else "",
                str(results.collapses(name)) if streamed else "",
                *(f"{results.count('validation', name, event):,}" for event in EVENTS),
            ]
        )
    titles = ["memory", "cross-entropy", "past the trained length", "probe, empty", "probe, full", "floor"]
    titles += ["worst seed", "collapses", *(event.replace("nerode_", "Nerode ") for event in EVENTS)]
    errors = ", ".join(f"`{name}` {each['difference']:.1e}" for name, each in results.data["exactness"].items())
    setting = results.setting
    return (
        f"{setting['passages']} passages of {2 * setting['trained_length']:,} tokens, which the counts are from, and "
        f"{setting['seeds']} seeds at a temperature of {setting['temperature']:g}. "
        f"The real text's distinct ratio is {results.data['text_ratio']:.2f}. "
        f"Largest logit error while slots are free: {errors}.\n\n{table(titles, rows)}"
    )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path, nargs="+", help="one file for each model")
    parser.add_argument("--plots", type=Path, help="the folder to draw the plots in")
    options = parser.parse_args(arguments)
    try:
        models = [Results(path) for path in options.results]
        if options.plots:
            options.plots.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")

    sections = [("Verdicts", verdicts(models)), ("The rule for noise", RULE), ("Checks", checks(models))]
    sections += [(results.name, measures(results)) for results in models]
    print("\n\n".join(f"## {title}\n\n{body}" for title, body in sections))
    if options.plots:
        for stem, figure in figures(models):
            figure.savefig(options.plots / f"{stem}.png")


if __name__ == "__main__":
    main()
