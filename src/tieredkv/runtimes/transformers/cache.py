"""The memory as a transformers Cache."""

from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

import torch
import transformers
from torch import Tensor

from tieredkv.errors import InputError, StateError, UnsupportedError
from tieredkv.memory import files, snapshot
from tieredkv.memory.architecture import Architecture
from tieredkv.memory.arena import Arena
from tieredkv.memory.cache import Cache
from tieredkv.memory.memory import Memory
from tieredkv.torch.recurrent import in_numpy

MOST_TAKEN_BACK = 64  # columns at the end of a pass
NOT_IN_A_HYBRID = "needs to take tokens back, which a hybrid's recurrent layers cannot"
_BY_HANDLE: "WeakValueDictionary[int, TieredCache]" = WeakValueDictionary()


class TieredCache(Cache, transformers.Cache):
    """Made by `tieredkv.attach` and `tieredkv.load`, and passed to the model like any other cache."""

    def __init__(self, architecture: Architecture, memory: Memory) -> None:
        transformers.Cache.__init__(self, layers=[])
        super().__init__(architecture, memory)
        self.records_past = False  # so that `crop` can take back the end of a pass
        self.is_given_its_past = False  # by the `generate` in progress, at the start of its ids
        self._take_handle()

    @staticmethod
    def of(handle: Tensor) -> "TieredCache":
        return _BY_HANDLE[handle.tolist()[0]]

    @torch.inference_mode(False)
    def _take_handle(self) -> None:
        """A compiled graph takes this tensor for the cache, so one graph serves every cache."""
        self.handle = torch.tensor([id(self)], device="cpu")
        _BY_HANDLE[id(self)] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._take_handle()  # a copy must not answer to its original's

    def __deepcopy__(self, memo: dict[int, Any]) -> "TieredCache":
        return self.fork()

    def exported(self, notes: dict[str, str] | None = None) -> tuple[files.Header, list[Arena]]:
        rows = [replace(row, recurrent=in_numpy(row.recurrent)) for row in self.memory.rows]
        return snapshot.exported(self.architecture, self.memory.with_rows(rows), notes or {})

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
        return self.records_past

    def activate_past_recording(self, *args: Any, **kwargs: Any) -> None:
        """From now on, `crop` can take back the last MOST_TAKEN_BACK columns of each pass, once."""
        if self.architecture.mixers:
            raise UnsupportedError(f"crop {NOT_IN_A_HYBRID}; fork() the cache beforehand instead")
        self.records_past = True

    def crop(self, tokens_to_remove: int) -> None:
        """A negative number takes back so many columns."""
        count = -int(tokens_to_remove)
        if count < 0:
            raise InputError(f"crop takes the number of tokens to remove as a negative number, not {-count}")
        if count > min((len(row.mark.ids) if row.mark else 0 for row in self.memory.rows), default=0):
            raise UnsupportedError(
                f"crop cannot take back {count} tokens: only up to {MOST_TAKEN_BACK} of the last pass, once, and after "
                "activate_past_recording(). For more, fork() the cache beforehand"
            )
        for row in self.memory.rows:
            row.take_back(count)

    def reset(self) -> None:
        self.memory = self.memory.with_rows([])

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.tokens_seen:
            self.memory.select(torch.arange(self.batch_size, device="cpu")[torch.as_tensor(indices).cpu()].tolist())

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.memory.select([row for row in range(len(self.memory.rows)) for _ in range(repeats)])
