"""The novelty of the tokens that a retrieval head demotes, held to policies/retain.py."""

import triton
import triton.language as tl

from tieredkv.kernels import rules
from tieredkv.kernels.gpu.head import Head

NOVELTY_MEMORY, NOVELTY_REACH = tl.constexpr(rules.NOVELTY_MEMORY), tl.constexpr(rules.NOVELTY_REACH)
VALUE_NOVELTY, MOST_NOVELTY = tl.constexpr(rules.VALUE_NOVELTY), tl.constexpr(rules.MOST_NOVELTY)
LEAST_SPREAD, LEAST_HEAT = tl.constexpr(rules.LEAST_SPREAD), tl.constexpr(rules.LEAST_HEAT)


@triton.jit
def novelty(
    head: Head, keys: tl.tensor, values: tl.tensor, born: tl.tensor, ever: tl.tensor, f: tl.constexpr
) -> tl.tensor:
    """`keys` and `values` are [block, lanes], and zero past the `born` tokens. `ever` have been demoted in all."""
    token, dim, count = tl.arange(0, f.block), tl.arange(0, 2 * f.half), born.to(tl.float32)
    present, rate = token < born, count / tl.minimum(ever, NOVELTY_MEMORY).to(tl.float32)
    mean_key = tl.load(head.probes + dim, dim < f.width, 0.0)
    mean_key += rate * (tl.sum(keys, 0) / count - mean_key)
    tl.debug_barrier()
    tl.store(head.probes + dim, mean_key, dim < f.width)

    unit_mean = mean_key / tl.maximum(tl.sqrt_rn(tl.sum(mean_key * mean_key, 0)), 1e-12)
    gap = keys / tl.maximum(tl.sqrt_rn(tl.sum(keys * keys, 1)), 1e-12)[:, None] - unit_mean[None, :]
    near = (tl.abs(token[:, None] - token[None, :]) <= NOVELTY_REACH) & present[None, :]
    angles = tl.sum(tl.where(near, tl.sum(gap * gap, 1)[None, :] / 2, 0.0), 1)
    of_key = _deviations(angles / tl.maximum(tl.sum(near.to(tl.float32), 1), 1.0), head.registers, present, count, rate)
    of_value = _deviations(tl.sqrt_rn(tl.sum(values * values, 1)), head.registers + 1, present, count, rate)
    return of_key + of_value * VALUE_NOVELTY


@triton.jit
def _deviations(
    signs: tl.tensor, register: tl.tensor, present: tl.tensor, count: tl.tensor, rate: tl.tensor
) -> tl.tensor:
    """How unusual `signs` are, by a running mean and variance that they first join."""
    mean, variance = tl.load(register), tl.load(register + 2)
    mean += rate * (tl.sum(tl.where(present, signs, 0.0), 0) / count - mean)
    gap = tl.where(present, signs - mean, 0.0)
    variance += rate * (tl.sum(gap * gap, 0) / count - variance)
    tl.debug_barrier()
    tl.store(register, mean)
    tl.store(register + 2, variance)
    spread = tl.sqrt_rn(variance) + mean * LEAST_SPREAD + LEAST_HEAT
    return tl.minimum(tl.maximum(gap / spread, -MOST_NOVELTY), MOST_NOVELTY)
