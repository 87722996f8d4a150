"""Sampling the next token, with transformers' options."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tieredkv.errors import InputError, StateError
from tieredkv.stream.logits import PENALTIES, WARPERS


class _Option(NamedTuple):
    default: Any
    valid: Callable[[Any], bool]
    wanted: str


def is_count(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0


def _is_positive(value: Any) -> bool:
    return isinstance(value, Real) and 0 < float(value) < math.inf


def _is_share(value: Any) -> bool:
    return isinstance(value, Real) and 0 <= float(value) <= 1


def _are_ids(value: Any) -> bool:
    return is_count(value) or (isinstance(value, list | tuple) and all(map(is_count, value)))


_OPTIONS = {
    "do_sample": _Option(False, lambda value: isinstance(value, bool), "True or False"),
    "temperature": _Option(1.0, _is_positive, "above 0"),
    "top_k": _Option(50, is_count, "a whole number, 0 or more"),
    "top_p": _Option(1.0, _is_share, "from 0 to 1"),
    "min_p": _Option(0.0, _is_share, "from 0 to 1"),
    "typical_p": _Option(1.0, lambda value: _is_share(value) and value > 0, "above 0 and at most 1"),
    "repetition_penalty": _Option(1.0, _is_positive, "above 0"),
    "no_repeat_ngram_size": _Option(0, is_count, "a whole number, 0 or more"),
    "min_new_tokens": _Option(0, is_count, "a whole number, 0 or more"),
    "eos_token_id": _Option((), _are_ids, "a token id or a list of them"),
    "suppress_tokens": _Option((), _are_ids, "a token id or a list of them"),
}


def _token_list(ids: int | Sequence[int] | None) -> list[int]:
    if ids is None:
        return []
    return list(ids) if isinstance(ids, Sequence) else [ids]


def _in_force(table: Mapping[str, tuple[int, Any]], values: dict[str, Any]) -> list[tuple[Any, Any]]:
    return [(apply, values[name]) for name, (off, apply) in table.items() if values.get(name) not in (None, off)]


class Sampler:
    """An option that is left out comes from the model's `defaults`, except `do_sample`; None turns one off."""

    def __init__(
        self, defaults: Mapping[str, Any], options: dict[str, Any], generator: torch.Generator | None = None
    ) -> None:
        self._generator = generator
        if unknown := sorted(options.keys() - _OPTIONS.keys()):
            raise InputError(f"generate has no option {unknown[0]}; it takes max_new_tokens, {', '.join(_OPTIONS)}")
        self._samples = bool(options.get("do_sample"))
        if not self._samples and (idle := [name for name in WARPERS if options.get(name) is not None]):
            warnings.warn(f"without do_sample=True, generate ignores {', '.join(idle)}", stacklevel=3)

        values = {}
        for name, option in _OPTIONS.items():
            if name in WARPERS and not self._samples:
                continue
            configured = defaults.get(name)
            value = options.get(name, option.default if configured is None else configured)
            if value is not None and not option.valid(value):
                raise InputError(f"{name} must be {option.wanted}, not {value!r}")
            values[name] = value

        self.stops = _token_list(values["eos_token_id"])
        self._suppressed = _token_list(values["suppress_tokens"])
        self._fewest = values["min_new_tokens"] or 0
        self._penalties, self._warpers = _in_force(PENALTIES, values), _in_force(WARPERS, values)

    def sample(self, logits: Tensor, recent: Sequence[int], step: int) -> int:
        """`logits` is [vocabulary]; `recent` is what the penalties look back over; `step` counts from 0."""
        scores = logits if logits.dtype == torch.float32 else logits.float()
        # NumPy takes a tenth of the time, and wakes no thread. Both find a NaN first.
        found = scores.numpy() if scores.is_cpu and not scores.requires_grad else scores
        if not math.isfinite(found[best := int(found.argmax())]):
            raise StateError("the model's predictions are not finite; if it runs in float16, try bfloat16 or float32")
        banned = self._suppressed + (self.stops if step < self._fewest else [])
        if not (self._samples or self._penalties or best in banned):
            return best
        scores = scores.clone()
        if banned := [token for token in banned if token < len(scores)]:
            scores[banned] = -math.inf
        if self._penalties:
            ids = torch.tensor(list(recent), dtype=torch.long, device=scores.device)
            for penalise, value in self._penalties:
                scores = penalise(scores, ids, value)
        for warp, value in self._warpers:
            scores = warp(scores, value)
        if not self._samples:
            return int(scores.argmax())
        return int(torch.multinomial(scores.softmax(-1), 1, generator=self._generator))
