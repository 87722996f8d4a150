"""What a backward pass finds where a step ran without recording its gradient.

The forward pass is that of inference. The backward pass takes each layer's step again on the reference, from a copy of
the state that the step found. So there are no second derivatives.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from tieredkv.errors import UnsupportedError
from tieredkv.memory.policies.base import Plan
from tieredkv.memory.policies.papers import KMeans
from tieredkv.memory.row import Shard
from tieredkv.memory.step import Projections
from tieredkv.torch import reference, unrolled
from tieredkv.torch.kernels import Span
from tieredkv.torch.repack import repack
from tieredkv.torch.tiers import Tiers

Replay = Callable[[Sequence[Tensor], Tensor], Any]  # from the tensors of Projections, fills in its part of an output


def replay(
    plan: Plan, group: int, span: Span, found: Shard, scaling: Any, fast: bool, tensors: Sequence[Tensor], out: Tensor
) -> None:
    """One group of one row again, from the layer's arena as the step `found` it."""
    queries, keys, values, *sink_logits = tensors
    inputs, tiers = (
        Projections(queries, keys, values, *scaling, *sink_logits),
        Tiers.unpack(found.arena, group, plan.shape),
    )
    if fast and isinstance(plan.policy, KMeans) and found.program.is_served_by_core:
        unrolled.step(plan, tiers, found, span, inputs, out)
    elif span.position + span.tokens <= plan.repack_at:
        reference.step(plan, tiers, span, inputs, out)
    else:
        before, rest = span.split(plan.repack_at, plan.layout)
        if before.tokens:
            reference.step(plan, tiers, before, inputs, out)
        reference.step(plan, repack(plan, tiers), rest, inputs, out)


class Replayed(torch.autograd.Function):
    """Takes the step again, a group of heads at a time. Recording it would hold many copies of every bank."""

    @staticmethod
    def forward(context: Any, out: Tensor, replays: list[Replay], *inputs: Tensor) -> Tensor:
        context.replays = replays
        context.save_for_backward(*inputs)
        return out.clone()

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs = [each.detach().requires_grad_() for each in context.saved_tensors]
        for again in context.replays:
            with torch.enable_grad(), without_autocast(gradient.device.type):
                again(inputs, out := torch.zeros_like(gradient))
            out.backward(gradient)
        return None, None, *(each.grad for each in inputs)


class Refused(torch.autograd.Function):
    """Lets a forward run on the kernels without `no_grad`, and keeps a backward from being wrong in silence."""

    @staticmethod
    def forward(context: Any, out: Tensor, *inputs: Tensor) -> Tensor:
        return out.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> None:
        raise UnsupportedError("a pass in eval mode gives no gradients: call model.train() before the forward pass")


def without_autocast(device: str) -> AbstractContextManager[Any]:
    return torch.autocast(device, enabled=False) if torch.amp.is_autocast_available(device) else nullcontext()
