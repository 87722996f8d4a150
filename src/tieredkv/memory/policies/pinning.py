"""Pinned tokens in a model whose layers all slide, where no layer would see them past its window."""

from dataclasses import replace

from tieredkv.errors import SpecError
from tieredkv.memory.layout import UNLIMITED, LayerShape
from tieredkv.memory.policies.base import Policy
from tieredkv.memory.policies.sink import Sink, own_window

SINKS = 4  # a spec's pins up to here are attention sinks and not a text, so they slide as in the stock model


def all_slide(shapes: tuple[LayerShape, ...]) -> bool:
    return all(shape.window < UNLIMITED for shape in shapes)


def keeping(policy: Policy, shapes: tuple[LayerShape, ...], kept: int) -> tuple[Policy, tuple[LayerShape, ...]]:
    """The policy and the layers to plan by, so that the first `kept` tokens outlast the model's window.

    Such a model knows no distance beyond its window, so it is taken as one that does not slide, with that as its
    trained length.
    """
    if not kept:
        return policy, shapes
    window = min(shape.window for shape in shapes)
    if kept >= window:
        raise SpecError(f"{kept} pinned tokens leave no room in this model's sliding window of {window}")
    unslid = tuple(replace(shape, window=UNLIMITED, trained_length=shape.window) for shape in shapes)
    plans = policy.plan(shapes, policy.head_budgets(shapes, None))
    fits = all(parts[0].layout == own_window(shape).layout for parts, shape in zip(plans, shapes, strict=True))
    return Sink(kept, window - kept) if fits else policy, unslid
