"""The papers' three measures: the short-range probe, stream health and validation cross-entropy.

Each takes a model, a text as ids [tokens], and a spec, or None for the model's ordinary cache. The passages and the
random numbers do not depend on the spec, so two memories can be compared passage by passage and seed by seed.
A spec leaves a transformers model attached. `counts` are the cache's, summed over all passages or seeds.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tieredkv.errors import InputError, UnsupportedError
from tieredkv.evaluate.reader import Model, Reader, cross_entropy, subject_of
from tieredkv.session.sampling import log_softmax

PROBED = 70
PROMPT = 16
STREAM = 2048
TOKENS_A_CALL = 1024  # bounds the logits that are held at once


@dataclass
class Probe:
    """For each passage, at how many of 70 positions the likeliest next token is that of causal attention."""

    empty: list[int]  # the passage's first 70 positions
    full: list[int]  # the 70 that follow its first `fill` tokens
    fill: int
    counts: dict[str, int]


@dataclass
class StreamHealth:
    """The share of distinct tokens in each window of sampled text. Loops lower it; gibberish raises it."""

    ratios: list[list[float]]  # [seed][window]
    floors: list[float]  # each seed's lowest
    tokens: list[list[int]]  # [seed], without the prompt
    counts: dict[str, int]


@dataclass
class Validation:
    """Cross-entropy in nats a token, over passages of twice the trained length."""

    losses: list[float]  # [passage]
    past_trained: list[float]  # [passage], over the positions past the trained length alone
    by_position: list[float]  # the mean over passages
    counts: dict[str, int]


def short_range_probe(
    model: Model, ids: np.ndarray, spec: str | None, *, passages: int = 8, fill: int | None = None
) -> Probe:
    """Agreement with causal attention over 70 positions, from an empty memory and again after `fill` tokens.

    `fill` must exceed the memory's slots for the second figure to say anything about a full memory. By default it is
    as large as the text and the trained length allow: past that length, causal attention is no reference.
    """
    trained = subject_of(model).trained_length
    if fill is None:
        fill = max(PROBED, min(trained, len(ids) // max(passages, 1)) - PROBED)
    if not PROBED <= fill <= trained - PROBED:
        raise InputError(
            f"the probe needs a fill from {PROBED} to {PROBED} below the trained length of {trained:,}, not {fill:,}"
        )
    batch = cut_passages(ids, passages, fill + PROBED)

    def choices(reader: Reader) -> np.ndarray:
        first, between, last = np.hsplit(batch, [PROBED, fill])
        chosen = [reader.read_rows(piece).argmax(-1) for piece in _pieces(first)]
        for piece in _pieces(between):
            reader.read_rows(piece, last_only=True)
        chosen += [reader.read_rows(piece).argmax(-1) for piece in _pieces(last)]
        return np.hstack(chosen)

    reader = Reader(model, spec, fill + PROBED)
    empty, full = np.hsplit(choices(reader) == choices(Reader(model, None, fill + PROBED)), 2)
    return Probe(empty.sum(1).tolist(), full.sum(1).tolist(), fill, reader.counts)


def stream_health(
    model: Model,
    ids: np.ndarray,
    spec: str | None,
    *,
    seeds: Sequence[int] = (0, 1, 2),
    length: int = STREAM,
    window: int = 256,
    temperature: float = 1.0,
) -> StreamHealth:
    """Continue the text's first 16 tokens by `length` sampled ones for each seed, without stopping at an end token.

    The papers give neither the window nor the sampling. Below a temperature of 1, a small model can loop with the
    ordinary cache too, which hides what a memory does.
    """
    if not seeds or not len(ids):
        raise InputError("stream health needs at least one seed and one token of text")
    if not 0 < window <= length or length % window:
        raise InputError(f"a stream of {length:,} tokens cannot be cut into whole windows of {window:,}")
    if not temperature > 0:
        raise InputError(f"the temperature must be above 0, not {temperature}")
    tokens = np.array([ids[:PROMPT].tolist()] * len(seeds))
    require_positions(model, tokens.shape[1] + length - 1)
    # The numbers of `torch.rand` with the same seed, which the published streams were sampled with.
    draws = np.stack([np.random.RandomState(seed).randint(2**24, size=length) / 2**24 for seed in seeds], axis=1)

    reader = Reader(model, spec, tokens.shape[1] + length - 1)
    sampled = []
    for draw in draws:
        logits = reader.read_rows(tokens, last_only=True)[:, 0]
        cumulative = np.exp(log_softmax(logits / temperature)).cumsum(-1, np.float64)
        if not np.isfinite(cumulative[:, -1]).all():
            raise InputError(f"with {reader.name} the model's output was not finite; try a wider dtype")
        tokens = (cumulative < draw[:, None] * cumulative[:, -1:]).sum(-1, keepdims=True)
        sampled.append(tokens)
    streams = np.hstack(sampled)
    ratios = [distinct_ratios(stream, window) for stream in streams]
    return StreamHealth(ratios, [min(seed) for seed in ratios], streams.tolist(), reader.counts)


def validation_loss(model: Model, ids: np.ndarray, spec: str | None, *, passages: int = 4) -> Validation:
    """Cross-entropy of the predictions made at each of twice the trained length's positions, from an empty memory."""
    trained = subject_of(model).trained_length
    require_positions(model, 2 * trained)
    batch = cut_passages(ids, passages, 2 * trained + 1)
    reader = Reader(model, spec, 2 * trained)
    pieces = zip(_pieces(batch[:, :-1]), _pieces(batch[:, 1:]), strict=True)
    loss = np.hstack([cross_entropy(log_softmax(reader.read_rows(piece)), targets) for piece, targets in pieces])
    return Validation(loss.mean(1).tolist(), loss[:, trained:].mean(1).tolist(), loss.mean(0).tolist(), reader.counts)


def distinct_ratios(ids: np.ndarray, window: int = 256) -> list[float]:
    """The share of distinct tokens in each whole window of ids [tokens]."""
    return [len(set(ids[end - window : end].tolist())) / window for end in range(window, len(ids) + 1, window)]


def cut_passages(ids: np.ndarray, count: int, length: int) -> np.ndarray:
    """ids [tokens] -> [count, length], evenly spread. They never overlap, so each is a sample of its own."""
    if count < 1:
        raise InputError(f"at least one passage is needed, not {count}")
    if len(ids) < count * length:
        raise InputError(
            f"the text is too short for {count} passage(s) of {length:,} tokens: it has {len(ids):,} tokens"
        )
    step = len(ids) // count
    return np.array([ids[start : start + length].tolist() for start in range(0, count * step, step)])


def _pieces(batch: np.ndarray) -> list[np.ndarray]:
    size = max(1, TOKENS_A_CALL // len(batch))
    return [batch[:, start : start + size] for start in range(0, batch.shape[1], size)]


def require_positions(model: Model, length: int) -> None:
    subject = subject_of(model)
    if length > (trained := subject.trained_length) and subject.stops_at_trained_length:
        raise UnsupportedError(
            f"this measure reads {length:,} tokens, and a model without RoPE must stop at its {trained:,} positions"
        )
