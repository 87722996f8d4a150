"""Giving a model a memory, and taking it away."""

import os
from typing import Any

from tieredkv import spec as specs
from tieredkv.errors import SpecError, StateError
from tieredkv.hf import forward
from tieredkv.hf.cache import TieredCache
from tieredkv.hf.families import Architecture, describe
from tieredkv.hf.generate import Generate
from tieredkv.hf.versions import decoder_of, require_supported
from tieredkv.memory import files


def attach(model: Any, spec: str = specs.DEFAULT) -> TieredCache:
    """A new, empty cache for `model`. Called without such a cache, the model behaves as it always did."""
    policy = specs.parse(spec)
    require_supported()
    cache = TieredCache(describe(model), policy)
    _require_room(model, cache)
    _install(model, cache.architecture)
    return cache


def load(model: Any, path: files.FilePath) -> TieredCache:
    """The cache that `cache.save(path)` wrote, attached to `model`, which must be the model that it came from."""
    require_supported()
    architecture = describe(model)
    header, tensors = files.read(path)
    if header.dtype != architecture.dtype:
        raise StateError(f"{path} was saved from a model in {header.dtype}, and this one is in {architecture.dtype}")
    if header.fingerprint != architecture.fingerprint:
        other = header.model if header.model != architecture.name else "with other weights or another config"
        raise StateError(f"{path} was saved from another model, {other}")
    try:
        cache = TieredCache(architecture, specs.parse(header.spec))
        _require_room(model, cache)
    except SpecError as error:
        raise StateError(f"{path} cannot be opened: {error}") from error
    try:
        cache.memory.restore(header.tokens_seen, header.rows, tensors)
    except (KeyError, TypeError, ValueError) as error:
        raise StateError(f"{path} is damaged: its tensors do not match its header ({error})") from error
    _install(model, architecture)
    return cache


def detach(model: Any) -> None:
    """Leave `model` as it was. Its caches work again once it is attached again."""
    forward.Forward.remove(decoder_of(model))
    for module in model.modules():
        Generate.remove(module)


def _install(model: Any, architecture: Architecture) -> None:
    forward.install(decoder_of(model), architecture.fingerprint)
    # A wrapper such as peft's calls the `generate` of the model inside it.
    generators = [module for module in model.modules() if hasattr(type(module), "prepare_inputs_for_generation")]
    if generators:
        Generate.install(generators[-1])


def _require_room(model: Any, cache: TieredCache) -> None:
    """A GPU reports a failed allocation, but the system kills a process that outgrows main memory."""
    if model.device.type == "cpu" and hasattr(os, "sysconf"):
        needed = sum(plan.layout.nbytes(plan.shape) for plan in cache.memory.plans)
        present = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if needed > present:
            raise SpecError(f"{cache.spec} takes {needed / 2**30:.0f} GiB, and this machine has {present / 2**30:.0f}")
