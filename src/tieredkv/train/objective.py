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
from torch.autograd.function import once_differentiable
from transformers import DynamicCache

from tieredkv.runtimes.transformers import TieredCache, cache_argument
from tieredkv.runtimes.transformers.checkpoints import training_without_dropout

# The first tokens of a sequence are also distilled with ordinary attention. Without that short contexts get worse.
ANCHOR_TOKENS, ANCHOR_WEIGHT = 256, 0.5
SHORT = 128  # tokens in a short context
SHORT_PASSAGES = 32
CPU_TOKENS, DEVICE_TOKENS = 8, 256  # whose logits are compared at a time. On a CPU they then stay in its cache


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
                start, taught_start = ids[:, :ANCHOR_TOKENS], taught[:, :ANCHOR_TOKENS]
                with accelerator.no_sync(prepared), training_without_dropout(self.model):
                    loss = _divergence(taught_start, _predict(prepared, start, {}))
                    accelerator.backward(ANCHOR_WEIGHT * loss / start.numel())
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
        """Ids, the id that follows each, and the teacher's logits."""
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
    return model(input_ids=ids, use_cache=bool(cache), **cache).logits


def _cross_entropy(logits: Tensor, following: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), following.flatten(), reduction="sum")


class Divergence(torch.autograd.Function):
    """The KL divergence of `logits` from the teacher's, summed over the tokens.

    Its gradient is the difference of the two distributions. Autograd would get there through many tensors of the size
    of the logits, which takes a quarter of a small model's step.
    """

    @staticmethod
    def forward(context: Any, taught: Tensor, logits: Tensor) -> Tensor:
        total, gradient = logits.new_zeros((), dtype=torch.float32), torch.empty_like(logits)
        tokens = CPU_TOKENS if logits.is_cpu else DEVICE_TOKENS
        for ours, theirs, out in zip(*(each.split(tokens, 1) for each in (logits, taught, gradient)), strict=True):
            ours, theirs = (each.log_softmax(-1, dtype=torch.float32) for each in (ours, theirs))
            expected = theirs.exp()
            total += theirs.sub_(ours).mul_(expected).sum()
            out.copy_(ours.exp_().sub_(expected))
        context.save_for_backward(gradient)
        return total

    @staticmethod
    @once_differentiable
    def backward(context: Any, scale: Tensor) -> tuple[None, Tensor]:
        return None, context.saved_tensors[0].mul_(scale)


_divergence = Divergence.apply
