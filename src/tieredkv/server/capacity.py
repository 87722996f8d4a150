"""How many tokens the memory can pin or hold exactly, and the model can take."""

import logging
from bisect import bisect_left
from functools import cached_property, lru_cache

from tieredkv.errors import TieredKVError
from tieredkv.server.prompt import Prompt
from tieredkv.server.schema import ApiError
from tieredkv.server.store import Store
from tieredkv.state.layout import UNLIMITED

_COUNTED_PAST = 1 << 16  # tokens. Counting all of a prompt that is far too long would only delay its refusal
_log = logging.getLogger(__name__)


class Capacity:
    """Any thread may use it."""

    def __init__(self, store: Store) -> None:
        self._store, self._model, self._has_warned = store, store.empty.architecture, False
        self.exact_tokens = lru_cache(maxsize=256)(self._exact_tokens)

    def pins_for(self, opening: Prompt) -> tuple[int, int]:
        """Its tokens, and how many are pinned. One that is cut anyway leaves half of the memory to the conversation."""
        tokens = opening.count(enough=self._model.limit)
        if tokens <= self._most_pins:
            return tokens, tokens
        pins = self._most_pins // 2
        if not self._has_warned and tokens <= self._model.limit:
            self._has_warned = True
            _log.warning(
                f"a system message and tools of {tokens:,} tokens are more than the {self._most_pins:,} that this "
                f"memory can pin, so only their first {pins:,} stay exact; --memory can give a larger budget"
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

    def _exact_tokens(self, pins: int) -> int:
        return self._store.pinned(pins).memory.exact_tokens

    @cached_property
    def _most_pins(self) -> int:
        return bisect_left(range(1, self._model.shapes[0].trained_length + 1), True, key=self._is_too_many)

    def _is_too_many(self, pins: int) -> bool:
        try:
            self._store.pinned(pins)
        except TieredKVError:
            return True
        return False
