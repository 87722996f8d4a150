"""A model's memory, as every runtime hands it out."""

from copy import copy
from dataclasses import replace
from typing import Any, Self

from tieredkv.errors import InputError, SpecError, StateError
from tieredkv.memory import files, snapshot
from tieredkv.memory.architecture import Architecture
from tieredkv.memory.arena import Arena
from tieredkv.memory.layout import UNLIMITED
from tieredkv.memory.memory import Memory
from tieredkv.memory.policies.adaptive import EXACT_TOKENS
from tieredkv.memory.policies.auto import pinned_on_top
from tieredkv.memory.policies.window import SINKS, all_slide, keeping
from tieredkv.sizes import readable


class Cache:
    def __init__(self, architecture: Architecture, memory: Memory) -> None:
        self.architecture, self.memory = architecture, memory
        self.free_bytes: int | None = None  # when `budget=auto` was resolved. Pinning keeps within them

    @property
    def spec(self) -> str:
        return str(self.memory.policy)

    @property
    def summary(self) -> str:
        """The memory in a phrase: its spec, the most bytes that it takes, and what it keeps exact."""
        memory = self.memory
        if any(plan.grows for layer in memory.plans for plan in layer):
            return f"{self.spec}, which keeps every token and grows without limit"
        pinned = memory.pins if memory.pins > SINKS else memory.kept
        exact = memory.exact_tokens - pinned
        phrase = f"{self.spec} ({readable(memory.row_bytes + self.architecture.recurrent_bytes)}), which keeps "
        if memory.exact_tokens >= UNLIMITED:
            return phrase + "the model's whole sliding window exact"
        if pinned:
            phrase += f"{pinned:,} pinned tokens and the next {exact:,} exact"
        else:
            phrase += f"{exact:,} tokens exact"
        if not memory.auto or exact >= EXACT_TOKENS:
            return phrase
        if memory.exact_tokens >= self.architecture.shapes[0].trained_length:
            return f"{phrase}, as the model's trained length is {memory.exact_tokens:,}"
        if memory.kept and memory.exact_tokens >= min(shape.window for shape in memory.shapes):
            return f"{phrase}, as the model's sliding window is {memory.exact_tokens:,}"
        return f"{phrase}, as there was no free memory for more"

    @property
    def nbytes(self) -> int:
        """The bytes of all its rows now. They are allocated by the first step."""
        return self.memory.nbytes

    @property
    def tokens_seen(self) -> int:
        """The columns consumed so far, padding included."""
        return self.memory.columns_seen

    @property
    def counts(self) -> dict[str, int]:
        """Births, merges, Nerode merges, deaths and gate refusals, over all rows, layers and heads."""
        return self.memory.counts

    def fork(self) -> Self:
        """An independent copy."""
        return self._with(self.memory.fork())

    def emptied(self) -> Self:
        """A new cache with the same memory, which has read nothing."""
        return self._with(self.memory.with_rows([]))

    @classmethod
    def joined(cls, caches: list[Self]) -> Self:
        """A batch through which `caches`, of one row each, step together. If a step fails they must be dropped.

        A batch is never calibrated, so call `calibrate_for` on each cache first.
        """
        memory = caches[0].memory.with_rows([cache.memory.only_row() for cache in caches])
        memory.budgets = None  # each row has its own
        return caches[0]._with(memory)

    def _with(self, memory: Memory) -> Self:
        twin = copy(self)
        twin.memory = memory
        return twin

    def pin(self, tokens: int) -> None:
        """Have an empty cache keep at least its first `tokens` tokens exact for good.

        They come out of a budget that the user gave, and on top of `budget=auto`.
        """
        if not isinstance(tokens, int) or tokens < 0:
            raise InputError(f"pin takes a whole number of tokens, 0 or more, not {tokens!r}")
        if self.tokens_seen:
            raise StateError("only the opening of a sequence can be pinned, and this cache has begun to read")
        policy: Any = self.memory.policy
        shapes, budgets, auto = self.architecture.shapes, self.memory.budgets, self.memory.auto
        if auto and tokens > policy.pins:
            policy = pinned_on_top(policy, shapes, tokens, self.free_bytes)
        elif tokens > getattr(policy, "pins", tokens):
            if policy.name == "sink":  # its size is its budget
                if tokens >= policy.pins + policy.window:
                    raise SpecError(f"{tokens} pinned tokens leave no window in {policy}")
                policy = replace(policy, window=policy.pins + policy.window - tokens)
            policy = replace(policy, pins=tokens)
        kept = max(tokens, self.memory.kept) if all_slide(shapes) else 0
        if (policy, kept) != (self.memory.policy, self.memory.kept):
            planner, seen_as = keeping(policy, shapes, kept)
            self.memory = Memory(policy, shapes, budgets and planner.shrunk(seen_as, budgets), kept, auto)

    def save(self, path: files.FilePath, notes: dict[str, str] | None = None) -> None:
        """Write one safetensors file, atomically. `notes` are kept in its header."""
        files.write(path, *self.exported(notes))

    def exported(self, notes: dict[str, str] | None = None) -> tuple[files.Header, list[Arena]]:
        """What a state file holds."""
        return snapshot.exported(self.architecture, self.memory, notes or {})
