"""Decode time, prefill speed and peak memory, for ours, the stock model and llama.cpp, in one run.

    speed.py long.txt                                     all the contenders
    speed.py long.txt --contenders ours dynamic static    some; the others keep the figures of their last run
    speed.py long.txt --warm-up                           only fill the caches of Numba and torch.compile

Each contender is a process of its own, with the same number of threads. They take short turns, one at a time, so a busy
machine slows all alike. Folds are timed; warm-ups and compilation are not. Speeds are judged by the mean time.

Prefill. All read the same --read tokens: ours and the stock model in pieces of 256, the stock model also in one call,
and llama.cpp in its own batches. Ours goes on alone to --long tokens, and saves its memory at each position. The speed
of prefill at a position is that of the piece which ends there, read up to three times.

Decode. Ours decodes on from the memory it saved. The stock model and llama.cpp do not read that far: a token's time
does not depend on what a full cache holds, so theirs are filled by repeating the entries of the text's first
tokens. They decode among the last 32 tokens before the position and are wound back after each turn. A static cache is
exactly as long as the position. It is compiled with that length symbolic, and on a processor with eager
attention, which compiles to faster code than sdpa. Where a target compares ours with the stock model at position 256,
a second stock process stays there and takes its turns beside ours.

llama.cpp is the build of the extra gguf, and reads files from its own converter. A short trial picks its fastest
settings for each measure: f16 or bf16 weights, at each position flash attention on or off and f16 or bf16 in the
cache, and a batch size for prefill. Without flash attention its 8-bit cache has only the keys in 8 bits.

Peak memory is the process's resident peak while it decodes at the position, libraries included; on a GPU it is the peak
that torch allocated. The floor is the contender's weights and state, read once at the best bandwidth measured.
"""

import argparse
import subprocess
import sys
import tempfile
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import tables
import torch
from common import SMOLLM, make_parser, read_tokens
from records import Recorder
from speed_contender import BURST, LLAMA, OURS, PIECE, STOCK, Setup
from speed_report import keep, summarise
from speed_schedule import Schedule
from speed_targets import GPU_FROM, READ, judge

from tieredkv.cli.loading import load_model

POSITIONS = [256, 2048, 8192, 32768]
CONTENDERS = [*OURS, *STOCK, *LLAMA]
CONVERTER = Path(__file__).parents[1] / "scripts" / "convert.py"


class Formatter(argparse.ArgumentDefaultsHelpFormatter, argparse.RawDescriptionHelpFormatter):
    pass


def pieces(text):
    if int(text) <= 0 or int(text) % PIECE:
        raise argparse.ArgumentTypeError(f"{text} is not a positive multiple of {PIECE}")
    return int(text)


def count(text):
    if int(text) <= 0:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def parse(arguments):
    parser = make_parser(__doc__)
    parser.formatter_class = Formatter
    parser.add_argument("text", help="what to read")
    parser.add_argument("--model", default=SMOLLM, help="a name or a folder")
    parser.add_argument("--dtype", default="bfloat16", help="of the weights and the memory, except in llama.cpp")
    parser.add_argument(
        "--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS, metavar="NAME", help="to run"
    )
    parser.add_argument("--positions", nargs="+", type=pieces, help=f"if None: {POSITIONS}, and {GPU_FROM} on a GPU")
    parser.add_argument("--read", type=pieces, default=READ, help="tokens that all read")
    parser.add_argument("--long", type=pieces, help="tokens that ours reads; if None, ten times as many")
    parser.add_argument("--tokens", type=count, default=256, help="that ours decodes at a position")
    parser.add_argument("--seconds", type=float, default=6.0, help="that any other may decode for at a position")
    parser.add_argument("--batch-steps", type=count, default=64, help="for each batch size, at the last position")
    parser.add_argument("--threads", type=count, default=torch.get_num_threads(), help="of every contender")
    parser.add_argument("--warm-up", action="store_true", help="compile, and stop before measuring")
    args = parser.parse_args(arguments)
    args.positions = sorted(set(args.positions or POSITIONS + [GPU_FROM] * (args.device != "cpu")))
    args.long = args.long or 10 * args.read
    return args


def convert(model, files):
    """Each file is named after its type. Returns the converter's last line if it fails."""
    for file in files:
        command = [sys.executable, CONVERTER, model, file, "--quant", file.stem]
        if (done := subprocess.run(command, capture_output=True, text=True, check=False)).returncode:
            return done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
    return None


def possible_contenders(args, files):
    names = [name for name in CONTENDERS if name in args.contenders]
    if not set(names) & set(LLAMA):
        return names
    if args.device != "cpu":
        reason = "it is measured only on the processor"
    elif not find_spec("llama_cpp"):
        reason = "it is not installed. Run `make setup`"
    elif error := convert(args.model, files):
        reason = f"its converter failed ({error})"
    else:
        return names
    print(f"llama.cpp is left out: {reason}.", file=sys.stderr)
    return [name for name in names if name not in LLAMA]


def empty_results(args):
    task = {"device": args.device, "read": args.read, "long": args.long}
    parts = ("contenders", "failures", "reading", "reading_settings", "positions", "batches")
    return {"task": task, "bandwidth": 0} | {key: {} for key in parts}


def prepare(args, folder):
    """The contenders that can run, and what they are given."""
    _, tokenizer = load_model(args.model, "cpu", args.dtype)
    decoded = max(args.tokens, args.batch_steps) + BURST
    needed = max(args.read, args.long, args.positions[-1] + decoded, 3 * PIECE)
    ids = read_tokens(tokenizer, args.text, args.skip, needed).tolist()
    files = [folder / "f16.gguf", folder / "bf16.gguf"]
    setup = Setup(args.model, args.dtype, args.device, args.memory, args.threads, args.positions, ids, folder, files)
    return possible_contenders(args, files), setup


def measure(args):
    results = empty_results(args)
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Schedule(*prepare(args, Path(folder)), results)) as schedule,
    ):
        schedule.warm_up()
        if not args.warm_up:
            schedule.read(args.read, args.long)
            for position in args.positions:
                schedule.measure_at(position, args.tokens, args.seconds)
            schedule.measure_batches(args.positions[-1], args.batch_steps)
        schedule.announce("Done")
    return results


def main(arguments=None):
    args = parse(arguments)
    torch.set_num_threads(args.threads)
    recorder = Recorder("speed", args)
    results = measure(args)
    if args.warm_up:
        return not results["failures"]
    if (figures := summarise(results))["contenders"]:
        print(tables.render("speed", keep(recorder, figures)))
    return judge(results)


if __name__ == "__main__":
    sys.exit(not main())
