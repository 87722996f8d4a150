"""From the teacher's lessons to a scorer: a ridge regression, and then a hidden layer on what it leaves."""

import math

import numpy as np
from rich.progress import Progress

from tieredkv.errors import StateError
from tieredkv.fit.teacher import Lesson
from tieredkv.memory import rules
from tieredkv.memory.formats import BF16, narrowed, widened
from tieredkv.memory.policies.adaptive import PACKED_BLOCK
from tieredkv.memory.policies.scorer import HIGHEST, LEVELS, LOWEST, Scorer, predicted

HIDDEN, RIDGE = 16, 300.0
STEPS, BATCH, RATE, DECAY = 600, 256, 0.01, 0.3
WARM_UP = 0.3  # of the steps
HEADS = 32  # that are fitted together, which bounds the memory


def regress(lessons: list[Lesson], seed: int, bar: Progress, hidden: int = HIDDEN) -> Scorer:
    generator, parts = np.random.default_rng(seed), []
    for first in bar.track(range(0, len(lessons[0].targets), HEADS), description="Fitting the scorer"):
        some = slice(first, first + HEADS)
        vectors = widened(np.concatenate([each.vectors[some] for each in lessons], 1))
        targets = widened(np.concatenate([each.targets[some] for each in lessons], 1))
        if not (np.isfinite(vectors).all() and np.isfinite(targets).all()):
            raise StateError("the model's attention was not finite, so no scorer can be fitted; try a wider dtype")
        squares = np.mean([each.query_squares[some] for each in lessons], 0)
        sensitivities = np.sqrt((squares * np.split(vectors, 2, -1)[0].var(1)).sum(-1))
        parts.append((*_fitted(vectors, targets, generator, hidden), sensitivities))
    return Scorer(*map(np.concatenate, zip(*parts, strict=True)))


def _fitted(
    vectors: np.ndarray, targets: np.ndarray, generator: np.random.Generator, hidden: int
) -> tuple[np.ndarray, ...]:
    """The first four fields of a Scorer, from `vectors` [heads, tokens, 2 * width] and `targets` [heads, tokens]."""
    centre, spread = vectors.mean(1, keepdims=True), vectors.std(1, keepdims=True)
    spread = spread + 1e-3 * spread.mean(-1, keepdims=True) + 1e-12
    inputs, mean = (vectors - centre) / spread, targets.mean(1, keepdims=True)
    ridge = RIDGE * np.eye(inputs.shape[2], dtype=np.float32)
    linear = np.linalg.solve(inputs.mT @ inputs + ridge, inputs.mT @ (targets - mean)[..., None])
    left = (targets - mean)[..., None] - inputs @ linear
    weights, biases, gains, offset = _hidden_layer(inputs, left, generator, hidden)

    # The centre is taken away after the weights are rounded, since a key's constant parts are large.
    weights = widened(narrowed(np.concatenate([linear, weights], -1) / spread.mT, BF16))
    biases = np.concatenate([mean[..., None] + offset, biases], -1) - centre @ weights
    scorer = weights, biases[:, 0], gains[..., 0]

    novel = novelty(*np.split(vectors, 2, -1))
    scores = np.stack([*map(predicted, vectors[:, : novel.shape[1]], *scorer)]) + rules.NOVELTY_WEIGHT * novel
    shares = np.stack([(scores > level).mean(1) for level in np.linspace(LOWEST, HIGHEST, LEVELS)], 1)
    return *scorer, shares


def _hidden_layer(
    inputs: np.ndarray, targets: np.ndarray, generator: np.random.Generator, units: int
) -> list[np.ndarray]:
    """Fits `gelu(inputs @ weights + biases) @ gains + offset` by AdamW, and gives those four."""
    heads, tokens, width = inputs.shape
    weights = generator.standard_normal((heads, width, units), np.float32) / math.sqrt(2 * width)
    biases, gains, offset = (np.zeros((heads, *size), np.float32) for size in ((1, units), (units, 1), (1, 1)))
    parameters = [weights, biases, gains, offset]
    means, squares = ([np.zeros_like(each) for each in parameters] for _ in range(2))
    for step, batch in enumerate(generator.integers(tokens, size=(STEPS if units else 0, BATCH)), 1):
        given = inputs[:, batch]
        hidden, slopes = _gelu(given @ weights + biases)
        by_output = 2 / BATCH * (hidden @ gains + offset - targets[:, batch])
        by_sum = by_output * gains.mT * slopes
        gradients = given.mT @ by_sum, by_sum.sum(1)[:, None], hidden.mT @ by_output, by_output.sum(1)[:, None]

        done = step / STEPS
        rate = RATE * math.sin(math.pi / 2 * min(done / WARM_UP, (1 - done) / (1 - WARM_UP))) ** 2
        for parameter, gradient, mean, square in zip(parameters, gradients, means, squares, strict=True):
            mean += 0.1 * (gradient - mean)
            square += 0.001 * (gradient**2 - square)
            direction = mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
            parameter -= rate * (direction + DECAY * parameter)
    return parameters


def _gelu(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Its values and its slopes. NumPy has no erf, and this form is within 0.0005 of the exact one."""
    below = (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))) / 2
    return x * below, below + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi)


def novelty(keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """[heads, tokens] of a text's whole blocks. It is held to `novelty` in torch/scores.py."""
    heads, blocks = len(keys), keys.shape[1] // PACKED_BLOCK
    keys, values = (x[:, : blocks * PACKED_BLOCK].reshape(heads, blocks, PACKED_BLOCK, -1) for x in (keys, values))
    angles = np.square(_unit(keys) - _unit(_running_mean(keys))).sum(-1, keepdims=True) / 2
    near = abs(np.arange(PACKED_BLOCK) - np.arange(PACKED_BLOCK)[:, None]) <= rules.NOVELTY_REACH
    lengths = np.linalg.norm(values, axis=-1, keepdims=True)
    signs = np.concatenate([near @ angles / near.sum(1, keepdims=True), lengths], -1)
    mean = _running_mean(signs)
    spread = np.sqrt(_running_mean(np.square(signs - mean))) + rules.LEAST_SPREAD * mean + 1e-12
    deviations = ((signs - mean) / spread).clip(-rules.DEVIATIONS, rules.DEVIATIONS)
    return (deviations[..., 0] + rules.NOVELTY_VALUE_WEIGHT * deviations[..., 1]).reshape(heads, -1)


def _running_mean(samples: np.ndarray) -> np.ndarray:
    """[heads, blocks, block, n] -> [heads, blocks, 1, n]: the mean once each block has joined it."""
    means = samples.mean(2, keepdims=True)
    for block in range(1, means.shape[1]):
        share = max(1 / (block + 1), PACKED_BLOCK / rules.NOVELTY_MEMORY)
        means[:, block] = (1 - share) * means[:, block - 1] + share * means[:, block]
    return means


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12)
