"""The targets for speed. They are set for speed.py's default model and memory, on two cores or on a GPU."""

from statistics import median

from common import verdict
from speed_contender import ANCHORS, BATCH, LLAMA, ONE_CALL, OURS, PIECE, STOCK, TITLES
from speed_report import batch_speeds, rows_of, slowest, speedups

READ = 8192
OVER_STOCK = {8192: 3, 32768: 8}
OVER_LLAMA = {256: 0.7, 8192: 2}
GPU_FROM = 4096


def judge(results):
    """Print a verdict on every target whose figures were measured. A contender that failed is a miss."""
    print("\nTargets")
    on_cpu = results["task"]["device"] == "cpu"
    groups = (_uncompiled, _compiled, _evenness, _reading, _batches) if on_cpu else (_on_gpu,)
    met = [each for group in groups for each in group(results)]
    if not met:
        print("  None applies to what was measured.")
    for name, reason in results["failures"].items():
        print(f"  {name} FAILED: {reason}")
    return all(met) and not results["failures"]


def _faster(results, name, rivals, title, targets):
    """Verdicts on the speed of `name` over that of the fastest of `rivals`. `targets` are by position."""
    for position, ratio in speedups(results, name, rivals).items():
        if position in targets:
            yield verdict(f"speed at {position:,}: {TITLES[name]} / {title}", ratio, at_least=targets[position])


def _uncompiled(results):
    everywhere = dict.fromkeys(rows_of(results, "ours"), 1)
    for anchor, stock in ANCHORS.items():
        yield from _faster(results, "ours", [anchor], f"{TITLES[stock]}, at {PIECE}", everywhere)
        yield from _faster(results, "ours", [stock], TITLES[stock], OVER_STOCK)


def _compiled(results):
    yield from _faster(results, "ours-compiled", ["ours"], "ours", dict.fromkeys(rows_of(results, "ours"), 2))
    yield from _faster(results, "ours-compiled", LLAMA, "llama.cpp's best", OVER_LLAMA)


def _evenness(results):
    for name in OURS:
        for position, row in rows_of(results, name).items():
            ratio = slowest(row["times"]) / median(row["times"])
            yield verdict(f"99th percentile / median at {position:,}: {TITLES[name]}", ratio, at_most=3)


def _reading(results):
    reading = results["reading"]
    ours = next((reading[name] for name in OURS if name in reading), {})
    short, long = ours.get(str(READ)), ours.get(str(10 * READ))
    stock = [reading[name][str(READ)] for name in ("dynamic", ONE_CALL) if str(READ) in reading.get(name, {})]
    if short and stock:
        yield verdict(f"speed of reading {READ:,}: ours / the stock model's best", min(stock) / short, at_least=1.8)
    if short and long:
        yield verdict(f"our time to read {10 * READ:,} / {READ:,}", long / short, at_most=11)


def _batches(results):
    for name, times in results["batches"].items():
        single, batch = batch_speeds(times)
        yield verdict(f"tokens a second, batch of {BATCH} / of 1: {TITLES[name]}", batch / single, at_least=3)


def _on_gpu(results):
    targets = {position: 1 for position in map(int, results["positions"]) if position >= GPU_FROM}
    yield from _faster(results, "ours", ["dynamic", "static"], "the stock model's best, not compiled", targets)
    yield from _faster(results, "ours-compiled", STOCK, "the stock model's best", targets)
