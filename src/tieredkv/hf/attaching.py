"""Giving a model a memory, and taking it away."""

import os
from typing import Any

import torch
from torch import Tensor

from tieredkv import calibrations
from tieredkv import spec as specs
from tieredkv.errors import SpecError, StateError
from tieredkv.hf import calibration, forward
from tieredkv.hf.cache import TieredCache
from tieredkv.hf.families import Architecture, describe
from tieredkv.hf.generate import Generate, KeepCache
from tieredkv.hf.versions import decoder_of, require_supported
from tieredkv.memory import files
from tieredkv.policies.allotment import Allotment


def attach(model: Any, spec: str = specs.DEFAULT) -> TieredCache:
    """A new, empty cache for `model`. Called without such a cache, the model behaves as it always did."""
    return attach_calibrated(model, spec, None)


def attach_calibrated(model: Any, spec: str, scores: calibrations.Scores | None) -> TieredCache:
    """As `attach`, with `scores` for the model's own calibration."""
    policy = specs.parse(spec)
    require_supported()
    architecture = describe(model)
    shapes, cache = architecture.shapes, TieredCache(architecture, policy)  # a bad budget is refused before calibrating
    _require_room(model.device, cache)
    _install(model, architecture)
    heads = policy.choose_heads(shapes, lambda: scores or calibration.kept_or_measured(model, architecture))
    return TieredCache(architecture, policy, policy.allot(shapes, heads)) if heads else cache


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
    require_supported()
    architecture = describe(model)
    cache = load_for(architecture, path, model.device)
    _install(model, architecture)
    return cache


def load_for(architecture: Architecture, path: files.Source, device: torch.device) -> TieredCache:
    """As `load`, for a model that is attached and described already."""
    header, tensors = files.read(path)
    if header.dtype != architecture.dtype:
        raise StateError(f"{path} was saved from a model in {header.dtype}, and this one is in {architecture.dtype}")
    if header.fingerprint != architecture.fingerprint:
        other = header.model if header.model != architecture.name else "with other weights or another config"
        raise StateError(f"{path} was saved from another model, {other}")
    try:
        allotment = Allotment.restore(header.allotment, architecture.shapes) if header.allotment else None
        cache = TieredCache(architecture, specs.parse(header.spec), allotment)
        _require_room(device, cache)
        cache.memory.restore(header.tokens_seen, header.rows, tensors)
    except SpecError as error:
        raise StateError(f"{path} cannot be opened: {error}") from error
    except (KeyError, TypeError, ValueError) as error:
        raise StateError(f"{path} is damaged: its tensors do not match its header ({error})") from error
    return cache


def detach(model: Any) -> None:
    """Leave `model` as it was. Its caches work again once it is attached again."""
    forward.Forward.remove(decoder_of(model))
    for module in model.modules():
        Generate.remove(module)
        KeepCache.remove(module)


def _install(model: Any, architecture: Architecture) -> None:
    forward.install(decoder_of(model), architecture.fingerprint)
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
