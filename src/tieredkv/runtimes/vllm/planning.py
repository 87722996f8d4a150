"""The whole model's memory, as the transformers runtime lays it out. One worker finds that out for all."""

from dataclasses import dataclass

from tieredkv import spec as specs
from tieredkv.engine.memory import Memory
from tieredkv.errors import InputError, SpecError, UnsupportedError
from tieredkv.policies.head_budgets import HeadBudgets
from tieredkv.runtimes.vllm.configuring import SOURCE
from tieredkv.state.layout import UNLIMITED, LayerShape


@dataclass(frozen=True)
class Blueprint:
    """What a Memory is made from. Unlike one, it can be sent to another process."""

    spec: str
    shapes: tuple[LayerShape, ...]
    budgets: HeadBudgets | None
    kept: int

    def memory(self) -> Memory:
        return Memory(specs.parse(self.spec), self.shapes, self.budgets, self.kept)


def blueprint_of(name: str, revision: str | None, dtype: str, spec: str) -> Blueprint:
    """The weights are opened on the CPU, to be probed and to find the scorer or the calibration."""
    from tieredkv.runtimes import hf
    from tieredkv.runtimes.hf.families import probed
    from tieredkv.runtimes.hf.loading import load_model

    try:
        model, _ = load_model(name, "cpu", dtype, revision=revision)
    except InputError as error:
        advice = f"transformers must be able to open it on a CPU, or {SOURCE} must name the model that it was made from"
        raise InputError(f"{error}; {advice}") from None
    # vLLM's layers are run at position 0, and the memory does nothing by position but rotate.
    if any(layer.scales_queries for layer in probed(model).layers):
        raise UnsupportedError(f"{name} scales its queries by their position, which does not work under vLLM")
    cache = hf.attach(model, spec)
    if cache.architecture.limit < UNLIMITED:
        raise UnsupportedError(f"{cache.architecture.limit_reason}, which does not work under vLLM")
    if any(plan.grows for layer in cache.memory.plans for plan in layer):
        raise SpecError(f"{spec} grows, and a request's page has a fixed size")
    return Blueprint(cache.spec, cache.memory.shapes, cache.memory.budgets, cache.memory.kept)
