"""Test the three claims made for "Training in the Loop", on the model that train_small.py wrote.

    python experiments/in_the_loop.py MODEL TEXT FOLDER

TEXT is the one that trained MODEL. Every run tunes all weights on the same sequences of twice the trained length, with
the next-token loss. The control does so with exact attention. FOLDER keeps the tuned models and their figures, and the
same command takes up a stopped run. The verdicts are printed as Markdown.
"""

import argparse
import json
import sys
from pathlib import Path

import findings
import numpy as np
import torch
from claims import NATS, RATIO
from noise import Check, show, verdict
from plan import BEST, KMEANS_128, REINDEXED, STOCK
from report import table

import tieredkv
from tieredkv import tuned
from tieredkv.cli.loading import load_model
from tieredkv.runtimes.transformers import trained_length

FROZEN, CONTROL = "frozen", "exact"
MEMORIES = [KMEANS_128, REINDEXED, BEST]
# Weights, and the memory that they are read with.
READINGS = [(weights, memory) for weights in (FROZEN, CONTROL) for memory in (STOCK, *MEMORIES)]
READINGS += [(memory, memory) for memory in MEMORIES]
STREAMED = [(weights, memory) for memory in (KMEANS_128, REINDEXED) for weights in (FROZEN, memory)]
SETTINGS = {"loss": "next-token", "all_weights": True, "learning_rate": 3e-4}


def folder_of(weights: str, text: str, options: argparse.Namespace) -> str:
    if weights == FROZEN:
        return str(options.model)
    folder = options.folder / weights.replace(":", "-")
    if not tuned.read(folder):
        model, tokenizer = load_model(str(options.model), "cpu")
        length = 2 * trained_length(model)
        sizes = {"length": length, "chunk": length, "steps": options.steps, "batch": options.batch}
        tieredkv.tune(model, tokenizer, text, folder, weights, **SETTINGS, **sizes)
        print(f"tuned with {weights}", file=sys.stderr)
    return str(folder)


def measure(options: argparse.Namespace) -> dict:
    held_out = (options.model / "held_out.txt").read_text(encoding="utf-8")
    text = options.text.read_text(encoding="utf-8")
    if not text.endswith(held_out):
        raise tieredkv.InputError(f"{options.text} is not the text that trained {options.model}")
    setting = {name: getattr(options, name) for name in ("steps", "batch", "seeds", "passages")} | {"temperature": 1.0}
    options.folder.mkdir(parents=True, exist_ok=True)
    path = options.folder / "results.json"
    results = findings.resume(path, setting)
    for kind, readings in (("validation", READINGS), ("stream", STREAMED)):
        for weights, memory in readings:
            if (key := f"{weights} {memory}") not in results[kind]:
                findings.save(path, results)
                model, tokenizer = load_model(folder_of(weights, text.removesuffix(held_out), options), "cpu")
                ids = torch.tensor(tokenizer(held_out, verbose=False).input_ids)
                results[kind][key] = findings.measure(kind, model, ids, None if memory == STOCK else memory, setting)
    findings.save(path, results)
    return results


def claims(results: dict) -> dict[str, list[Check]]:
    def loss(weights: str, memory: str) -> np.ndarray:
        return np.array(results["validation"][f"{weights} {memory}"]["losses"])

    def floor(weights: str, memory: str) -> np.ndarray:
        return np.array(results["stream"][f"{weights} {memory}"]["floors"])

    raw, reindexed = (KMEANS_128,) * 2, (REINDEXED,) * 2
    return {
        "Tuning closes the tax of k-means": [
            Check("frozen, k-means less exact attention", loss(FROZEN, KMEANS_128) - loss(FROZEN, STOCK), low=NATS),
            Check("tuned k-means less the control", loss(*raw) - loss(CONTROL, STOCK), high=NATS),
        ],
        "Tuning takes Tiered Memory beyond its frozen best": [
            Check("frozen less tuned", loss(FROZEN, BEST) - loss(BEST, BEST), low=NATS),
            Check("the control's weights with that memory, less tuned", loss(CONTROL, BEST) - loss(BEST, BEST), NATS),
        ],
        "The verdict on re-indexed RoPE reverses, by the floor of streams": [
            Check("frozen, raw less re-indexed", floor(FROZEN, KMEANS_128) - floor(FROZEN, REINDEXED), low=RATIO),
            Check("tuned, re-indexed less raw", floor(*reindexed) - floor(*raw), low=RATIO),
        ],
        "The same, by cross-entropy": [
            Check("frozen, re-indexed less raw", loss(FROZEN, REINDEXED) - loss(FROZEN, KMEANS_128), low=NATS),
            Check("tuned, raw less re-indexed", loss(*raw) - loss(*reindexed), low=NATS),
        ],
    }


def render(results: dict) -> str:
    def mean(weights: str, memory: str) -> str:
        found = results["validation"].get(f"{weights} {memory}")
        return f"{np.mean(found['losses']):.3f}" if found else ""

    verdicts = [
        [claim, f"**{verdict(checks)}**", "; ".join(f"{x.what}: {show(x.samples)} (claimed {x.claim})" for x in checks)]
        for claim, checks in claims(results).items()
    ]
    losses = [[f"`{x}`", mean(FROZEN, x), mean(CONTROL, x), mean(x, x)] for x in (STOCK, *MEMORIES)]
    titles = ["read with", "frozen", "the control", "tuned with that memory"]
    return f"{table(['claim', 'verdict', 'checks'], verdicts)}\n\n{table(titles, losses)}"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "text", "folder"):
        parser.add_argument(name, type=Path)
    for name, default in {"steps": 300, "batch": 4, "seeds": 16, "passages": 64}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"(default: {default})")
    options = parser.parse_args(arguments)
    if min(options.seeds, options.passages) < 2:
        parser.error("noise cannot be judged from fewer than 2 seeds and 2 passages")
    try:
        print(render(measure(options)))
    except (tieredkv.TieredKVError, OSError, UnicodeDecodeError, json.JSONDecodeError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
