"""transformers' logits processors, for one row of scores [vocabulary] and its recent ids [tokens]."""

import math

import torch
from torch import Tensor


def repetition_penalty(scores: Tensor, ids: Tensor, penalty: float) -> Tensor:
    seen = scores[ids]
    return scores.scatter(0, ids, torch.where(seen < 0, seen * float(penalty), seen / float(penalty)))


def no_repeat_ngram(scores: Tensor, ids: Tensor, size: int) -> Tensor:
    if len(ids) < size:
        return scores
    ngrams = ids.unfold(0, size, 1)
    would_repeat = (ngrams[:, :-1] == ids[len(ids) + 1 - size :]).all(1)
    return scores.index_fill(0, ngrams[would_repeat, -1], -math.inf)


def temperature(scores: Tensor, value: float) -> Tensor:
    return scores / float(value)


def top_k(scores: Tensor, count: int) -> Tensor:
    return scores.masked_fill(scores < scores.topk(min(count, len(scores))).values[-1], -math.inf)


def top_p(scores: Tensor, mass: float) -> Tensor:
    ascending, order = scores.sort()
    in_tail = ascending.softmax(0).cumsum(0) <= 1 - mass
    return scores.index_fill(0, order[:-1][in_tail[:-1]], -math.inf)  # the likeliest token always stays


def min_p(scores: Tensor, share: float) -> Tensor:
    probabilities = scores.softmax(0)
    return scores.masked_fill(probabilities < share * probabilities.max(), -math.inf)


def typical_p(scores: Tensor, mass: float) -> Tensor:
    """Keeps the tokens whose surprisal is nearest to the entropy."""
    surprisal = -scores.log_softmax(0)
    distance = (surprisal - (surprisal * (-surprisal).exp()).nansum()).abs()
    ascending, order = distance.sort()
    last = (scores[order].softmax(0).cumsum(0) < mass).sum().clamp(max=len(scores) - 1)
    return scores.masked_fill(distance > ascending[last], -math.inf)


# By option, in the order in which transformers applies them. Each does nothing at the value beside it.
PENALTIES = {"repetition_penalty": (1, repetition_penalty), "no_repeat_ngram_size": (0, no_repeat_ngram)}
WARPERS = {
    "temperature": (1, temperature),
    "top_k": (0, top_k),
    "top_p": (1, top_p),
    "min_p": (0, min_p),
    "typical_p": (1, typical_p),
}
