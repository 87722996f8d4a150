"""The memory as a transformers Cache."""

from copy import copy
from dataclasses import asdict, replace
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from transformers import Cache

from tieredkv import spec
from tieredkv.errors import InputError, SpecError, StateError, UnsupportedError
from tieredkv.hf.families import Architecture
from tieredkv.machine.joined import Joined
from tieredkv.machine.memory import Memory
from tieredkv.memory import files
from tieredkv.policies.allotment import Allotment
from tieredkv.policies.base import Policy
from tieredkv.policies.pinning import all_slide, keeping

NO_ROLLBACK = "needs to take tokens back, and a memory that has folded them cannot"
_BY_HANDLE: "WeakValueDictionary[int, TieredCache]" = WeakValueDictionary()


class TieredCache(Cache):
    """Made by `tieredkv.attach` and `tieredkv.load`, and passed to the model like any other cache."""

    def __init__(
        self, architecture: Architecture, policy: Policy, allotment: Allotment | None = None, kept: int = 0
    ) -> None:
        super().__init__(layers=[])
        self.architecture = architecture
        self.memory = Memory(policy, architecture.shapes, allotment, kept)
        self._take_handle()

    @staticmethod
    def of(handle: Tensor) -> "TieredCache":
        return _BY_HANDLE[handle.tolist()[0]]

    @torch.inference_mode(False)
    def _take_handle(self) -> None:
        """A compiled graph takes this tensor for the cache, so one graph serves every cache."""
        self.handle = torch.tensor([id(self)], device="cpu")
        _BY_HANDLE[id(self)] = self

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

    def fork(self) -> "TieredCache":
        """An independent copy."""
        twin = copy(self)
        twin.memory = self.memory.fork()
        return twin

    def emptied(self) -> "TieredCache":
        """A new cache with the same memory, which has read nothing."""
        return TieredCache(self.architecture, self.memory.policy, self.memory.allotment, self.memory.kept)

    @staticmethod
    def joined(caches: list["TieredCache"]) -> "TieredCache":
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

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._take_handle()  # a copy must not answer to its original's

    def __deepcopy__(self, memo: dict[int, Any]) -> "TieredCache":
        return self.fork()

    def __repr__(self) -> str:
        return f"TieredCache({self.spec!r}, tokens_seen={self.tokens_seen}, nbytes={self.nbytes})"

    # What transformers calls.

    def __len__(self) -> int:
        return len(self.architecture.shapes)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """An attached model never calls this: writing needs the queries, so its attention function does it."""
        raise StateError("this cache was given to a model that is not attached: call tieredkv.attach(model) first")

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.tokens_seen

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return -1

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return query_length, self.tokens_seen

    @property
    def batch_size(self) -> int:
        return len(self.memory.rows) if self.tokens_seen else -1

    @property
    def is_croppable(self) -> bool:
        return False

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove:
            raise UnsupportedError(f"crop {NO_ROLLBACK}; fork() the cache beforehand instead")

    def reset(self) -> None:
        self.memory = Memory(self.memory.policy, self.architecture.shapes, self.memory.allotment, self.memory.kept)

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.tokens_seen:
            self.memory.select(torch.arange(self.batch_size, device="cpu")[torch.as_tensor(indices).cpu()].tolist())

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.memory.select([row for row in range(len(self.memory.rows)) for _ in range(repeats)])
