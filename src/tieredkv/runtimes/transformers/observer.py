"""What a model gives its attention function, seen in a pass where each token attends to itself alone."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.modeling_layers import GradientCheckpointingLayer

from tieredkv.runtimes.transformers.routes import RoutedConfig
from tieredkv.runtimes.transformers.versions import input_device, text_part

_NAME = "tieredkv_observed"


class Mismatch(Exception):
    """Why the memory cannot stand in for this model's attention."""


@dataclass(frozen=True)
class Mask:
    """As transformers defines one, before it becomes a tensor."""

    allows: Callable[..., Tensor]  # of the indices of row, head, query and key
    size: int | None  # of its window or chunk


@dataclass(frozen=True)
class Call:
    module: Any
    queries: Tensor  # [heads, tokens, width], on the CPU
    keys: Tensor
    values: Tensor
    mask: Mask | None  # None for one that the model made or changed itself
    options: dict[str, Any]


@dataclass
class Pass:
    calls: list[Call] = field(default_factory=list)
    frequencies: dict[str, Tensor] = field(default_factory=dict)  # the model's RoPE buffers, as the pass left them


class _ObservedConfig(RoutedConfig):
    """Names our functions for attention and masks, to the observing thread alone."""

    def __init__(self, stock: Any) -> None:
        vars(self).update(stock=stock, thread=threading.get_ident())

    @property
    def _attn_implementation(self) -> str:
        return _NAME if threading.get_ident() == self.thread else self.stock._attn_implementation


class ExactAngles(TorchFunctionMode):
    """transformers 5.17 makes RoPE's angles by a matmul of a column and a row. TF32 would round the far ones away."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.matmul and len(args) == 2 and args[0].shape[-1:] == args[1].shape[-2:-1] == (1,):
            return args[0] * args[1]
        return func(*args, **kwargs or {})


def observe(decoder: Any, ids: Tensor, positions: Tensor) -> Pass:
    """Of `ids` at `positions`, both [tokens]. No token sees another, so its position shows only where it is applied."""
    AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, _mask)
    seen, (ids, positions) = Pass(), (each[None].to(input_device(decoder)) for each in (ids, positions))
    with _observed(decoder):
        # With no padding mask, a jump in the positions would be taken for the start of another sequence.
        decoder(ids, attention_mask=torch.ones_like(ids), position_ids=positions, use_cache=False, tieredkv_pass=seen)
    for name, buffer in decoder.named_buffers():
        if name.endswith("inv_freq") and "original" not in name and buffer.dim() == 1:
            seen.frequencies[name] = buffer.to("cpu", copy=True)
    return seen


@contextmanager
def after_each_layer(model: Any, change: Callable[[nn.Module, Tensor], Tensor]) -> Iterator[None]:
    """In this thread, each decoder layer's hidden state goes through `change`."""
    thread = threading.get_ident()

    def hook(layer: nn.Module, inputs: Any, output: Any) -> Any:
        if threading.get_ident() != thread:
            return None
        return change(layer, output) if isinstance(output, Tensor) else (change(layer, output[0]), *output[1:])

    with ExitStack() as hooks:
        for module in text_part(model).modules():
            if isinstance(module, GradientCheckpointingLayer):
                hooks.enter_context(module.register_forward_hook(hook))
        yield


@contextmanager
def _observed(decoder: nn.Module) -> Iterator[None]:
    configs = {module: vars(module)["config"] for module in decoder.modules() if "config" in vars(module)}
    try:
        for module, config in configs.items():
            vars(module)["config"] = _ObservedConfig(config)
        yield
    finally:
        for module, config in configs.items():
            vars(module)["config"] = config


def _mask(*, mask_function: Callable[..., Tensor], local_size: int | None = None, **ignored: Any) -> Tensor:
    stand_in: Any = Tensor._make_subclass(_MaskTensor, torch.zeros((1, 1, 1, 1), device="cpu"))
    stand_in.mask = Mask(mask_function, local_size)
    return stand_in


class _MaskTensor(Tensor):
    """Keeps its definition when it is sliced or sent to a layer's device, and loses it in any arithmetic."""

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        return self

    def __getitem__(self, index: Any) -> Tensor:
        return self


def _attention(
    module: Any, queries: Tensor, keys: Tensor, values: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    if (seen := options.pop("tieredkv_pass", None)) is None:
        raise Mismatch("its layers do not hand their keyword arguments on to attention")
    given = queries[0].cpu(), keys[0].cpu(), values[0].cpu()
    seen.calls.append(Call(module, *given, getattr(attention_mask, "mask", None), options))
    return values.repeat_interleave(queries.shape[1] // values.shape[1], 1).transpose(1, 2).contiguous(), None
