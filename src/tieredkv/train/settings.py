"""The choices of a tuning run."""

import math
from dataclasses import dataclass, replace
from numbers import Real
from typing import Self

from tieredkv.errors import InputError
from tieredkv.memory.layout import UNLIMITED
from tieredkv.runtimes.transformers import TieredCache
from tieredkv.session.sampling import is_count

LOSSES = ("distill", "next-token")
USUAL_LENGTH = 2048
# The steps take turns at these fractions of the length. Every text has a start, and only long ones have late positions.
LENGTH_DIVISORS = (1, 2, 4, 2)
PAST_FULL = 32  # the fewest tokens of a sequence that must be read by a full memory


@dataclass(frozen=True)
class Settings:
    steps: int = 60
    loss: str = "distill"
    all_weights: bool = False
    rank: int = 16
    learning_rate: float | None = None
    length: int | None = None  # tokens in the longest sequences
    chunk: int = 1024  # tokens that a gradient reaches back over
    batch: int = 1  # sequences in a step, for each process
    seed: int = 0

    def __post_init__(self) -> None:
        if self.loss not in LOSSES:
            raise InputError(f"loss must be {' or '.join(LOSSES)}, not {self.loss!r}")
        for name in ("steps", "rank", "length", "chunk", "batch"):
            value = getattr(self, name)
            if not (is_count(value) and value > 0) and (name, value) != ("length", None):
                raise InputError(f"{name} must be a whole number above 0, not {value!r}")
        if not (is_count(self.seed) and self.seed < 2**63):
            raise InputError(f"seed must be a whole number from 0 to 2**63, not {self.seed!r}")
        rate = self.learning_rate
        if rate is not None and not (isinstance(rate, Real) and 0 < rate < math.inf):
            raise InputError(f"the learning rate must be above 0, not {rate!r}")

    @property
    def distils(self) -> bool:
        return self.loss == "distill"

    def fitted(self, cache: TieredCache, tokens: int) -> Self:
        """With a length at which the memory fills, and of which a text of `tokens` tokens holds two."""
        model, least = cache.architecture, _least_length(cache)
        trained = model.shapes[0].trained_length
        if cache.memory.exact_tokens >= UNLIMITED and self.distils:
            raise InputError(f"{cache.spec} loses nothing, so there is nothing to distil: use the next-token loss")
        most = min(model.limit, trained if self.distils else UNLIMITED)
        length = self.length or max(least, min(most, tokens // 2 - 1, max(2 * least, min(trained, USUAL_LENGTH))))
        if length > most:
            why = model.limit_reason if most == model.limit else "past it only the next-token loss works"
            needed = f"{length:,} tokens" if self.length else f"the {length:,} tokens that fill {cache.spec}"
            raise InputError(f"{needed} are more than the model's length of {most:,}: {why}")
        if length < least:
            raise InputError(f"a length of {length:,} does not fill {cache.spec}: it takes at least {least:,} tokens")
        if tokens < 2 * (length + 1):
            purpose = f"for a length of {length:,}" if self.length else f"to fill {cache.spec}"
            raise InputError(
                f"the text is too short {purpose}: it has {tokens:,} tokens, "
                f"and one sequence to learn from and one to hold out take {2 * (length + 1):,}"
            )
        return replace(self, length=length)

    def length_at(self, step: int, cache: TieredCache) -> int:
        """The tokens in each sequence of a step. None is shortened to less than twice what fills the memory."""
        assert self.length
        shortened = self.length // LENGTH_DIVISORS[step % len(LENGTH_DIVISORS)]
        return min(self.length, max(shortened, 2 * _least_length(cache)))


def _least_length(cache: TieredCache) -> int:
    full_at = cache.memory.exact_tokens
    return PAST_FULL + (full_at if full_at < UNLIMITED else 0)
