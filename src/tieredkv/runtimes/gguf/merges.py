"""The merges of a SentencePiece vocabulary, which a file gives only as scores."""

from collections.abc import Sequence

import numpy as np


def merges_by_score(tokens: Sequence[str], scores: Sequence[float], made: Sequence[bool]) -> list[tuple[str, str]]:
    """Every way to cut a token in two others, the best-scored token first. Only those marked in `made` are cut."""
    lengths = np.fromiter(map(len, tokens), np.int64, len(tokens))
    letters = np.frombuffer("".join(tokens).encode("utf-32-le"), np.uint32)
    owners, ends = np.repeat(np.arange(len(tokens)), lengths), lengths.cumsum()
    # For a cut after each letter. The last of a token has no right part.
    lefts = _tokens_so_far(letters, ends - lengths, lengths, 1)[:-1]
    rights = _tokens_so_far(letters, ends - 1, lengths, -1)[1:]
    (cuts,) = np.nonzero((lefts >= 0) & (rights >= 0) & (owners[:-1] == owners[1:]) & np.array(made)[owners[:-1]])
    # Of equal scores SentencePiece takes the leftmost, which in a run of one letter has the longest left part.
    cuts = cuts[np.lexsort((-lengths[lefts[cuts]], -np.array(scores, np.float64)[owners[cuts]]))]
    names = np.array(tokens, object)
    return list(zip(names[lefts[cuts]], names[rights[cuts]], strict=True))


def _tokens_so_far(letters: np.ndarray, firsts: np.ndarray, lengths: np.ndarray, step: int) -> np.ndarray:
    """For each letter, the token that is spelt from the first letter of its own token up to it, or -1.

    All tokens walk down a trie together, a letter a turn: trying each cut in Python takes seconds.
    """
    found = np.empty(len(letters), np.int64)
    walking, nodes, depth = np.arange(len(lengths)), np.zeros(len(lengths), np.int64), 0
    while len(walking):
        places = firsts[walking] + step * depth
        distinct, nodes = np.unique(nodes << 32 | letters[places], return_inverse=True)
        depth += 1
        done = lengths[walking] == depth
        token_at = np.full(len(distinct), -1)
        token_at[nodes[done]] = walking[done]
        found[places] = token_at[nodes]
        walking, nodes = walking[~done], nodes[~done]
    return found
