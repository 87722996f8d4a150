"""Giving a model a memory, and taking it away."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tieredkv import calibrations, tuned
from tieredkv.errors import UnsupportedError
from tieredkv.memory import files, snapshot
from tieredkv.memory import spec as specs
from tieredkv.memory.architecture import TRAINED_LENGTHS, Architecture
from tieredkv.runtimes import free_memory, sizing
from tieredkv.runtimes.transformers import calibration, forward, mixers, routes
from tieredkv.runtimes.transformers.cache import TieredCache
from tieredkv.runtimes.transformers.families import EXAMINING, describe, length_by_hand, probed, short_length
from tieredkv.runtimes.transformers.generate import Generate, PrepareInputs
from tieredkv.runtimes.transformers.positions import TruePositions
from tieredkv.runtimes.transformers.trial import require_agreement
from tieredkv.runtimes.transformers.versions import decoder_of, require_supported, text_part


def attach(model: Any, spec: str = specs.DEFAULT) -> TieredCache:
    """A new, empty cache for `model`. Called without such a cache, the model behaves as it always did."""
    return attach_with(model, spec)


def attach_with(model: Any, spec: str, tokenizer: Any = None, scores: calibrations.Scores | None = None) -> TieredCache:
    """As `attach`, with the `tokenizer` for a first calibration, and `scores` for the model's own retrieval scores."""
    policy = specs.parse(spec)
    architecture = _described(model)
    usual = calibration.calibrator(model, architecture, tokenizer, scores)

    def vocabulary() -> Any:
        _install(model, architecture)
        return usual.vocabulary()

    def measure() -> calibrations.Scores:
        _install(model, architecture)
        return usual.measure()

    weights = list(model.parameters())
    devices = list({each.device for each in weights if not (each.is_cpu or each.is_meta)}) or [model.device]
    weight_bytes = sum(each.nbytes for each in weights)
    free = None if devices[0].type == "cpu" else lambda: len(devices) * min(map(_free_bytes, devices))
    calibrator = replace(usual, vocabulary=vocabulary, measure=measure)  # a calibration begins with one of these
    # A model in training would have other weights by the time of a later calibration.
    cache = sizing.new_cache(TieredCache, calibrator, policy, weight_bytes, free, may_wait=not model.training)
    _install(model, architecture)  # not earlier, so that a refused spec leaves the model as it was
    return cache


def _free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return free_memory.free_bytes()
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)  # held by torch's allocator
    return torch.cuda.mem_get_info(device)[0] + unused


def lend_calibration(model: Any, folder: str | Path) -> None:
    """Give a tuned model, in this process, what it was tuned with."""
    if record := tuned.read(folder):
        found = _described(model)
        scorer, scores = sizing.read_scorer(found, Path(folder, tuned.SCORER)), record.calibration
        if scorer or scores:
            has_two_sizes = bool(scores) and record.format == 1
            calibrations.inherit(found.fingerprint, calibrations.Inheritance(scorer, scores, has_two_sizes))


def calibration_of(cache: TieredCache) -> calibrations.Scores | None:
    """The scores by which a cache that `attach` has just made chose its retrieval heads, if it has any."""
    model, budgets = cache.architecture, cache.memory.budgets
    used = budgets and any(budgets.retrieval_heads) and not budgets.scorer
    return calibrations.find(model.fingerprint, [shape.heads for shape in model.shapes]) if used else None


def calibrate(model: Any, ids: list[int] | None = None) -> list[list[float]]:
    """Score each KV head of each layer for retrieval, on a text's `ids` or on random ones, and keep that.

    Later calls of `attach` use it. Raises StateError if it cannot be written to the cache folder.
    """
    architecture = attach(model, "exact").architecture
    scores = calibration.measure(model, architecture, ids)
    calibrations.keep(architecture.fingerprint, scores)
    return scores


def load(model: Any, path: files.Source) -> TieredCache:
    """The cache that `cache.save(path)` wrote, attached to `model`, which must be the model that it came from."""
    header, arenas = files.read(path)
    architecture = _as_it_began(model, header)
    cache = TieredCache(architecture, snapshot.restored(architecture, path, header, arenas, model.device.type == "cpu"))
    _install(model, architecture)
    return cache


def _as_it_began(model: Any, header: files.Header) -> Architecture:
    """A state goes on with the trained length and the LongRoPE factors that it began with."""
    architecture = _described(model)
    if length_by_hand(model.config) is None:
        length = header.trained_length or text_part(model).config.max_position_embeddings
        if length != architecture.shapes[0].trained_length and length in TRAINED_LENGTHS:
            architecture = _described(model, length)
    if short_length(model.config) and header.weights != architecture.weights:
        return describe(model, architecture.shapes[0].trained_length, short_factors=True)
    return architecture


def load_for(architecture: Architecture, path: files.Source) -> TieredCache:
    """As `load`, for a model that is attached and described already."""
    return TieredCache(architecture, snapshot.restored(architecture, path, *files.read(path)))


def detach(model: Any) -> None:
    """Leave `model` as it was. Its caches work again once it is attached again."""
    forward.Forward.remove(decoder_of(model))
    for module in model.modules():
        Generate.remove(module)
        PrepareInputs.remove(module)
        TruePositions.remove(module)
        mixers.Mixer.remove(module)
        routes.restore(module)


def _described(model: Any, length: int | None = None) -> Architecture:
    require_supported()
    return describe(model, length)


def _install(model: Any, architecture: Architecture) -> None:
    try:
        with EXAMINING:
            _wrap(model, architecture)
            require_agreement(model, architecture)
    except UnsupportedError:
        detach(model)
        raise


def _wrap(model: Any, architecture: Architecture) -> None:
    routes.prepare(model)
    forward.install(decoder_of(model), architecture.weights)
    mixers.install(text_part(model))
    scaling = {layer.index for layer in probed(model).layers if layer.scales_queries}
    for module in text_part(model).modules() if scaling else ():
        if routes.is_attention(module) and module.layer_idx in scaling:
            TruePositions.install(module)
    # A wrapper such as peft's calls the `generate` of the model inside it.
    generators = [module for module in model.modules() if hasattr(type(module), "prepare_inputs_for_generation")]
    if generators:
        Generate.install(generators[-1])
        PrepareInputs.install(generators[-1])
