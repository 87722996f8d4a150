"""Many questions after one text, in few passes. Each sees the text and itself, and none of the others."""

from collections.abc import Iterator, Sequence
from copy import copy, deepcopy
from itertools import accumulate, chain
from typing import Any, Protocol

import torch
from torch import Tensor

from tieredkv.evaluate.reader import Reader
from tieredkv.runtimes.hf import TieredCache, cache_argument, input_device
from tieredkv.runtimes.hf.versions import rope_parameters

PASS_TOKENS = 512  # bounds a pass's logits and mask
FORK_BYTES = 256 * 2**20  # of all the forks in a pass, unless one alone is larger


class Question(Protocol):
    @property
    def question(self) -> list[int]: ...

    @property
    def answer(self) -> list[int]: ...


@torch.no_grad()
def ask(reader: Reader, questions: Sequence[Question]) -> list[list[bool]]:
    """For each token of each answer, whether it is the likeliest after those before it. `reader` is left as it was."""
    if isinstance(reader.cache, TieredCache):
        run, most = _as_forks, max(1, FORK_BYTES // max(1, reader.nbytes))
    elif _can_mask(reader):
        run, most = _under_a_mask, len(questions)
    else:
        run, most = _on_a_copy, 1
    hits = []
    for group in _groups(questions, most):
        rows = [each.question + each.answer[:-1] for each in group]
        ends = accumulate(map(len, rows))
        scored = [at for each, end in zip(group, ends, strict=True) for at in range(end - len(each.answer), end)]
        guesses = iter(run(reader, rows, scored).argmax(-1).tolist())
        hits += [[next(guesses) == token for token in each.answer] for each in group]
    return hits


def _groups(questions: Sequence[Question], most: int) -> Iterator[Sequence[Question]]:
    longest = max((len(each.question + each.answer) for each in questions), default=1)
    size = max(1, min(most, PASS_TOKENS // longest))
    return (questions[start : start + size] for start in range(0, len(questions), size))


def _logits(model: Any, cache: Any, rows: list[list[int]], scored: list[int], **inputs: Any) -> Tensor:
    """[scored, vocabulary], of the rows laid end to end."""
    ids, keep = (torch.tensor(each, device=input_device(model)) for each in ([[*chain(*rows)]], scored))
    return model(ids, use_cache=True, logits_to_keep=keep, **cache_argument(model, cache), **inputs).logits[0]


def _as_forks(reader: Any, rows: list[list[int]], scored: list[int]) -> Tensor:
    forks = TieredCache.joined([reader.cache.fork() for _ in rows])
    return _logits(reader.model, forks, rows, scored, tieredkv_lengths=[*map(len, rows)])


def _can_mask(reader: Reader) -> bool:
    """One mask must suit every layer, and a row's rotation must not depend on the longest row."""
    config = reader.model.config
    rescales = any(rope["rope_type"] in ("dynamic", "longrope") for rope in rope_parameters(config))
    return config._attn_implementation in ("sdpa", "eager") and not any(reader.cache.is_sliding) and not rescales


def _under_a_mask(reader: Any, rows: list[list[int]], scored: list[int]) -> Tensor:
    """The rows share the text's keys, so each of those is read once."""
    model, seen, device = reader.model, reader.cache.get_seq_length(), input_device(reader.model)
    positions = torch.cat([seen + torch.arange(len(row), device=device) for row in rows])
    visible = torch.block_diag(*(torch.ones(len(row), len(row), device=device).tril() for row in rows)).bool()
    mask = torch.zeros(1, 1, len(positions), seen + len(positions), dtype=model.dtype, device=device)
    mask[..., seen:].masked_fill_(~visible, torch.finfo(model.dtype).min)
    cache = copy(reader.cache)
    cache.layers = [*map(copy, cache.layers)]  # a layer replaces its tensors, and never writes to them
    return _logits(model, cache, rows, scored, attention_mask=mask, position_ids=positions[None])


def _on_a_copy(reader: Reader, rows: list[list[int]], scored: list[int]) -> Tensor:
    return _logits(reader.model, deepcopy(reader.cache), rows, scored)
