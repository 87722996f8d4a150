"""Tune with the defaults on one text. On another, measure KL from the untuned model's full cache, and short contexts.

The KL is given for the first half of each passage (early) and for the second (late). The tuned model is opened from
its folder, as `--model DIR` does.
"""

import sys
import tempfile
import time
from statistics import fmean

import numpy as np
import torch
from common import PYTHIA, make_parser, read_tokens, verdict
from records import Recorder

import tieredkv
from tieredkv.cli.inputs import read_text
from tieredkv.cli.loading import load_model
from tieredkv.evaluate.reader import Reader, divergence
from tieredkv.session.sampling import log_softmax

PASSAGES, PIECE = 4, 256
SHORT = (64, 256)
TARGETS = {"tiered:e=16,m=64": {"early": 0.2, "late": 0.4}}  # of the fall in KL


@torch.no_grad()
def short_loss(model, ids, length):
    rows = torch.as_tensor(ids, device=model.device).view(-1, 1, length)
    return fmean(model(row, labels=row).loss.item() for row in rows)


def divergences(untuned, tuned, passage, spec):
    """The KL at each token of a passage, [before and after tuning, tokens]."""
    readers = Reader(untuned, None), Reader(untuned, spec), Reader(tuned, spec)
    pieces = []
    for start in range(0, len(passage), PIECE):
        full, *with_memory = (log_softmax(each.read(passage[start : start + PIECE])) for each in readers)
        pieces.append([divergence(full, each) for each in with_memory])
    return np.concatenate(pieces, axis=1)


def main(arguments=None):
    parser = make_parser(__doc__)
    parser.add_argument("text", help="to tune on")
    parser.add_argument("other", help="to measure on")
    parser.add_argument("--model", default=PYTHIA, help="a name or a folder")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--length", type=int, default=2048, help="tokens of a passage that is measured")
    args = parser.parse_args(arguments)
    recorder = Recorder("tuning", args)

    untuned, tokenizer = load_model(args.model, args.device, "float32")
    ids = read_tokens(tokenizer, args.other, args.skip, PASSAGES * args.length)
    with tempfile.TemporaryDirectory() as folder:
        started, model = time.process_time(), load_model(args.model, args.device, "float32")
        print(tieredkv.tune(*model, read_text(args.text), folder, args.memory, steps=args.steps))
        minutes = (time.process_time() - started) / 60
        tuned, _ = load_model(folder, args.device, "float32")

    by_token = np.stack([divergences(untuned, tuned, each, args.memory) for each in np.split(ids, PASSAGES)], axis=1)
    halves = {
        name: {"before": half[0].mean(1).tolist(), "after": half[1].mean(1).tolist()}
        for name, half in zip(("early", "late"), np.array_split(by_token, 2, axis=2), strict=True)
    }
    rises = {length: short_loss(tuned, ids, length) - short_loss(untuned, ids, length) for length in SHORT}
    figures = halves | {"rise": rises, "core minutes": minutes}
    recorder.save(f"{recorder.part('model')}, float32 | {args.memory}", figures)
    met = [verdict("core minutes", minutes, at_most=30)]
    for name, half in halves.items():
        fall = 1 - fmean(half["after"]) / fmean(half["before"])
        met.append(verdict(f"fall in {name} KL", fall, at_least=TARGETS.get(args.memory, {}).get(name, 0)))
    for length, rise in rises.items():
        met.append(verdict(f"rise in cross-entropy on {length} tokens, with the ordinary cache", rise, at_most=0.02))
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
