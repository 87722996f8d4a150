"""While nothing is folded, logits equal the stock model's, however the text is cut into calls."""

import sys
from itertools import accumulate, cycle, takewhile
from pathlib import Path

import torch
from common import PYTHIA, SMOLLM, make_parser, read_tokens, verdict
from records import Recorder

import tieredkv
from tieredkv.cli.loading import load_model
from tieredkv.evaluate.reader import Reader

PIECES = (1, 7, 33, 1, 64, 2, 31, 50)


def read_unevenly(reader, ids):
    cuts = takewhile(lambda cut: cut < len(ids), accumulate(cycle(PIECES)))
    return torch.cat([reader.read(piece) for piece in ids.tensor_split(list(cuts))])


def gap(a, b):
    return (a - b).abs().max().item()


def main(arguments=None):
    parser = make_parser(__doc__)
    parser.add_argument("text")
    parser.add_argument("--models", nargs="+", default=[SMOLLM, PYTHIA], help="names or folders")
    parser.add_argument("--length", type=int, default=190, help="tokens")
    args = parser.parse_args(arguments)
    recorder = Recorder("exactness", args)

    met = []
    for name in args.models:
        model, tokenizer = load_model(name, args.device, "float32")
        ids = read_tokens(tokenizer, args.text, args.skip, args.length)
        stock = Reader(model, None).read(ids)
        stock_cut, cut = (read_unevenly(Reader(model, spec), ids) for spec in (None, args.memory))
        tieredkv.detach(model)
        precise = Reader(model.double(), None).read(ids)
        gaps = {"ours in pieces, from stock": gap(cut, stock), "stock in pieces, from stock": gap(stock_cut, stock)}
        gaps |= {"ours, from float64": gap(cut, precise), "stock, from float64": gap(stock, precise)}
        recorder.save(f"{args.memory}, float32, {args.length} tokens | {Path(name).name}", gaps)
        met.append(verdict("ours in pieces, from stock", gap(cut, stock), at_most=1e-3))
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
