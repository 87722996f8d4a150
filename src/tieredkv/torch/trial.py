"""Holds a GPU's kernels to the reference before they touch a user's memory.

Each variant of the kernels takes a few steps, with a fold, on a small memory of its own with made-up tokens. After one
failure no kernel runs on that device.
"""

import warnings
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tieredkv.memory.arena import Arena
from tieredkv.memory.layout import UNLIMITED
from tieredkv.memory.policies.base import Plan
from tieredkv.memory.program import Program
from tieredkv.memory.rules import FoldRule
from tieredkv.memory.step import Projections
from tieredkv.torch import reference
from tieredkv.torch.arena import TensorArena, torch_dtype
from tieredkv.torch.gradients import without_autocast
from tieredkv.torch.kernels import Span
from tieredkv.torch.tiers import Tiers

DEVICE_TYPES = {"cuda"}  # whose kernels are tried
HEADS, PINS, RING, BANK = 2, 4, 32, 48  # of the small memory, at most
LENGTH = 128  # its tokens and its trained length, so that the last fold finds the bank full and caps the ages
SEEDS = 4  # a fold may choose otherwise between near equals, so a head's state need agree for only one of them
# The error that is allowed, as a share of a tensor's norm. Rounding to 16 bits or to a bank's codes needs the larger.
CLOSE, ROUGH = 1e-3, 5e-2

_passed: set[tuple[Any, ...]] = set()
_failed: set[torch.device] = set()


class _Call(NamedTuple):
    """What the kernels are compiled for, beside a plan."""

    device: torch.device
    dtypes: tuple[torch.dtype, ...]  # of the queries, keys and values
    softcap: float
    has_sinks: bool


def passes(kernels: Any, program: Program, layer: int, inputs: Projections) -> bool:
    """Whether `kernels` may take this layer's step. The first use of a variant tries it."""
    device = inputs.queries.device
    if device.type not in DEVICE_TYPES:
        return True
    dtypes = tuple(each.dtype for each in inputs[:3])
    call = _Call(device, dtypes, float(inputs.softcap), inputs.sink_logits is not None)
    for plan in program.groups[layer].values():
        small, variant = _small(plan)
        if device not in _failed and (variant, call) not in _passed:
            if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                return False  # a trial would become part of the graph
            if fault := _fault(kernels, small, call):
                _failed.add(device)
                message = f"tieredkv runs on its slower PyTorch path on {device}, since its Triton kernels {fault}"
                warnings.warn(message, stacklevel=1)
            else:
                _passed.add((variant, call))
    return device not in _failed


@lru_cache(maxsize=4096)
def _small(plan: Plan) -> tuple[Plan, str]:
    """A small plan that runs the same code as `plan`, and a name that all plans of that variant share."""
    shape, layout = replace(plan.shape, heads=HEADS, trained_length=LENGTH), plan.layout
    layout = replace(layout, pins=min(layout.pins, PINS), ring=min(layout.ring, RING), packed_bank=0)
    if layout.bank:
        layout = replace(layout, bank=min(BANK, shape.window))
    if layout.pins_held_from < UNLIMITED:
        layout = replace(layout, pins_held_from=LENGTH - RING, pins_held_at=PINS + 2 * RING)
    rule = plan.policy.kernel_rule(shape, layout)
    if isinstance(rule, FoldRule):  # these follow the budget and the pins, and the kernels read them as data
        rule = rule._replace(protected=0, fade=0.0)
    return plan.policy.planned(shape, layout), repr((shape, layout, rule))


def _fault(kernels: Any, plan: Plan, call: _Call) -> str:
    """Empty if there is none."""
    # The reference runs on the CPU, where no setting of the user's, such as TF32, changes its rounding.
    with torch.device("cpu"), torch.no_grad(), without_autocast("cpu"):
        agreed = torch.zeros(HEADS, dtype=torch.bool)
        for seed in range(SEEDS):
            try:
                outputs_agree, states_agree = _compare(kernels, plan, call, torch.Generator().manual_seed(seed))
            except torch.OutOfMemoryError:
                raise  # which says nothing about the kernels
            except Exception as error:  # Triton's compiler, its launcher and CUDA each have their own
                cause = str(error).strip().rpartition("\n")[2]
                return f"failed to compile or launch ({type(error).__name__}: {cause})"
            if not outputs_agree:
                return "attend differently from the reference"
            agreed |= states_agree
            if agreed.all():
                return ""
    return "store or fold tokens differently from the reference"


def _compare(kernels: Any, plan: Plan, call: _Call, generator: torch.Generator) -> tuple[bool, Tensor]:
    """Whether all outputs agree, and whether each head's state does. Each step starts from the reference's state."""
    shape, layout, program = plan.shape, plan.layout, Program(0, ((plan,),))
    heads, arena = kernels.prepare(shape, program.records(0)), TensorArena.on(torch.device("cpu"), program.table)
    arena.field(0, "ranges")[:, 1::2] = 1  # the spreads that a repack would have measured
    tolerance = CLOSE if {torch_dtype(shape.dtype), *call.dtypes} == {torch.float32} else ROUGH
    states_agree = torch.ones(HEADS, dtype=torch.bool)

    # The reference fills the memory. Then both take a prompt, and one token that ends a block.
    filled = LENGTH - (layout.block if layout.bank else RING)
    for start, end in ((0, filled), (filled, LENGTH - 1), (LENGTH - 1, LENGTH)):
        inputs = _made_up(plan, call, end - start, generator)
        scores = torch.randn(HEADS, len(layout.demoted(start, end)), generator=generator, dtype=torch.float32)
        span, expected = Span(heads, arena.data, start, 0, end - start, scores), torch.empty_like(inputs.queries)
        before = arena.copy()
        tiers = Tiers.unpack(arena, 0, shape)
        reference.step(plan, tiers, span, inputs, expected)
        tiers.pack(arena, 0)
        if start == 0:
            continue

        data, out = before.data.to(call.device), torch.full_like(expected, torch.nan, device=call.device)
        uploaded = Projections._make(each.to(call.device) if isinstance(each, Tensor) else each for each in inputs)
        kernels.attend([span._replace(arena=data, scores=scores.to(call.device))], uploaded, out, {})
        if not _agree(out.cpu(), expected, tolerance).all():
            return False, states_agree
        for got, wanted in zip(_state(TensorArena(arena.table, data.cpu()), plan), _state(arena, plan), strict=True):
            states_agree &= _agree(got, wanted, ROUGH if layout.quantised else tolerance)
    return True, states_agree


def _made_up(plan: Plan, call: _Call, tokens: int, generator: torch.Generator) -> Projections:
    shape, counts = plan.shape, (HEADS * plan.shape.group, HEADS, HEADS)
    queries, keys, values = (
        torch.randn(tokens, heads, shape.width, generator=generator, dtype=torch.float32).to(dtype)
        for heads, dtype in zip(counts, call.dtypes, strict=True)
    )
    sink_logits = torch.linspace(1, 5, counts[0], dtype=torch.float32) if call.has_sinks else None
    return Projections(queries, keys, values, shape.width**-0.5, call.softcap, sink_logits)


def _state(arena: Arena, plan: Plan) -> list[Tensor]:
    """Every field [heads, ...], with the bank's vectors decoded."""
    tiers = Tiers.unpack(arena, 0, plan.shape)
    bank = replace(tiers.bank, bias=tiers.bank.bias.exp())  # a free slot's bias is minus infinity
    return [each for each in (*vars(tiers).values(), *vars(bank).values()) if isinstance(each, Tensor)]


def _agree(got: Tensor, wanted: Tensor, tolerance: float) -> Tensor:
    """For each index of the first axis. NaN agrees with nothing."""
    got, wanted = got.float().flatten(1), wanted.float().flatten(1)
    return (got - wanted).norm(dim=1) <= tolerance * wanted.norm(dim=1) + 1e-4
