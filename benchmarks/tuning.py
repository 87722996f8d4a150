"""Tune with the defaults on one text. On another, measure KL from the untuned model's full cache, and short contexts.

The tuned model is opened from its folder, as `--model DIR` does.
"""

import sys
import tempfile
import time
from statistics import fmean

import torch
import torch.nn.functional as F
from common import PYTHIA, make_parser, read_tokens, verdict
from per_byte import second_half
from records import Recorder

import tieredkv
from tieredkv.cli.inputs import read_text
from tieredkv.cli.loading import load_model

LENGTH, PASSAGES = 2048, 4
SHORT = (64, 256)
TARGETS = {"tiered:e=16,m=64": 0.4, "adaptive:budget=256": 0.15}


@torch.no_grad()
def short_loss(model, ids, length):
    return fmean(model(row, labels=row).loss.item() for row in ids.view(-1, 1, length))


def divergence(model, untuned, ids, spec):
    pairs = ((second_half(model, row, spec), second_half(untuned, row, None)) for row in ids.view(PASSAGES, -1))
    return fmean(F.kl_div(got, expected, reduction="batchmean", log_target=True).item() for got, expected in pairs)


def main(arguments=None):
    parser = make_parser(__doc__)
    parser.add_argument("text", help="to tune on")
    parser.add_argument("other", help="to measure on")
    parser.add_argument("--model", default=PYTHIA, help="a name or a folder")
    parser.add_argument("--steps", type=int, default=60)
    args = parser.parse_args(arguments)
    recorder = Recorder("tuning", args)

    untuned, tokenizer = load_model(args.model, args.device, "float32")
    ids = torch.as_tensor(read_tokens(tokenizer, args.other, args.skip, PASSAGES * LENGTH), device=untuned.device)
    with tempfile.TemporaryDirectory() as folder:
        started, model = time.monotonic(), load_model(args.model, args.device, "float32")
        print(tieredkv.tune(*model, read_text(args.text), folder, args.memory, steps=args.steps))
        minutes = (time.monotonic() - started) / 60
        tuned, _ = load_model(folder, args.device, "float32")

    before, after = (divergence(model, untuned, ids, args.memory) for model in (untuned, tuned))
    rises = {length: short_loss(tuned, ids, length) - short_loss(untuned, ids, length) for length in SHORT}
    figures = {"before": before, "after": after, "rise": rises, "minutes": minutes}
    recorder.save(f"{recorder.part('model')}, float32 | {args.memory}", figures)
    met = [verdict("minutes", minutes, at_most=30)]
    met.append(verdict("fall in KL", 1 - after / before, at_least=TARGETS.get(args.memory, 0)))
    for length, rise in rises.items():
        met.append(verdict(f"rise in cross-entropy on {length} tokens, with the ordinary cache", rise, at_most=0.02))
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
