"""A model's memory, as every runtime hands it out."""

from copy import copy
from dataclasses import asdict, replace
from typing import Any, Self

from torch import Tensor

from tieredkv import spec
from tieredkv.engine.architecture import Architecture
from tieredkv.engine.joined import Joined
from tieredkv.engine.memory import Memory
from tieredkv.errors import InputError, SpecError, StateError
from tieredkv.policies.allotment import Allotment
from tieredkv.policies.base import Policy
from tieredkv.policies.pinning import all_slide, keeping
from tieredkv.state import files


class Cache:
    def __init__(
        self, architecture: Architecture, policy: Policy, allotment: Allotment | None = None, kept: int = 0
    ) -> None:
        self.architecture = architecture
        self.memory = Memory(policy, architecture.shapes, allotment, kept)

    @property
    def spec(self) -> str:
        return str(self.memory.policy)

    @property
    def nbytes(self) -> int:
        """The bytes of every tensor in its memory now, in all rows. They are made by the first forward pass."""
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
        twin = copy(self)
        twin.memory = self.memory.fork()
        return twin

    def emptied(self) -> Self:
        """A new cache with the same memory, which has read nothing."""
        return type(self)(self.architecture, self.memory.policy, self.memory.allotment, self.memory.kept)

    @classmethod
    def joined(cls, caches: list[Self]) -> Self:
        """A batch through which `caches`, of one row each, read together. If a pass fails they must be dropped."""
        batch = copy(caches[0])
        batch.memory = Joined([cache.memory for cache in caches])
        return batch

    def pin(self, tokens: int) -> None:
        """Have an empty cache keep at least its first `tokens` tokens exact for good."""
        if not isinstance(tokens, int) or tokens < 0:
            raise InputError(f"pin takes a whole number of tokens, 0 or more, not {tokens!r}")
        if self.tokens_seen:
            raise StateError("only the opening of a sequence can be pinned, and this cache has begun to read")
        policy: Any = self.memory.policy
        if tokens > getattr(policy, "pins", tokens):
            if policy.name == "sink":  # its size is its budget
                if tokens >= policy.pins + policy.window:
                    raise SpecError(f"{tokens} pinned tokens leave no window in {policy}")
                policy = replace(policy, window=policy.pins + policy.window - tokens)
            policy = replace(policy, pins=tokens)
        shapes, allotment = self.architecture.shapes, self.memory.allotment
        kept = max(tokens, self.memory.kept) if all_slide(shapes) else 0
        if (policy, kept) != (self.memory.policy, self.memory.kept):
            planner, seen_as = keeping(policy, shapes, kept)
            heads = allotment.retrieval_heads if allotment else None
            self.memory = Memory(policy, shapes, planner.allot(seen_as, heads), kept)

    def save(self, path: files.FilePath, notes: dict[str, str] | None = None) -> None:
        """Write one safetensors file, atomically. `notes` are kept in its header."""
        files.write(path, *self.exported(notes))

    def exported(self, notes: dict[str, str] | None = None) -> tuple[files.Header, dict[str, Tensor]]:
        """What a state file holds."""
        rows, tensors = self.memory.export()
        model, policy = self.architecture, spec.in_full(self.memory.policy)
        allotment = asdict(self.memory.allotment) if self.memory.allotment else None
        described = (model.name, model.fingerprint, model.dtype, policy, self.tokens_seen, rows)
        later = (model.shapes[0].trained_length, model.weights, model.adapters, self.memory.kept)
        return files.Header(*described, notes or {}, allotment, *later), tensors
