"""One layer's step for a batch: on the kernels where there are any, else on the reference."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from tieredkv.errors import UnsupportedError
from tieredkv.machine import reference
from tieredkv.memory.call import Call, Projections
from tieredkv.memory.state import State
from tieredkv.policies.base import Plan

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def step(plan: Plan, states: list[State], call: Call, inputs: Projections, use_kernels: bool) -> Tensor:
    """Returns the output [rows, columns, query heads, width], which is zero at padding."""
    if id(plan) not in call.phases:
        positions = plan.policy.turned_to(call.positions, plan)
        first, second = (plan.shape.rotary.phases(each).to(plan.shape.precise_dtype) for each in positions)
        call.phases[id(plan)] = first, second
    phases = call.phases[id(plan)]
    if plan.layout.grows:
        for state, start, count in zip(states, call.starts, call.counts, strict=True):
            state.grow(start + count)

    dtypes = (plan.shape.dtype, *(tensor.dtype for tensor in inputs[:3]))
    if use_kernels and plan.rule is not None and inputs.keys.is_cpu and all(dtype in KERNEL_DTYPES for dtype in dtypes):
        from tieredkv.kernels.cpu.launch import launch  # Numba is slow to import, and a GPU does not need it

        out = launch(plan.rule, plan.shape, plan.layout, states, call, inputs, phases)
        return _WithoutGradient.apply(out, *inputs[:3]) if torch.is_grad_enabled() else out

    out = inputs.queries.new_zeros(inputs.queries.transpose(1, 2).shape)
    device = out.device.type
    with torch.autocast(device, enabled=False) if torch.amp.is_autocast_available(device) else nullcontext():
        for row, (state, start, count) in enumerate(zip(states, call.starts, call.counts, strict=True)):
            if count:
                columns = call.columns[row, :count].to(out.device)
                queries, keys, values = (tensor[row][:, columns] for tensor in inputs[:3])
                real = inputs._replace(queries=queries, keys=keys, values=values)
                tiers = state.unpack(plan.shape, plan.layout)
                read = reference.step(plan.policy, tiers, start, real, phases[0][row, :count], phases[1][row, :count])
                out[row, columns] = read.transpose(0, 1).to(out.dtype)
                state.pack(tiers)
    return out


class _WithoutGradient(torch.autograd.Function):
    """Lets a forward run on the kernels without `no_grad`, and keeps a backward from being wrong in silence."""

    @staticmethod
    def forward(context: Any, out: Tensor, *inputs: Tensor) -> Tensor:
        return out.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> None:
        raise UnsupportedError("the CPU kernels give no gradients: call model.train() before the forward pass")
