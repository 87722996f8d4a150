"""How many tokens the memory can pin or hold exactly, how many the model can take, and what they cost."""

import logging
from functools import lru_cache, partial
from typing import NamedTuple, Self

from tieredkv.memory.cache import Cache
from tieredkv.memory.layout import UNLIMITED
from tieredkv.server.prompt import Prompt
from tieredkv.server.schema import ApiError
from tieredkv.server.store import Store
from tieredkv.session.model import pinnable

_COUNTED_PAST = 1 << 16  # tokens. Counting all of a prompt that is far too long would only delay its refusal
_log = logging.getLogger(__name__)


class MemoryUse(NamedTuple):
    """How a state holds a conversation's tokens, which are the sum of the next three."""

    tokens: int = 0
    pinned: int = 0
    exact: int = 0
    folded: int = 0
    bytes: int = 0

    @classmethod
    def of(cls, cache: Cache, tokens: int, pins: int) -> Self:
        """Once the memory is full, a token counts as folded if it has left any head's ring."""
        pinned, folded = min(pins, tokens), 0
        if tokens > cache.memory.exact_tokens:
            plans = [plan.after(tokens) for layer in cache.memory.plans for plan in layer]
            layouts = [plan.layout for plan in plans if plan.layout.recent < plan.shape.window]
            folded = min(max((len(each.demoted(0, tokens)) for each in layouts), default=0), tokens - pinned)
        return cls(tokens, pinned, tokens - pinned - folded, folded, cache.nbytes)


class Capacity:
    """Any thread may use it."""

    def __init__(self, store: Store) -> None:
        self._store, self._model, self._has_warned = store, store.empty.architecture, False
        self._pinnable = lru_cache(maxsize=256)(partial(pinnable, store.empty))

    def pins_for(self, opening: Prompt) -> tuple[int, int]:
        """Its tokens, and how many of them are pinned."""
        tokens = opening.count(enough=self._model.limit)
        pins = self._pinnable(tokens)
        if pins < tokens <= self._model.limit and not self._has_warned:
            self._has_warned = True
            _log.warning(
                f"a system message and tools of {tokens:,} tokens are more than this memory can pin, so only their "
                f"first {pins:,} stay exact, and the rest is looked up in the archive if there is one"
            )
        return tokens, pins

    def length(self, prompt: Prompt, param: str) -> int:
        """Its tokens. This tokenises what must be prefilled, so that the runner need not."""
        self.require_fit(prompt, param)
        return len(self._store.longest(prompt)[1])

    def require_fit(self, prompt: Prompt, param: str, besides: int = 0) -> None:
        limit = self._model.limit
        if limit < UNLIMITED and (tokens := besides + prompt.count(enough=limit + _COUNTED_PAST)) > limit:
            count = f"{tokens:,}" if tokens <= limit + _COUNTED_PAST else f"over {limit + _COUNTED_PAST:,}"
            message = f"{self._model.limit_reason}, so it stops at {limit:,} tokens, and the prompt has {count}"
            raise ApiError(message, param, code="context_length_exceeded")

    def max_new_tokens(self, length: int, wanted: int) -> int:
        """How many tokens can follow a prompt of this length."""
        return min(wanted, self._model.limit + 1 - length)

    def exact_tokens(self, prompt: Prompt) -> int:
        return self._store.pinned(prompt.pins).memory.exact_tokens

    @property
    def file_tokens(self) -> int:
        """The most that a message's files can have in the prompt. A last position must leave room for the rest."""
        return min(self._store.empty.memory.exact_tokens, self._model.limit // 2)

    def state_bytes(self, prompt: Prompt, tokens: int) -> int:
        """The most that a state takes on its way to this many tokens."""
        memory = self._store.pinned(prompt.pins).memory
        plans = [plan for layer in memory.plans for plan in layer]
        sizes = (
            sum(plan.after(at).layout.nbytes(plan.shape) for plan in plans)
            for at in (min(tokens, memory.exact_tokens), tokens)
        )
        return max(sizes) + self._model.recurrent_bytes
