"""Giving a model a memory, and taking it away."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tieredkv import calibrations, tuned
from tieredkv import spec as specs
from tieredkv.engine import saving
from tieredkv.engine.architecture import TRAINED_LENGTHS, Architecture
from tieredkv.engine.memory import Memory
from tieredkv.errors import UnsupportedError
from tieredkv.runtimes import sizing
from tieredkv.runtimes.hf import calibration, forward, routing
from tieredkv.runtimes.hf.cache import TieredCache
from tieredkv.runtimes.hf.families import describe, length_by_hand
from tieredkv.runtimes.hf.generate import Generate, KeepCache
from tieredkv.runtimes.hf.trial import blaming_the_version, try_if_untested
from tieredkv.runtimes.hf.versions import decoder_of, require_supported
from tieredkv.state import files


def attach(model: Any, spec: str = specs.DEFAULT) -> TieredCache:
    """A new, empty cache for `model`. Called without such a cache, the model behaves as it always did."""
    return attach_calibrated(model, spec, None)


def attach_calibrated(
    model: Any, spec: str, scores: calibrations.Scores | None, use_scorer: bool = True
) -> TieredCache:
    """As `attach`, with `scores` for the model's own retrieval scores."""
    policy = specs.parse(spec)
    architecture = _described(model)
    saving.require_room(model.device, Memory(policy, architecture.shapes))  # a bad budget comes before calibrating
    _install(model, architecture)

    def measured() -> calibrations.Scores:
        return scores or sizing.kept_or_measured(architecture, lambda: calibration.measure(model, architecture))

    scorer = sizing.scorer_of(architecture) if use_scorer else None
    return sizing.new_cache(TieredCache, architecture, policy, measured, scorer)


def lend_calibration(model: Any, folder: str | Path) -> None:
    """Give a tuned model, in this process, what it was tuned with."""
    if record := tuned.read(folder):
        found = _described(model)
        calibrations.inherit(found.fingerprint, record.calibration, two_sizes=record.format == 1)
        if (scorer := sizing.read_scorer(found, Path(folder, tuned.SCORER))) or record.calibration:
            calibrations.inherit_scorer(found.fingerprint, scorer)


def calibration_of(cache: TieredCache) -> calibrations.Scores | None:
    """The scores by which a cache that `attach` has just made chose its retrieval heads, if it has any."""
    model, budgets = cache.architecture, cache.memory.budgets
    used = budgets and any(budgets.retrieval_heads) and not budgets.scorer
    return calibrations.find(model.fingerprint, [shape.heads for shape in model.shapes]) if used else None


def calibrate(model: Any, ids: Tensor | None = None) -> list[list[float]]:
    """Score each KV head of each layer for retrieval, on a text's `ids` [tokens] or on random ones, and keep that.

    Later calls of `attach` use it. Raises StateError if it cannot be written to the cache folder.
    """
    architecture = attach(model, "exact").architecture
    scores = calibration.measure(model, architecture, ids)
    calibrations.keep(architecture.fingerprint, scores)
    return scores


def load(model: Any, path: files.Source) -> TieredCache:
    """The cache that `cache.save(path)` wrote, attached to `model`, which must be the model that it came from."""
    header, arenas = files.read(path)
    architecture = _described(model)
    if length_by_hand(model.config) is None:  # a state goes on with the trained length that it began with
        length = header.trained_length or model.config.max_position_embeddings
        if length != architecture.shapes[0].trained_length and length in TRAINED_LENGTHS:
            architecture = _described(model, length)
    cache = TieredCache(architecture, saving.restored(architecture, path, header, arenas, model.device))
    _install(model, architecture)
    return cache


def load_for(architecture: Architecture, path: files.Source, device: torch.device) -> TieredCache:
    """As `load`, for a model that is attached and described already."""
    return TieredCache(architecture, saving.restored(architecture, path, *files.read(path), device))


def detach(model: Any) -> None:
    """Leave `model` as it was. Its caches work again once it is attached again."""
    forward.Forward.remove(decoder_of(model))
    for module in model.modules():
        Generate.remove(module)
        KeepCache.remove(module)
        routing.restore(module)


def _described(model: Any, length: int | None = None) -> Architecture:
    require_supported()
    with blaming_the_version():
        return describe(model, length)


def _install(model: Any, architecture: Architecture) -> None:
    try:
        with blaming_the_version():
            _wrap(model, architecture)
            try_if_untested(model, architecture)
    except UnsupportedError:
        detach(model)
        raise


def _wrap(model: Any, architecture: Architecture) -> None:
    routing.prepare(model)
    forward.install(decoder_of(model), architecture.weights)
    # A wrapper such as peft's calls the `generate` of the model inside it.
    generators = [module for module in model.modules() if hasattr(type(module), "prepare_inputs_for_generation")]
    if generators:
        Generate.install(generators[-1])
        if model.config.model_type == "phi3":
            KeepCache.install(generators[-1])
