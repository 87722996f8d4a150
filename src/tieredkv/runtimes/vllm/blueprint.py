"""The whole model's memory, as the transformers runtime lays it out. One worker finds that out for all."""

from dataclasses import dataclass, replace
from typing import Any

from tieredkv.errors import InputError, SpecError, UnsupportedError
from tieredkv.memory import spec as specs
from tieredkv.memory.architecture import Architecture
from tieredkv.memory.cache import Cache
from tieredkv.memory.layout import UNLIMITED, cache_bytes, tokens_in
from tieredkv.memory.memory import Memory
from tieredkv.memory.policies import auto
from tieredkv.memory.policies.adaptive import Adaptive
from tieredkv.memory.policies.budgeted import BudgetedPolicy
from tieredkv.memory.policies.head_budgets import HeadBudgets
from tieredkv.memory.policies.window import SINKS
from tieredkv.runtimes.vllm.config import SOURCE

MOST_RESERVE = 16_384  # tokens. Every request pays for them, whether it has instructions or not


@dataclass(frozen=True)
class Blueprint:
    """What a request's Memory is made from. Unlike one, it can be sent to another process."""

    architecture: Architecture
    spec: str
    budgets: HeadBudgets | None
    kept: int
    reserve: int | None = None  # under `budget=auto`, the pinned tokens that a page has room for on top of the budget
    least_pins: int = 0  # those that the spec itself asks for on top

    def memory(self, pins: int = 0) -> Memory:
        """Raises SpecError if so many tokens cannot be pinned."""
        shapes, is_auto = self.architecture.shapes, self.reserve is not None
        cache = Cache(self.architecture, Memory(specs.parse(self.spec), shapes, self.budgets, self.kept, is_auto))
        cache.free_bytes = int(self.most_bytes / auto.FREE_SHARE)  # so pins past the reserve come out of the budget
        cache.pin(max(pins, self.least_pins))
        # Made again without `auto`, under which a row would begin small and grow out of its page.
        return Memory(cache.memory.policy, shapes, cache.memory.budgets, cache.memory.kept)

    @property
    def most_bytes(self) -> int:
        """The most that a request may hold, over all workers."""
        policy, shapes = specs.parse(self.spec), self.architecture.shapes
        if isinstance(policy, BudgetedPolicy):
            return cache_bytes(shapes, policy.tokens(shapes) + (self.reserve or 0))
        return Memory(policy, shapes, self.budgets, self.kept).row_bytes


def blueprint_of(name: str, revision: str | None, dtype: str, spec: str, pool_bytes: int, length: int) -> Blueprint:
    """The weights are opened on the CPU, to be probed and to find the scorer or the calibration.

    `budget=auto` goes by `pool_bytes`, which all requests share, and by `length`, the most tokens that one may have.
    """
    from tieredkv.runtimes import transformers as hf
    from tieredkv.runtimes.transformers.families import describe, probed, short_length, trained_length
    from tieredkv.runtimes.transformers.loading import load_model

    try:
        model, tokenizer = load_model(name, "cpu", dtype, revision=revision)
    except InputError as error:
        advice = f"transformers must be able to open it on a CPU, or {SOURCE} must name the model that it was made from"
        raise InputError(f"{error}; {advice}") from None
    # vLLM's layers are run at position 0, and the memory does nothing by position but rotate.
    if any(layer.scales_queries for layer in probed(model).layers):
        raise UnsupportedError(f"{name} scales its queries by their position, which does not work under vLLM")
    if (short := short_length(model.config)) and length <= short:  # vLLM then takes LongRoPE's short factors
        model.config.trained_length = min(short, trained_length(model))
    architecture = describe(model)
    if architecture.limit < UNLIMITED:
        raise UnsupportedError(f"{architecture.limit_reason}, which does not work under vLLM")

    policy = specs.parse(spec)
    reserve, least_pins = None, 0
    if auto.is_auto(policy):
        least_pins = policy.pins if policy.pins > SINKS else 0
        policy, reserve = resolve(policy, architecture, pool_bytes, length)
    memory = hf.attach_with(model, str(policy), tokenizer).memory  # its budget is a number, so it calibrates now
    if any(plan.grows for layer in memory.plans for plan in layer):
        raise SpecError(f"{spec} grows, and a request's page has a fixed size")
    return Blueprint(architecture, str(policy), memory.budgets, memory.kept, reserve, least_pins)


def resolve(policy: Adaptive, architecture: Architecture, pool_bytes: int, length: int) -> tuple[Adaptive, int]:
    """`policy` with a number in place of `budget=auto`, and the reserve for pinned tokens on top of it.

    A large model gets no larger budget, as it would in the library, since here each request has one.
    """
    shapes, trained = architecture.shapes, architecture.shapes[0].trained_length
    shortened = tuple(replace(shape, trained_length=min(trained, length)) for shape in shapes)
    resolved: Any = auto.resolve(replace(policy, pins=min(policy.pins, SINKS)), shortened, 0, pool_bytes)
    # With the reserve, a page need not be larger than one that holds the longest request exactly.
    wanted = min(resolved.budget + min(MOST_RESERVE, trained), resolved.budget_for(shapes, length))
    affordable = tokens_in(shapes, auto.FREE_SHARE * pool_bytes, wanted)
    return resolved, max(0, affordable - resolved.budget, policy.pins - resolved.pins)
