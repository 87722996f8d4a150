"""What a model with a memory is scored on. Sequences are read in chunks, so their length costs the student nothing."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import Tensor
from transformers import DynamicCache

from tieredkv.runtimes.transformers import TieredCache, cache_argument
from tieredkv.runtimes.transformers.checkpoints import training_without_dropout

# The weight of distilling the first chunk with ordinary attention too. Without it short contexts get worse.
ANCHOR = 0.5
SHORT = 128  # tokens in a short context
SHORT_PASSAGES = 32


@dataclass
class Objective:
    model: Any
    empty: TieredCache
    chunk: int
    teacher: Callable[[], AbstractContextManager[Any]] | None  # gives the untuned model, if the loss is distillation

    def backward(self, sequences: Tensor, accelerator: Accelerator, prepared: Any) -> Tensor:
        """Add up the gradients of the mean loss, and return that. `prepared` is the model as Accelerate wraps it."""
        cache, total = self.empty.emptied(), torch.zeros((), device=sequences.device)
        for ids, following, taught in self._chunks(sequences):
            if taught is not None and not cache.tokens_seen:
                with accelerator.no_sync(prepared), training_without_dropout(self.model):
                    accelerator.backward(ANCHOR * _divergence(taught, _predict(prepared, ids, {})) / ids.numel())
            is_last = cache.tokens_seen + ids.shape[1] == sequences.shape[1] - 1
            with nullcontext() if is_last else accelerator.no_sync(prepared), training_without_dropout(self.model):
                predicted = _predict(prepared, ids, cache_argument(self.model, cache))
                loss = _cross_entropy(predicted, following) if taught is None else _divergence(taught, predicted)
                loss = loss / sequences[:, 1:].numel()
                accelerator.backward(loss)
            total += loss.detach()
        return total

    @torch.no_grad()
    def evaluate(self, sequences: Tensor) -> dict[str, float]:
        """In nats a token. Short contexts are read with the model's own attention."""
        sums: dict[str, float] = defaultdict(float)
        for sequence in sequences.split(1):
            cache = cache_argument(self.model, self.empty.emptied())
            for ids, following, taught in self._chunks(sequence):
                predicted = _predict(self.model, ids, cache)
                sums["cross_entropy"] += _cross_entropy(predicted, following).item()
                if taught is not None:
                    sums["kl"] += _divergence(taught, predicted).item()
                    sums["full"] += _cross_entropy(taught, following).item()
        size = min(SHORT, sequences.shape[1] - 1, self.empty.architecture.shapes[0].trained_length)
        passages = sequences.unfold(1, size + 1, size).flatten(0, 1)[:SHORT_PASSAGES].clone()
        if self.model.config.get_text_config().bos_token_id == sequences[0, 0]:
            passages[:, 0] = sequences[0, 0]
        short = sum(_cross_entropy(_predict(self.model, x[:, :-1], {}), x[:, 1:]).item() for x in passages.split(1))
        means = {name: total / sequences[:, 1:].numel() for name, total in sums.items()}
        return means | {"short": short / (len(passages) * size)}

    def _chunks(self, sequences: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
        """Ids, the id that follows each, and the teacher's predictions."""
        full = cache_argument(self.model, DynamicCache(config=self.model.config))
        for ids, following in zip(
            *(x.split(self.chunk, 1) for x in (sequences[:, :-1], sequences[:, 1:])), strict=True
        ):
            taught = None
            if self.teacher:
                with torch.no_grad(), self.teacher() as teacher:
                    taught = _predict(teacher, ids, full)
            yield ids, following, taught


@contextmanager
def without_adapter(model: Any) -> Iterator[Any]:
    with model.disable_adapter():
        yield model


def _predict(model: Any, ids: Tensor, cache: dict[str, Any]) -> Tensor:
    return model(input_ids=ids, use_cache=bool(cache), **cache).logits.log_softmax(-1, dtype=torch.float32)


def _cross_entropy(predicted: Tensor, following: Tensor) -> Tensor:
    return -predicted.gather(2, following[..., None]).sum()


def _divergence(taught: Tensor, predicted: Tensor) -> Tensor:
    return F.kl_div(predicted, taught, reduction="sum", log_target=True)
