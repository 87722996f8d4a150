"""A hybrid's mixers: the convolutions and recurrent layers that stand beside its attention or in its place.

Each runs its stock code, on one of transformers' own cache layers that is filled from the rows for that one call.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.cache_utils import LinearAttentionLayer

from tieredkv.errors import UnsupportedError
from tieredkv.memory.architecture import MixerShape
from tieredkv.memory.recurrent import Part
from tieredkv.runtimes.transformers.steps import Step
from tieredkv.runtimes.transformers.versions import CACHE_KEYWORDS, parameters
from tieredkv.runtimes.transformers.wrapper import Wrapper
from tieredkv.torch.arena import numpy_dtype, torch_dtype
from tieredkv.torch.gradients import without_autocast

NOT_TRAINED = "a hybrid cannot be trained through a memory: its recurrent state keeps no gradient"

_KEYWORDS = (*CACHE_KEYWORDS, "cache_params")
_STATELESS = {"mlp", "moe"}  # types of layer
_MOST_PARTS = 4  # of one kind in a mixer


class _Thread(threading.local):
    step: Step | None = None


_THREAD = _Thread()


@contextmanager
def serving(step: Step | None) -> Iterator[None]:
    """A layer hands its keyword arguments on to its attention, but not always to its mixer."""
    before = _THREAD.step
    try:
        _THREAD.step = step
        yield
    finally:
        _THREAD.step = before


class Mixer(Wrapper):
    method = "forward"
    number: int

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or (step := _THREAD.step) is None:
            return self.__wrapped__(*args, **kwargs)
        shape = step.mixers[self.number]
        inputs = args[0] if args else kwargs[parameters(self.module)[0]]
        return step.mix(self.number, partial(self._mix, shape.parts), inputs)

    def _mix(self, parts: Sequence[Part], inputs: Tensor, states: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        layer = _filled(parts, states)
        return _call(self.module, self.__wrapped__, inputs, layer), [_held(layer)[p.kind][p.number] for p in parts]


def install(decoder: nn.Module) -> None:
    for number, module in enumerate(mixers_of(decoder)):
        Mixer.install(module)
        vars(module)["forward"].number = number


def mixers_of(decoder: nn.Module) -> list[Any]:
    """The innermost modules that have a place in a cache and a convolution over tokens."""
    found = [
        module
        for module in decoder.modules()
        if "layer_idx" in vars(module) and _keyword(module) and _convolutions([module])
    ]
    return [module for module in found if sum(each in found for each in module.modules()) == 1]


def survey(decoder: Any, attention_layers: Sequence[int]) -> tuple[MixerShape, ...]:
    """What each mixer keeps, found by running one of each kind. Raises UnsupportedError if a state would be lost."""
    modules, config = mixers_of(decoder), decoder.config
    served = {*attention_layers, *(module.layer_idx for module in modules)}
    types = getattr(config, "layer_types", None) or ["unnamed"] * config.num_hidden_layers
    if others := {types[index] for index in range(config.num_hidden_layers) if index not in served} - _STATELESS:
        raise UnsupportedError(f"its {min(others)} layers are not attention, nor mixers whose state can be carried")
    if _convolutions([decoder]) != _convolutions(modules):
        raise UnsupportedError("it has a convolution over tokens whose state cannot be carried")
    kinds: dict[Any, MixerShape] = {}
    shapes = []
    for number, module in enumerate(modules):
        kind = type(module), *((each.shape, each.dtype) for each in module.parameters())
        shape = kinds[kind] = kinds.get(kind) or _survey(module, config.hidden_size, decoder.dtype)
        shapes.append(shape._replace(parts=tuple(part._replace(mixer=number) for part in shape.parts)))
    return tuple(shapes)


def _convolutions(modules: Sequence[nn.Module]) -> set[nn.Module]:
    return {each for module in modules for each in module.modules() if isinstance(each, nn.Conv1d)}


def _survey(module: nn.Module, width: int, dtype: torch.dtype) -> MixerShape:
    device = next((each.device for each in module.parameters() if not each.is_meta), torch.device("cpu"))
    hooks = (getattr(vars(each).get("_hf_hook"), "execution_device", None) for each in module.modules())
    inputs = torch.ones((1, 2, width), dtype=dtype, device=next((at for at in hooks if at is not None), device))
    with serving(None), without_autocast(inputs.device.type):
        outputs = _call(module, module.forward, inputs, layer := _filled([], []))
        parts = tuple(
            Part(0, kind, number, tuple(state.shape[1:]), numpy_dtype(state.dtype))
            for kind, states in _held(layer).items()
            for number, state in states.items()
            if state is not None
        )
        if not (parts and isinstance(outputs, Tensor) and outputs.shape == inputs.shape):
            raise UnsupportedError(f"the state of its {type(module).__name__} cannot be carried")
        # A NaN shows whether a part is read. Mamba 1 starts its scan from zeros when it is given several tokens.
        resumes = True
        for poisoned in parts:
            states = [
                inputs.new_full((1, *p.size), torch.nan if p is poisoned else 0, dtype=torch_dtype(p.dtype))
                for p in parts
            ]
            resumes &= bool(_call(module, module.forward, inputs, _filled(parts, states)).isnan().any())
    return MixerShape(parts, resumes)


def _keyword(module: nn.Module) -> str:
    return next((name for name in _KEYWORDS if name in parameters(module)), "")


def _filled(parts: Sequence[Part], states: list[Tensor]) -> LinearAttentionLayer:
    """It holds copies of `states`, since a mixer writes in place."""
    layer = LinearAttentionLayer(number_of_states=max((part.number + 1 for part in parts), default=_MOST_PARTS))
    for part, state in zip(parts, states, strict=True):
        (layer.update_conv_state if part.kind == "conv" else layer.update_recurrent_state)(state, part.number)
    return layer


def _held(layer: LinearAttentionLayer) -> dict[str, Any]:
    return {"conv": layer.conv_states, "recurrent": layer.recurrent_states}


def _call(module: Any, forward: Any, inputs: Tensor, layer: LinearAttentionLayer) -> Any:
    return forward(inputs, **{_keyword(module): transformers.Cache(layers=[layer] * (module.layer_idx + 1))})
