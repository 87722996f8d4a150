"""How far our predictions inside llama.cpp are from those of stock llama.cpp, with the same file."""

from statistics import fmean

import torch
from speed_contender import PEER, PIECE
from speed_llama import Session, Settings

OPENINGS = 4  # stretches of a text that are each read into an empty memory, since few tokens fit in one


def divergence(expected, got):
    """KL between the distributions of each pair of rows of logits."""
    expected, got = (torch.as_tensor(each).log_softmax(-1) for each in (expected, got))
    return (expected.exp() * (expected - got)).sum(-1).tolist()


def mean_kl(runtime, memories, setup, ids, first):
    """From place `first` on, and from the peer with flash attention. The peer without it is the floor."""
    caches = {name: runtime.new_cache(spec) for name, spec in memories.items()}
    stock, floor = (Session(Settings(setup.gguf[0], flash=flash), len(ids), setup.threads) for flash in (True, False))
    kl = {name: [] for name in [*caches, PEER]}
    for start in range(0, len(ids), PIECE):
        piece = ids[start : start + PIECE]
        places = range(len(piece))[max(0, first - start) :]
        got = {name: runtime.predict([(cache, piece)], places) for name, cache in caches.items()}
        expected, got[PEER] = (session.predict(piece, places) for session in (stock, floor))
        for name, logits in got.items():
            kl[name] += divergence(expected, logits)
    return {name: fmean(each) for name, each in kl.items()}


def measure(runtime, memories, setup, texts):
    """`texts` has the ids of each, all of one length."""
    length = len(next(iter(texts.values())))
    fits = min(length, *(runtime.new_cache(spec).memory.exact_tokens for spec in memories.values()))
    figures = {"fits": fits, "length": length, "short": {}, "long": {}}
    for text, ids in texts.items():
        starts = range(0, length - fits + 1, fits)[:OPENINGS]
        short = [mean_kl(runtime, memories, setup, ids[start : start + fits], 0) for start in starts]
        figures["short"][text] = {name: fmean(each[name] for each in short) for name in short[0]}
        figures["long"][text] = mean_kl(runtime, memories, setup, ids, length // 2)
    return figures
