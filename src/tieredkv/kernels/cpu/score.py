"""Scoring a demoted block without Python, held to memory/policies/novelty.py and memory/policies/learned.py."""

import math

import numpy as np
from numba import carray

from tieredkv.kernels.cpu.algebra import add_product, padded
from tieredkv.kernels.cpu.jit import inner, pointer
from tieredkv.kernels.cpu.job import Job, exact, exact_slot, numbers, open_job
from tieredkv.kernels.cpu.storage import fetch
from tieredkv.kernels.cpu.workspace import Floats, Workspace, empty, matrix, zeros
from tieredkv.memory import rules

_HIDDEN, _NOVELTY_WEIGHT, _REST = 0, 1, 16  # in a packed rule; the rest are gains, biases and weights


def packed(rule: rules.ScoreRule) -> Floats:
    """As `score_block` takes it."""
    if rule.weights is None:
        return np.array([-1, rule.novelty_weight], np.float32)
    rows = np.vstack([np.pad(rule.gains, (1, 0)), rule.biases, rule.weights])
    rows = np.pad(rows, ((0, 0), (0, padded.py_func(rows.shape[1]) - rows.shape[1])))
    return np.concatenate([[len(rule.gains), rule.novelty_weight], np.zeros(_REST - 2), rows.ravel()], dtype=np.float32)


def score_block(address: int, workspace: Workspace, oldest: int, count: int) -> int:
    """Point the job at the scores of so many tokens of the ring, from the position `oldest` on."""
    job = open_job(address)
    vectors, scores = empty(workspace, count, 2 * job.width), empty(workspace, 1, count)[0]
    for token in range(count):
        for part, ring in enumerate((job.keys, job.values)):
            half = matrix(np.int64(vectors[token, part * job.width :].ctypes.data), 1, job.width)
            fetch(exact(job, ring), exact_slot(job, oldest + token), half)
    rule = carray(pointer(job.score_rules), job.index + 1, np.int64)[job.index]
    _novelty(job, vectors, oldest + count - job.pins, scores, workspace)
    for token in range(count):
        scores[token] *= numbers(rule, _REST)[_NOVELTY_WEIGHT]
    if numbers(rule, _REST)[_HIDDEN] >= 0:
        _add_predicted(rule, vectors, scores, workspace)
    for token in range(count):
        scores[token] = 0 if np.isnan(scores[token]) else scores[token]
    job.scores = scores.ctypes.data
    return 1


@inner
def _novelty(job: Job, vectors: Floats, demoted: int, scores: Floats, workspace: Workspace) -> None:
    count, width = len(vectors), job.width
    registers, rate = numbers(job.registers, width + 4), np.float32(count / min(demoted, rules.NOVELTY_MEMORY))
    mean_key, sums, signs = registers[:width], zeros(workspace, 1, width)[0], empty(workspace, 3, count)
    for vector in vectors:
        for d in range(width):
            sums[d] += vector[d]
    for d in range(width):
        mean_key[d] += rate * (sums[d] / np.float32(count) - mean_key[d])

    of_mean = np.float32(1) / max(_length(mean_key), np.float32(1e-12))
    for token in range(count):
        key, angle = vectors[token, :width], np.float32(0)
        of_key = np.float32(1) / max(_length(key), np.float32(1e-12))
        for d in range(width):
            angle += (key[d] * of_key - mean_key[d] * of_mean) ** 2
        signs[2, token], signs[1, token] = angle / 2, _length(vectors[token, width:])
    for token in range(count):
        signs[0, token] = _mean(signs[2, max(0, token - rules.NOVELTY_REACH) : token + rules.NOVELTY_REACH + 1])
        scores[token] = 0

    for which, weight in enumerate((1.0, rules.NOVELTY_VALUE_WEIGHT)):
        sign, squares = signs[which], signs[2]
        registers[width + which] += rate * (_mean(sign) - registers[width + which])
        mean = registers[width + which]
        for token in range(count):
            squares[token] = (sign[token] - mean) ** 2
        registers[width + 2 + which] += rate * (_mean(squares) - registers[width + 2 + which])
        spread = np.sqrt(registers[width + 2 + which]) + rules.LEAST_SPREAD * mean + 1e-12
        for token in range(count):
            scores[token] += weight * _within((sign[token] - mean) / spread, -rules.DEVIATIONS, rules.DEVIATIONS)


@inner
def _add_predicted(rule: int, vectors: Floats, scores: Floats, workspace: Workspace) -> None:
    hidden = int(numbers(rule, _REST)[_HIDDEN])
    rows = matrix(rule + 4 * _REST, 2 + vectors.shape[1], padded(1 + hidden))
    gains, biases, sums = rows[0], rows[1], zeros(workspace, len(vectors), rows.shape[1])
    add_product(sums, vectors, vectors.shape[1], 1, rows[2:])
    for token in range(len(vectors)):
        predicted = sums[token, 0] + biases[0]
        for unit in range(1, 1 + hidden):
            x = sums[token, unit] + biases[unit]
            predicted += gains[unit] * x * (np.float32(1) + math.erf(x * np.float32(0.5**0.5))) * np.float32(0.5)
        scores[token] += _within(predicted, rules.LOWEST_SCORE, rules.HIGHEST_SCORE)


@inner
def _within(value: float, least: float, most: float) -> float:
    """Unlike min and max, it keeps a NaN."""
    return np.minimum(np.maximum(value, least), most)


@inner
def _mean(values: Floats) -> np.float32:
    total = np.float32(0)
    for index in range(len(values)):
        total += values[index]
    return total / np.float32(len(values))


@inner
def _length(vector: Floats) -> np.float32:
    total = np.float32(0)
    for d in range(len(vector)):
        total += vector[d] * vector[d]
    return np.sqrt(total)
