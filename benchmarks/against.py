"""Decode time, prefill speed and peak memory on a processor, beside those of another commit, in one run.

Each version is a process of its own, and they take short turns. A round starts with an empty memory, prefills up to
each position and decodes there, folds included. The peak is that of the whole process over all rounds.
"""

import io
import math
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median

import records
import tables
import torch
from common import SMOLLM, make_parser, read_tokens, verdict
from speed import count
from speed_contender import BURST, PIECE, Setup
from speed_schedule import PAUSE
from speed_worker import Worker
from transformers import AutoTokenizer

from tieredkv.folders import cache_folder

NOISE = 0.05  # by which prefill and the peak may be worse


def parse(arguments):
    parser = make_parser(__doc__)
    parser.add_argument("commit")
    parser.add_argument("text")
    parser.add_argument("--model", default=SMOLLM, help="a name or a folder")
    parser.add_argument("--dtype", default="bfloat16", help="of the weights and the memory")
    parser.add_argument("--positions", nargs="+", type=count, default=[256, 2048], help="where decoding starts")
    parser.add_argument("--turns", type=count, default=4, help=f"of {BURST} tokens, at each position in a round")
    parser.add_argument("--rounds", type=count, default=3)
    parser.add_argument("--threads", type=count, default=torch.get_num_threads(), help="of both")
    parser.add_argument("--at-most", type=float, default=0.7, help="the target: a token's mean time, now / then")
    args = parser.parse_args(arguments)
    if args.device != "cpu":
        parser.error("it measures only on the processor")
    if any(later <= earlier + args.turns * BURST for earlier, later in pairwise(args.positions)):
        parser.error(f"each position must be more than {args.turns * BURST} tokens after the last")
    try:
        args.commit = records.git("rev-parse", "--short", "--verify", f"{args.commit}^{{commit}}").decode().strip()
    except (OSError, subprocess.CalledProcessError):
        parser.error(f"git finds no commit {args.commit} from {records.source()}")
    return args


def start(setup, environment):
    """The first process fills the caches of kernels and calibrations, which would raise the peak of the timed one."""
    with closing(Worker("released", setup, environment)) as first:
        found = first.call("warm_up")["source"]
    if not found.samefile(environment["PYTHONPATH"]):
        raise SystemExit(f"tieredkv was imported from {found}, not from {environment['PYTHONPATH']}")
    return Worker("released", setup, environment)


def measure(args, workers):
    """For each version, its measures by name, and each token's time."""

    def both(method, *arguments):
        order.reverse()
        for side in order:
            time.sleep(PAUSE)
            yield side, workers[side].call(method, *arguments)

    order = list(workers)
    times = {side: {at: [] for at in args.positions} for side in workers}
    seconds, prefilled = dict.fromkeys(workers, 0), 0
    for method in ("warm_up", "reset_peak"):
        dict(both(method))
    for number in range(args.rounds):
        print(f"Round {number + 1} of {args.rounds}", file=sys.stderr, flush=True)
        dict(both("restart"))
        seen = 0
        for at in args.positions:
            for stop in [*range(seen + PIECE, at, PIECE), at]:
                for side, taken in both("prefill", stop):
                    seconds[side] += taken
            for _ in range(args.turns):
                for side, taken in both("decode", BURST, math.inf):
                    times[side][at] += [1000 * each for each in taken]
            prefilled, seen = prefilled + at - seen, at + args.turns * BURST
    measures = {
        f"decode at {at:,}, {name} ms": {side: average(times[side][at]) for side in workers}
        for at in args.positions
        for name, average in (("mean", fmean), ("median", median))
    }
    measures["prefill, tokens/s"] = {side: prefilled / seconds[side] for side in workers}
    measures["peak MiB"] = {side: peak / records.MIB for side, peak in both("peak_bytes")}
    return {
        "measures": {label: each | {"ratio": each["now"] / each["then"]} for label, each in measures.items()},
        "ms": {side: {at: [round(x, 1) for x in each] for at, each in times[side].items()} for side in workers},
    }


def main(arguments=None):
    args = parse(arguments)
    torch.set_num_threads(args.threads)
    recorder = records.Recorder("against", args)
    needed = max(args.positions[-1] + args.turns * BURST, 3 * PIECE)
    ids = read_tokens(AutoTokenizer.from_pretrained(args.model), args.text, args.skip, needed).tolist()
    setup = Setup(args.model, args.dtype, "cpu", args.memory, args.threads, args.positions, ids, None)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        with tarfile.open(fileobj=io.BytesIO(records.git("archive", args.commit))) as archive:
            archive.extractall(folder, filter="data")
        # Two versions may not agree on the form of a calibration, so the other has a cache folder of its own.
        environments = {
            "now": {"PYTHONPATH": str(records.source())},
            "then": {"PYTHONPATH": folder, "TIEREDKV_CACHE": str(Path(cache_folder(), "against", args.commit))},
        }
        print(f"Warming up {records.source()} and {args.commit}", file=sys.stderr, flush=True)
        with ThreadPoolExecutor(2) as pool:
            started = pool.map(lambda each: start(setup, os.environ | each), environments.values())
            workers = {side: stack.enter_context(closing(x)) for side, x in zip(environments, started, strict=True)}
        figures = measure(args, workers)
    record = recorder.save(recorder.part("model", "dtype", "memory"), figures, quietly=True)
    print(tables.render("against", record))

    ratios = {label: each["ratio"] for label, each in figures["measures"].items()}
    met = [verdict(label, ratio, at_most=args.at_most) for label, ratio in ratios.items() if "mean" in label]
    met.append(verdict("prefill speed", ratios["prefill, tokens/s"], at_least=1 - NOISE))
    met.append(verdict("peak memory", ratios["peak MiB"], at_most=1 + NOISE))
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
