"""One layer's step for a batch: on the kernels where there are any, else on the reference."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tieredkv.engine import reference
from tieredkv.engine.gradients import Refused, Replay, Replayed
from tieredkv.engine.repack import repack
from tieredkv.kernels.rules import ClusterRule
from tieredkv.policies.base import Plan
from tieredkv.state.call import Call, Projections, Span
from tieredkv.state.state import State

KERNEL_DTYPES = {torch.float32, torch.bfloat16, torch.float16}
Phases = tuple[Tensor, Tensor]


class Repeat(NamedTuple):
    """A step of one token a row that can be taken again, as long as no state is replaced.

    Between two layers the weights flush the processor's caches, so each line of Python there is dear.
    """

    launch: Any
    form: tuple[Any, ...]


def phases_of(plan: Plan, call: Call) -> Phases:
    """Those to which the call's tokens are turned, and those from which they see the pinned tokens."""
    own, of_pins = plan.policy.turned_to(call.positions, plan)
    rotary, dtype = plan.shape.rotary, plan.shape.precise_dtype
    phases = rotary.phases(own).to(dtype).contiguous()
    return phases, phases if of_pins is own else rotary.phases(of_pins).to(dtype).contiguous()


def step(
    plans: tuple[Plan, ...],
    states: list[list[State]],
    call: Call,
    inputs: Projections,
    phases: Phases,
    out: Tensor,
    use_kernels: bool,
    differentiable: bool,
) -> tuple[Tensor, Repeat | None]:
    """Fills and returns `out` [rows, columns, query heads, width], with zeros at padding.

    `states` [row][part] are changed in place, or replaced in their lists when a row is repacked.
    """
    first = plans[0]  # the parts of a layer differ only in their banks
    if first.layout.grows:
        for (state,), start, count in zip(states, call.starts, call.counts, strict=True):
            state.grow(start + count)

    if call.is_padded:
        out.zero_()
    fast = use_kernels and {first.shape.dtype, *(each.dtype for each in inputs[:3])} <= KERNEL_DTYPES
    if differentiable and torch.is_grad_enabled():
        replays: list[Replay] = [
            partial(_replay, plan, state.copy(), row, call, inputs[3:], phases, fast)
            for row, parts in enumerate(states)
            for plan, state in zip(plans, parts, strict=True)
        ]
        with torch.no_grad():
            step(plans, states, call, inputs, phases, out, use_kernels, False)
        return Replayed.apply(out, replays, *inputs[:3]), None

    kernels = kernels_for(out.device.type) if fast else None
    if kernels and all(kernels.serves(plan.rule, plan.shape, plan.layout) for plan in plans):
        launch = _on_kernels(kernels, plans, states, call, inputs, phases, out)
        repeats = launch and not first.layout.grows and all(t.stride(-1) == 1 for t in inputs[:3])
        repeat = Repeat(launch, inputs.form) if repeats else None
        return Refused.apply(out, *inputs[:3]) if torch.is_grad_enabled() else out, repeat

    with _without_autocast(out.device.type):
        for row, parts in enumerate(states):
            for index, plan in enumerate(plans):
                parts[index] = _on_reference(plan, parts[index], row, call, inputs, phases, out)
    return out, None


@cache
def kernels_for(device: str) -> Any:
    """The module with a device's `serves` and `launch`, if it has one. Numba and Triton are slow to import."""
    if device == "cuda" and find_spec("triton"):
        return import_module("tieredkv.kernels.gpu.launch")
    return import_module("tieredkv.kernels.cpu.launch") if device == "cpu" else None


def _stages(plan: Plan, start: int, count: int) -> tuple[range, range]:
    """The tokens of a call that are read in the state's present layout, and those that come after its repack."""
    before = min(count, plan.repack_at - start) if start <= plan.repack_at else count
    return range(before), range(before, count)


def _on_kernels(
    kernels: Any,
    plans: tuple[Plan, ...],
    states: list[list[State]],
    call: Call,
    inputs: Projections,
    phases: Phases,
    out: Tensor,
) -> Any:
    """Returns what can run the same launch again, if the kernels offer that."""

    def span(plan: Plan, state: State, row: int, tokens: range) -> Span:
        return Span(plan.rule, plan.shape, plan.layout, plan.heads, state, row, tokens)

    spans, repacks = [], []
    for row, parts in enumerate(states):
        for index, plan in enumerate(plans):
            before, after = _stages(plan, call.starts[row], call.counts[row])
            spans.append(span(plan.after(call.starts[row]), parts[index], row, before))
            if after:
                repacks.append((plan, row, index, after))
    launch = kernels.launch(spans, call, inputs, phases, out)
    if not repacks:
        return launch

    spans = []
    for plan, row, index, tokens in repacks:
        with torch.no_grad(), torch.autocast(out.device.type, enabled=False):
            state, tiers = repack(plan, states[row][index].unpack(plan.shape, plan.layout))
        state.pack(tiers)
        states[row][index] = state
        spans.append(span(plan.after(plan.repack_at + 1), state, row, tokens))
    kernels.launch(spans, call, inputs, phases, out)
    return None


def _on_reference(
    plan: Plan, state: State, row: int, call: Call, inputs: Projections, phases: Phases, out: Tensor
) -> State:
    start, shape = call.starts[row], plan.shape
    heads = torch.tensor(plan.heads, device=out.device)
    query_heads = (heads[:, None] * shape.group + torch.arange(shape.group, device=out.device)).flatten()
    tiers = state.unpack(shape, plan.after(start).layout)
    for repacks, tokens in enumerate(_stages(plan, start, call.counts[row])):
        if not tokens:
            continue
        if repacks:
            state, tiers = repack(plan, tiers)
        span = slice(tokens.start, tokens.stop)
        columns = call.columns[row, span].to(out.device)
        keys, values = (tensor[row][heads[:, None], columns] for tensor in inputs[1:3])
        real = inputs._replace(queries=inputs.queries[row][query_heads[:, None], columns], keys=keys, values=values)
        read = reference.step(plan.policy, tiers, start + tokens.start, real, *(each[row, span] for each in phases))
        out[row, columns, query_heads[:, None]] = read.to(out.dtype)
    state.pack(tiers)
    return state


def _replay(
    plan: Plan,
    found: State,
    row: int,
    call: Call,
    scaling: tuple[float, float],
    phases: Phases,
    fast: bool,
    tensors: Sequence[Tensor],
    out: Tensor,
) -> None:
    """One part of one row again, from the state that it `found`, with gradients."""
    with _without_autocast(out.device.type):
        if not (fast and isinstance(plan.rule, ClusterRule)):
            _on_reference(plan, found.copy(), row, call, Projections._make([*tensors, *scaling]), phases, out)
        elif columns := call.columns[row, : call.counts[row]].tolist():
            from tieredkv.engine import unrolled  # Numba is slow to import

            real = Projections._make([*(each[row][:, columns] for each in tensors), *scaling])
            read = unrolled.step(plan, found, call.starts[row], real, phases[0][row, : len(columns)])
            out[row, columns] = read.transpose(0, 1).to(out.dtype)


def _without_autocast(device: str) -> AbstractContextManager[Any]:
    return torch.autocast(device, enabled=False) if torch.amp.is_autocast_available(device) else nullcontext()
