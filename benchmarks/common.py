"""What the benchmarks share: their arguments, their texts, and how they report."""

import argparse
import atexit
import os
import shutil
import tempfile
from pathlib import Path

import records

from tieredkv import calibrations
from tieredkv.cli.inputs import read_text
from tieredkv.evaluate.tokens import first_tokens
from tieredkv.memory.spec import parse
from tieredkv.runtimes.gguf.locating import is_gguf
from tieredkv.runtimes.loading import load_runtime

SMOLLM = "HuggingFaceTB/SmolLM2-135M"
PYTHIA = "EleutherAI/pythia-70m"
MEMORY = "adaptive:budget=256"


def make_parser(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--memory", default=MEMORY, help="the memory under test")
    parser.add_argument("--skip", type=int, default=30_000, help="characters of front matter to pass over")
    parser.add_argument("--device", default="cpu", help="where the model runs")
    records.add_option(parser)
    return parser


def add_row_options(parser, model):
    """For the scripts whose tables have a row for each memory and peer."""
    add = parser.add_argument
    add("--model", default=model, help="a name, a folder or a GGUF file")
    add("--device", default="cpu", help="where the model runs")
    add("--memories", nargs="*", default=[MEMORY], help="a row for each")
    add("--four-bits", type=int, nargs="+", default=[], metavar="BUDGET", help="also llama.cpp's q4_0 cache")
    add("--no-scorer", action="store_true", help="hide every scorer and calibration, to measure a model's first use")
    add("--task", type=Path, help="only write the tokens to this file, for peers.py")
    records.add_option(parser)


def load(args):
    """The model of `add_row_options`, with a cache of 16 bits."""
    if args.no_scorer:
        empty = tempfile.mkdtemp()
        atexit.register(shutil.rmtree, empty)
        calibrations.SHIPPED, os.environ["TIEREDKV_CACHE"] = Path(empty), empty
    if is_gguf(args.model):
        return load_runtime(args.model, args.device, "float16")
    if args.four_bits:
        raise SystemExit(f"--four-bits needs a GGUF file, and {args.model} is not one")
    from products import widen_products

    runtime = load_runtime(args.model, args.device, "bfloat16")
    widen_products(runtime.model)
    return runtime


def row_name(spec, args):
    name = str(parse(spec))
    return f"{name}, first use" if args.no_scorer and name.startswith("adaptive") else name


def read_tokens(tokenizer, path, skip, count):
    ids = first_tokens(tokenizer, read_text(path)[skip:], count)
    if len(ids) < count:
        raise SystemExit(f"{path} has {len(ids):,} tokens after character {skip:,}, and {count:,} are needed")
    return ids


def verdict(what, figure, *, at_least=None, at_most=None):
    """Print a figure beside its target, and return whether it is met. NaN meets nothing."""
    met = figure >= at_least if at_most is None else figure <= at_most
    target = f"at least {at_least:g}" if at_most is None else f"at most {at_most:g}"
    print(f"  {what}: {figure:.4g} (target: {target}) {'met' if met else 'MISSED'}", flush=True)
    return met
