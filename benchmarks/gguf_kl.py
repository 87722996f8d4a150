"""How far our predictions inside llama.cpp are from those of stock llama.cpp, with the same file.

It reads only what the memory holds exactly. per_byte.py measures longer texts.
"""

import os
from pathlib import Path
from statistics import fmean

from common import make_parser, read_tokens
from contenders import Llama, Settings
from records import Recorder

from tieredkv.evaluate.reader import divergence
from tieredkv.runtimes.loading import load_runtime
from tieredkv.session.sampling import log_softmax
from tieredkv.session.turn import CHUNK

FLOOR = "stock, flash attention off"
OPENINGS = 4  # stretches of a text that are each read into an empty memory, since few tokens fit in one


def mean_kl(runtime, spec, peer, ids):
    """The mean KL of ours and of the floor, from stock llama.cpp with flash attention."""
    cache, kl = runtime.new_cache(spec), {spec: [], FLOOR: []}
    stock, floor = (peer.open(Settings(flash=flash), 0, len(ids)) for flash in (True, False))
    for start in range(0, len(ids), CHUNK):
        piece = ids[start : start + CHUNK]
        places = range(len(piece))
        expected = log_softmax(stock.predict(piece, places))
        kl[spec] += divergence(expected, log_softmax(runtime.predict([(cache, piece)], places))).tolist()
        kl[FLOOR] += divergence(expected, log_softmax(floor.predict(piece, places))).tolist()
    return {name: fmean(each) for name, each in kl.items()}


def main(arguments=None):
    parser = make_parser(__doc__)
    parser.add_argument("model", help="a GGUF file")
    parser.add_argument("texts", nargs="+")
    parser.add_argument("--threads", type=int, default=os.cpu_count(), help="of stock llama.cpp")
    args = parser.parse_args(arguments)
    recorder = Recorder("gguf_kl", args, ("tieredkv", *Llama.PACKAGES))

    runtime, peer = load_runtime(args.model), Llama(args, [])
    fits = runtime.new_cache(args.memory).memory.exact_tokens
    for text in args.texts:
        ids = read_tokens(runtime.vocabulary, text, args.skip, OPENINGS * fits).reshape(OPENINGS, fits).tolist()
        means = [mean_kl(runtime, args.memory, peer, stretch) for stretch in ids]
        figures = {name: fmean(each[name] for each in means) for name in means[0]}
        recorder.save(f"{fits:,} tokens, which fit | {recorder.part('model')}, {Path(text).name}", figures)


if __name__ == "__main__":
    main()
