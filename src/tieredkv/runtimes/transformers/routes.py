"""A model's attention and linear layers, prepared once. They are ours only in a thread that is inside our step."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from tieredkv.runtimes.transformers import linear
from tieredkv.runtimes.transformers.wrapper import Wrapper

ATTENTION, CHECKPOINT = "tieredkv", "_gradient_checkpointing_func"


class _Thread(threading.local):
    is_stepping = False


_THREAD = _Thread()


@contextmanager
def our_step(is_stepping: bool = True) -> Iterator[None]:
    before = _THREAD.is_stepping
    try:
        _THREAD.is_stepping = is_stepping
        yield
    finally:
        _THREAD.is_stepping = before


class RoutedConfig:
    """What an attention module has for its config, from which it looks up its attention function."""

    def __init__(self, stock: Any) -> None:
        vars(self)["stock"] = stock

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # `copy` and `pickle` ask before there is a stock config
            raise AttributeError(name)
        return ATTENTION if name == "_attn_implementation" and _THREAD.is_stepping else getattr(self.stock, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.stock, name, value)


class RoutedLinear(Wrapper):
    method = "forward"

    def __call__(self, input: Tensor) -> Tensor:
        layer = self.module
        if not torch.compiler.is_dynamo_compiling() and _THREAD.is_stepping and type(layer) is nn.Linear:
            weight = layer.weight
            if type(weight) in linear.PLAIN and type(input) in linear.PLAIN and weight.is_cpu:
                return linear.linear(input, weight, layer.bias)
        return type(layer).forward(layer, input)


class RoutedCheckpoint(Wrapper):
    """Gradient checkpointing runs a layer again after our step has ended, and perhaps in another thread."""

    method = CHECKPOINT

    def __call__(self, layer: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self.replaced(our_step(_THREAD.is_stepping)(layer), *args, **kwargs)


def prepare_checkpoints(decoder: nn.Module) -> None:
    """They can be turned on at any time."""
    for module in decoder.modules():
        if CHECKPOINT in vars(module):
            RoutedCheckpoint.install(module)


def is_attention(module: nn.Module) -> bool:
    """That of a vision tower is not causal."""
    own = vars(module)
    is_numbered = isinstance(own.get("layer_idx"), int) and own["layer_idx"] >= 0  # Zamba shares one between layers
    return "config" in own and is_numbered and bool(own.get("is_causal"))


def prepare(model: nn.Module) -> None:
    """A linear layer whose `forward` someone has replaced is left alone."""
    for module in model.modules():
        if type(module) is nn.Linear and "forward" not in vars(module) and linear.is_emulated(module.weight.dtype):
            RoutedLinear.install(module)
        elif is_attention(module) and type(module.config) is not RoutedConfig:
            vars(module)["config"] = RoutedConfig(module.config)


def restore(module: nn.Module) -> None:
    RoutedLinear.remove(module)
    RoutedCheckpoint.remove(module)
    if isinstance(config := vars(module).get("config"), RoutedConfig):
        vars(module)["config"] = config.stock
