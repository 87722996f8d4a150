"""Giving a model a memory, and taking it away."""

import os
from typing import Any

import torch
from torch import Tensor

from tieredkv import calibrations
from tieredkv import spec as specs
from tieredkv.engine.memory import Memory
from tieredkv.errors import SpecError, StateError, UnsupportedError
from tieredkv.policies.allotment import Allotment
from tieredkv.policies.pinning import SINKS, all_slide
from tieredkv.runtimes.hf import calibration, forward
from tieredkv.runtimes.hf.cache import TieredCache
from tieredkv.runtimes.hf.families import TRAINED_LENGTHS, Architecture, describe, length_by_hand
from tieredkv.runtimes.hf.generate import Generate, KeepCache
from tieredkv.runtimes.hf.trial import blaming_the_version, try_if_untested
from tieredkv.runtimes.hf.versions import decoder_of, require_supported
from tieredkv.state import files

_ALLOTMENT_SLACK = 1.5  # an even share can fall short of a small budget, by a slot in each head


def attach(model: Any, spec: str = specs.DEFAULT) -> TieredCache:
    """A new, empty cache for `model`. Called without such a cache, the model behaves as it always did."""
    return attach_calibrated(model, spec, None)


def attach_calibrated(model: Any, spec: str, scores: calibrations.Scores | None) -> TieredCache:
    """As `attach`, with `scores` for the model's own calibration."""
    policy = specs.parse(spec)
    architecture = _described(model)
    shapes, cache = architecture.shapes, TieredCache(architecture, policy)  # a bad budget is refused before calibrating
    _require_room(model.device, cache)
    _install(model, architecture)
    heads = policy.choose_heads(shapes, lambda: scores or calibration.kept_or_measured(model, architecture))
    cache = TieredCache(architecture, policy, policy.allot(shapes, heads)) if heads else cache
    if (pins := getattr(policy, "pins", 0)) > SINKS:
        cache.pin(pins)
    return cache


def calibration_of(cache: TieredCache) -> calibrations.Scores | None:
    """The scores by which a cache that `attach` has just made chose its retrieval heads, if it has any."""
    model, allotment = cache.architecture, cache.memory.allotment
    used = allotment and any(allotment.retrieval_heads)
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
    header, tensors = files.read(path)
    architecture = _described(model)
    if length_by_hand(model.config) is None:  # a state goes on with the trained length that it began with
        length = header.trained_length or model.config.max_position_embeddings
        if length != architecture.shapes[0].trained_length and length in TRAINED_LENGTHS:
            architecture = _described(model, length)
    cache = _restored(architecture, path, model.device, header, tensors)
    _install(model, architecture)
    return cache


def load_for(architecture: Architecture, path: files.Source, device: torch.device) -> TieredCache:
    """As `load`, for a model that is attached and described already."""
    return _restored(architecture, path, device, *files.read(path))


def detach(model: Any) -> None:
    """Leave `model` as it was. Its caches work again once it is attached again."""
    forward.Forward.remove(decoder_of(model))
    for module in model.modules():
        Generate.remove(module)
        KeepCache.remove(module)


def _described(model: Any, length: int | None = None) -> Architecture:
    require_supported()
    with blaming_the_version():
        return describe(model, length)


def _restored(
    architecture: Architecture,
    path: files.Source,
    device: torch.device,
    header: files.Header,
    tensors: dict[str, Tensor],
) -> TieredCache:
    _require_own(architecture, path, header)
    try:
        policy, shapes = specs.parse(header.spec), architecture.shapes
        if header.kept and not (all_slide(shapes) and header.kept <= getattr(policy, "pins", header.kept)):
            raise ValueError(f"it cannot have kept {header.kept} pinned tokens")
        allotment = Allotment.restore(header.allotment, shapes) if header.allotment else None
        cache = TieredCache(architecture, policy, allotment, header.kept)
        _require_room(device, cache)
        if allotment:  # until the repack no tensor bears it out
            even = Memory(policy, shapes, kept=header.kept)
            if not even.allotment or cache.memory.row_bytes > _ALLOTMENT_SLACK * even.row_bytes:
                raise ValueError(f"its allotment does not fit {policy}")
        cache.memory.restore(header.tokens_seen, header.rows, tensors)
    except SpecError as error:
        raise StateError(f"{path} cannot be opened: {error}") from error
    except (KeyError, OverflowError, TypeError, ValueError) as error:
        raise StateError(f"{path} is damaged: its tensors do not match its header ({error})") from error
    return cache


def _require_own(model: Architecture, path: files.Source, header: files.Header) -> None:
    if header.dtype != model.dtype:
        raise StateError(f"{path} was saved from a model in {header.dtype}, and this one is in {model.dtype}")
    if header.weights != model.weights if header.weights else header.fingerprint != model.fingerprint:
        name = " ".join(header.model.split())
        other = name if header.model != model.name else "with other weights or another config"
        raise StateError(f"{path} was saved from another model, {other}")
    if header.weights and header.adapters != model.adapters:
        then = "with no adapter"
        if header.adapters:
            then = "under another adapter" if model.adapters else "under an adapter"
        raise StateError(f"{path} was saved from another model, {then}: choose the adapters that were in force then")
    if header.trained_length not in (None, length := model.shapes[0].trained_length):
        raise StateError(f"{path} was saved with a trained length of {header.trained_length:,}, not {length:,}")


def _install(model: Any, architecture: Architecture) -> None:
    try:
        with blaming_the_version():
            _wrap(model, architecture)
            try_if_untested(model, architecture)
    except UnsupportedError:
        detach(model)
        raise


def _wrap(model: Any, architecture: Architecture) -> None:
    forward.install(decoder_of(model), architecture.weights)
    # A wrapper such as peft's calls the `generate` of the model inside it.
    generators = [module for module in model.modules() if hasattr(type(module), "prepare_inputs_for_generation")]
    if generators:
        Generate.install(generators[-1])
        if model.config.model_type == "phi3":
            KeepCache.install(generators[-1])


def _require_room(device: torch.device, cache: TieredCache) -> None:
    """A GPU reports a failed allocation, but the system kills a process that outgrows main memory."""
    if device.type == "cpu" and hasattr(os, "sysconf"):
        needed = cache.memory.row_bytes
        present = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if needed > present:
            raise SpecError(f"{cache.spec} takes {needed / 2**30:.0f} GiB, and this machine has {present / 2**30:.0f}")
