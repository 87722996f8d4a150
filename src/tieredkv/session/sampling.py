"""Chooses the next token from the logits. The options have transformers' names and meanings, and OpenAI's penalties."""

import math
import sys
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from tieredkv.errors import InputError, StateError

Logits = NDArray[np.float32]  # [vocabulary]
Mask = NDArray[np.bool_]

RECENT = 1024  # tokens that the repetition penalties look back over
GREEDY_BELOW = 1e-4  # dividing by a smaller temperature could overflow
LLAMA_CPP = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}  # its defaults


class Grammar(Protocol):
    """The state of one answer within a grammar."""

    @property
    def is_complete(self) -> bool: ...

    def forbidden(self) -> Mask: ...

    def take(self, token: int) -> None: ...

    def take_text(self, text: str) -> bool:
        """Whether the answer can begin so. If not, the grammar is as it was."""

    def fork(self) -> Self: ...


def log_softmax(scores: Logits) -> Logits:
    """Along the last axis."""
    with np.errstate(invalid="ignore"):  # it is for the caller to report output that is not finite
        shifted = scores - scores.max(-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
    return shifted


def softmax(scores: Logits) -> Logits:
    return np.exp(log_softmax(scores))


def top_k(scores: Logits, count: int) -> Mask:
    count = min(count, len(scores))
    return scores >= np.partition(scores, -count)[-count]


def top_p(scores: Logits, mass: float) -> Mask:
    ascending = np.argsort(scores, kind="stable")
    kept = np.empty(len(scores), bool)
    kept[ascending] = softmax(scores[ascending]).cumsum(dtype=np.float64) > 1 - mass
    kept[ascending[-1]] = True
    return kept


def min_p(scores: Logits, share: float) -> Mask:
    return np.exp(scores - scores.max()) >= share


def typical_p(scores: Logits, mass: float) -> Mask:
    """Keeps the tokens whose surprisal is nearest to the entropy."""
    surprisal, probabilities = -log_softmax(scores), softmax(scores)
    distance = np.abs(surprisal - (surprisal * probabilities).sum())
    order = np.argsort(distance)
    last = min(int((probabilities[order].cumsum() < mass).sum()), len(scores) - 1)
    return distance <= distance[order[last]]


# Each tells which finite scores stay. They are applied in this order, and do nothing at the value beside them.
FILTERS: dict[str, tuple[int, Callable[[Logits, Any], Mask]]] = {
    "top_k": (0, top_k),
    "top_p": (1, top_p),
    "min_p": (0, min_p),
    "typical_p": (1, typical_p),
}
_ONLY_FOR_SAMPLING = ("temperature", *FILTERS)


def is_count(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0


def _is_finite(value: Any) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


def _is_positive(value: Any) -> bool:
    return _is_finite(value) and value > 0


def _is_share(value: Any) -> bool:
    return _is_finite(value) and 0 <= value <= 1


def _are_ids(value: Any) -> bool:
    return is_count(value) or (isinstance(value, list | tuple) and all(map(is_count, value)))


def _is_seed(value: Any) -> bool:
    return isinstance(value, Integral | np.random.Generator)


def generator(seed: Any) -> "np.random.Generator":
    """From any whole number, or None. A generator is returned as it is, so that several replies can share it."""
    return np.random.default_rng(int(seed) % 2**64 if isinstance(seed, Integral) else seed)


class _Option(NamedTuple):
    default: Any
    is_valid: Callable[[Any], bool]
    wanted: str


_OPTIONS = {
    "do_sample": _Option(False, lambda value: isinstance(value, bool), "True or False"),
    "seed": _Option(None, _is_seed, "a whole number"),
    "temperature": _Option(1.0, _is_positive, "above 0"),
    "top_k": _Option(50, is_count, "a whole number, 0 or more"),
    "top_p": _Option(1.0, _is_share, "from 0 to 1"),
    "min_p": _Option(0.0, _is_share, "from 0 to 1"),
    "typical_p": _Option(1.0, lambda value: _is_share(value) and value > 0, "above 0 and at most 1"),
    "repetition_penalty": _Option(1.0, _is_positive, "above 0"),
    "frequency_penalty": _Option(0.0, _is_finite, "a number"),
    "presence_penalty": _Option(0.0, _is_finite, "a number"),
    "no_repeat_ngram_size": _Option(0, is_count, "a whole number, 0 or more"),
    "min_new_tokens": _Option(0, is_count, "a whole number, 0 or more"),
    "eos_token_id": _Option((), _are_ids, "a token id or a list of them"),
    "suppress_tokens": _Option((), _are_ids, "a token id or a list of them"),
}
CHAT_OPTIONS = (*_ONLY_FOR_SAMPLING, "repetition_penalty", "frequency_penalty", "presence_penalty", "seed")


def chat_options(recommended: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The `Sampler` options of a chat: what the user gave, else what the model's files recommend, else llama.cpp's.

    A temperature of 0 is greedy.
    """
    stated = {name: recommended[name] for name in CHAT_OPTIONS if recommended.get(name) is not None}
    options: dict[str, Any] = {"temperature": 1.0, "top_k": 0} if stated.keys() & LLAMA_CPP.keys() else dict(LLAMA_CPP)
    options |= stated
    if recommended.get("do_sample") is False and not given.keys() & FILTERS.keys():
        options["temperature"] = 0
    options |= given
    if options["temperature"] >= GREEDY_BELOW:
        return options | {"do_sample": True}
    return {name: value for name, value in options.items() if name not in _ONLY_FOR_SAMPLING}


class Sampler:
    """Samples one reply. An option that is left out comes from `defaults`, except `do_sample`; None turns one off.

    Without a `seed`, in a program that has imported torch, it takes torch's random numbers as transformers does.
    """

    def __init__(
        self, defaults: Mapping[str, Any], options: Mapping[str, Any], logit_bias: Mapping[int, float] | None = None
    ) -> None:
        values = self._values = _checked(defaults, options)
        self.end_tokens, self._suppressed = _listed(values["eos_token_id"]), _listed(values["suppress_tokens"])
        self._torch = sys.modules.get("torch") if values["seed"] is None else None
        self._random = generator(values["seed"])
        # Whether the user can expect the same tokens from a second run. `torch.manual_seed` may have been called.
        self.is_repeatable = not values["do_sample"] or values["seed"] is not None or self._torch is not None
        self._bias = logit_bias or {}
        self._recent: deque[int] = deque(maxlen=RECENT)
        self._counts: Counter[int] = Counter()  # of the reply's own tokens

    def look_back(self, ids: Iterable[int]) -> None:
        """Have the repetition penalties count these tokens before the reply too."""
        self._recent.extend(ids)

    def keep(self, token: int) -> None:
        """Counts a token of the reply for the penalties."""
        self._recent.append(token)
        self._counts[token] += 1

    def draw(self, logits: Logits, grammar: Grammar | None = None) -> int:
        if not math.isfinite(logits[logits.argmax()]):  # argmax finds a NaN first
            raise StateError("the model's predictions are not finite; if it runs in float16, try bfloat16 or float32")
        scores = self._penalised(logits)
        scores[[token for token in self._banned() if token < len(scores)]] = -math.inf
        if grammar:
            scores[grammar.forbidden()[: len(scores)]] = -math.inf
        if not self._values["do_sample"] or scores.max() == -math.inf:
            return int(scores.argmax())
        ids = np.flatnonzero(scores > -math.inf)
        scores = scores[ids] / np.float32(self._values["temperature"] or 1)
        for name, (off, keeps) in FILTERS.items():
            if self._values[name] not in (None, off):
                kept = keeps(scores, self._values[name])
                ids, scores = ids[kept], scores[kept]
        if not self._torch:
            return int(ids[(scores + self._random.gumbel(size=len(ids))).argmax()])
        probabilities = np.zeros_like(logits)
        probabilities[ids] = softmax(scores)
        return int(self._torch.multinomial(self._torch.from_numpy(probabilities), 1))

    def _penalised(self, logits: Logits) -> Logits:
        scores, values = logits.copy(), self._values
        if self._bias:
            scores[list(self._bias)] += list(self._bias.values())
        frequency, presence = values["frequency_penalty"] or 0, values["presence_penalty"] or 0
        if frequency or presence:
            scores[list(self._counts)] -= frequency * np.array(list(self._counts.values())) + presence
        if (penalty := values["repetition_penalty"]) not in (None, 1):
            seen = scores[ids := list(self._recent)]
            scores[ids] = np.where(seen < 0, seen * penalty, seen / penalty)
        return scores

    def _banned(self) -> list[int]:
        banned = list(self._suppressed)
        if (fewest := self._values["min_new_tokens"]) and self._counts.total() < fewest:
            banned += self.end_tokens
        if (size := self._values["no_repeat_ngram_size"]) and len(self._recent) >= size:
            ids = np.array(self._recent)
            ngrams = sliding_window_view(ids, size)
            banned += ngrams[(ngrams[:, :-1] == ids[len(ids) + 1 - size :]).all(1), -1].tolist()
        return banned


def _checked(defaults: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """The value of every option."""
    if unknown := sorted(options.keys() - _OPTIONS.keys()):
        raise InputError(f"generate has no option {unknown[0]}; it takes max_new_tokens, draft, {', '.join(_OPTIONS)}")
    given = {"do_sample": False, **options}
    if not given["do_sample"]:
        if idle := [name for name in _ONLY_FOR_SAMPLING if options.get(name) is not None]:
            warnings.warn(f"without do_sample=True, generate ignores {', '.join(idle)}", stacklevel=5)
        given |= dict.fromkeys(_ONLY_FOR_SAMPLING)
    values = {}
    for name, option in _OPTIONS.items():
        configured = defaults.get(name)
        values[name] = value = given.get(name, option.default if configured is None else configured)
        if value is not None and not option.is_valid(value):
            raise InputError(f"{name} must be {option.wanted}, not {value!r}")
    return values


def _listed(ids: int | Sequence[int] | None) -> list[int]:
    if ids is None:
        return []
    return list(ids) if isinstance(ids, Sequence) else [ids]
