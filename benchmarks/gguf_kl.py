"""How far our predictions inside llama.cpp are from those of stock llama.cpp, with the same file."""

import os
from pathlib import Path
from statistics import fmean

import numpy as np
from common import make_parser, read_tokens
from contenders import Llama, Settings
from records import Recorder

from tieredkv.runtimes.loading import load_runtime
from tieredkv.session.turn import CHUNK

FLOOR = "stock, flash attention off"
OPENINGS = 4  # stretches of a text that are each read into an empty memory, since few tokens fit in one


def divergence(expected, got):
    """KL between the distributions of each pair of rows of logits."""
    expected, got = (np.asarray(each, np.float64) for each in (expected, got))
    expected, got = (each - np.logaddexp.reduce(each, axis=-1, keepdims=True) for each in (expected, got))
    return (np.exp(expected) * (expected - got)).sum(-1).tolist()


def mean_kl(runtime, spec, peer, ids, first):
    """The mean from place `first` on, of ours and of the floor, from stock llama.cpp with flash attention."""
    cache, kl = runtime.new_cache(spec), {spec: [], FLOOR: []}
    stock, floor = (peer.open(Settings(flash=flash), 0, len(ids)) for flash in (True, False))
    for start in range(0, len(ids), CHUNK):
        piece = ids[start : start + CHUNK]
        places = range(len(piece))[max(0, first - start) :]
        expected = stock.predict(piece, places)
        kl[spec] += divergence(expected, runtime.predict([(cache, piece)], places))
        kl[FLOOR] += divergence(expected, floor.predict(piece, places))
    return {name: fmean(each) for name, each in kl.items()}


def main(arguments=None):
    parser = make_parser(__doc__)
    parser.add_argument("model", help="a GGUF file")
    parser.add_argument("texts", nargs="+")
    parser.add_argument("--length", type=int, default=2048, help="tokens of each text")
    parser.add_argument("--threads", type=int, default=os.cpu_count(), help="of stock llama.cpp")
    args = parser.parse_args(arguments)
    recorder = Recorder("gguf_kl", args, ("tieredkv", *Llama.PACKAGES))

    runtime, peer = load_runtime(args.model), Llama(args, [])
    fits = min(args.length, runtime.new_cache(args.memory).memory.exact_tokens)
    for text in args.texts:
        ids = read_tokens(runtime.vocabulary, text, args.skip, args.length).tolist()
        starts = range(0, args.length - fits + 1, fits)[:OPENINGS]
        short = [mean_kl(runtime, args.memory, peer, ids[start : start + fits], 0) for start in starts]
        rows = {
            f"{fits:,} tokens, which fit": {name: fmean(each[name] for each in short) for name in short[0]},
            f"{args.length:,} tokens": mean_kl(runtime, args.memory, peer, ids, args.length // 2),
        }
        for row, figures in rows.items():
            recorder.save(f"{recorder.part('model')} | {Path(text).name}, {row}", figures)


if __name__ == "__main__":
    main()
