"""The novelty of the tokens that a retrieval head demotes, held to policies/retain.py."""

import numpy as np

from tieredkv.kernels import rules
from tieredkv.kernels.cpu.algebra import squared_distance
from tieredkv.kernels.cpu.head import Head
from tieredkv.kernels.cpu.jit import inner
from tieredkv.kernels.cpu.scratch import Floats, Scratch, zeros


@inner
def add_novelty(scratch: Scratch, head: Head, keys: Floats, values: Floats, position: int, novelty: Floats) -> None:
    tokens, width = keys.shape
    rate = np.float32(tokens / min(position - head.ring - head.pins, rules.NOVELTY_MEMORY))
    mean_key, origin = head.probes[0], zeros(scratch, 1, width)[0]
    for d in range(width):
        total = np.float32(0)
        for t in range(tokens):
            total += keys[t, d]
        mean_key[d] += rate * (total / tokens - mean_key[d])

    angles, signs = zeros(scratch, 1, tokens)[0], zeros(scratch, 2, tokens)
    to_unit_mean = np.float32(1 / max(np.sqrt(squared_distance(mean_key, origin)), 1e-12))
    for t in range(tokens):
        to_unit, angle = np.float32(1 / max(np.sqrt(squared_distance(keys[t], origin)), 1e-12)), np.float32(0)
        for d in range(width):
            gap = keys[t, d] * to_unit - mean_key[d] * to_unit_mean
            angle += gap * gap
        angles[t], signs[1, t] = angle / 2, np.sqrt(squared_distance(values[t], origin))
    for t in range(tokens):
        first, end = max(0, t - rules.NOVELTY_REACH), min(tokens, t + rules.NOVELTY_REACH + 1)
        for near in range(first, end):
            signs[0, t] += angles[near] / (end - first)

    for sign in range(2):
        mean, variance = (1 - rate) * head.registers[sign], (1 - rate) * head.registers[2 + sign]
        for t in range(tokens):
            mean += rate * signs[sign, t] / tokens
        for t in range(tokens):
            variance += rate * (signs[sign, t] - mean) ** 2 / tokens
        head.registers[sign], head.registers[2 + sign] = mean, variance
        spread = np.sqrt(variance) + rules.LEAST_SPREAD * mean + rules.LEAST_HEAT
        for t in range(tokens):
            score = min(max((signs[sign, t] - mean) / spread, -rules.MOST_NOVELTY), rules.MOST_NOVELTY)
            novelty[t] += (rules.VALUE_NOVELTY if sign else 1) * score
