"""What a backward pass finds where a step ran without recording its gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from tieredkv.errors import UnsupportedError

Replay = Callable[[Sequence[Tensor], Tensor], Any]  # from queries, keys and values, fills in its part of an output


class Replayed(torch.autograd.Function):
    """Takes the step again, a part at a time. Recording it all would hold many copies of every bank of every layer."""

    @staticmethod
    def forward(context: Any, out: Tensor, replays: list[Replay], *inputs: Tensor) -> Tensor:
        context.replays = replays
        context.save_for_backward(*inputs)
        return out.clone()

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs = [each.detach().requires_grad_() for each in context.saved_tensors]
        for replay in context.replays:
            with torch.enable_grad():
                replay(inputs, out := torch.zeros_like(gradient))
            if out.requires_grad:  # a row may be all padding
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
