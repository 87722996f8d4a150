"""What the benchmarks share: their arguments, their texts, and how they report."""

import argparse
import json

import records

from tieredkv.cli.inputs import read_text
from tieredkv.evaluate.comparison import compare
from tieredkv.evaluate.tokens import first_tokens
from tieredkv.progress import progress_bar

SMOLLM = "HuggingFaceTB/SmolLM2-135M"
PYTHIA = "EleutherAI/pythia-70m"
MEMORY = "adaptive:budget=256"
WINDOW = "sink:4,252"


def make_parser(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--memory", default=MEMORY, help="the memory under test")
    parser.add_argument("--skip", type=int, default=30_000, help="characters of front matter to pass over")
    parser.add_argument("--device", default="cpu", help="where the model runs")
    records.add_option(parser)
    return parser


def read_tokens(tokenizer, path, skip, count):
    ids = first_tokens(tokenizer, read_text(path)[skip:], count)
    if len(ids) < count:
        raise SystemExit(f"{path} has {len(ids):,} tokens after character {skip:,}, and {count:,} are needed")
    return ids


def compare_with_bar(model, ids, specs, with_full):
    with progress_bar() as bar:
        task = bar.add_task("Reading", total=len(ids))
        return compare(model, ids, specs, with_full, lambda done, _: bar.update(task, completed=done))


def print_machine(device):
    print(json.dumps(records.machine(device)), flush=True)


def verdict(what, figure, *, at_least=None, at_most=None):
    """Print a figure beside its target, and return whether it is met. NaN meets nothing."""
    met = figure >= at_least if at_most is None else figure <= at_most
    target = f"at least {at_least:g}" if at_most is None else f"at most {at_most:g}"
    print(f"  {what}: {figure:.4g} (target: {target}) {'met' if met else 'MISSED'}", flush=True)
    return met
