"""What the benchmarks share: their arguments, their texts, and how they report."""

import argparse
import platform
from importlib.metadata import version
from pathlib import Path

import torch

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
    print(f"{_processor()}, {platform.system()} {platform.machine()}, threads: {torch.get_num_threads()}")
    if torch.device(device).type == "cuda":
        print(torch.cuda.get_device_name(device))
    packages = ", ".join(f"{name} {version(name)}" for name in ("tieredkv", "torch", "transformers", "numba"))
    print(f"Python {platform.python_version()}, {packages}", flush=True)


def _processor():
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or "unknown processor")


def verdict(what, figure, *, at_least=None, at_most=None):
    """Print a figure beside its target, and return whether it is met. NaN meets nothing."""
    met = figure >= at_least if at_most is None else figure <= at_most
    target = f"at least {at_least:g}" if at_most is None else f"at most {at_most:g}"
    print(f"  {what}: {figure:.4g} (target: {target}) {'met' if met else 'MISSED'}", flush=True)
    return met
