"""A KV memory of fixed size that never fills, for stock language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tieredkv import errors
from tieredkv.errors import (
    ArchiveFullWarning,
    CalibrationWarning,
    InputError,
    OffloadWarning,
    SpecError,
    StateError,
    TieredKVError,
    UnsupportedError,
    UntestedVersionWarning,
)

if TYPE_CHECKING:
    from tieredkv.memory.policies.budgeted import BudgetedPolicy
    from tieredkv.memory.policies.registry import register_policy
    from tieredkv.runtimes.transformers import CompiledStep, TieredCache, attach, detach, load
    from tieredkv.stream import Stream
    from tieredkv.train import tune as tune

__all__ = [
    "ArchiveFullWarning",
    "BudgetedPolicy",
    "CalibrationWarning",
    "CompiledStep",
    "InputError",
    "OffloadWarning",
    "SpecError",
    "StateError",
    "Stream",
    "TieredCache",
    "TieredKVError",
    "UnsupportedError",
    "UntestedVersionWarning",
    "attach",
    "detach",
    "load",
    "register_policy",
]

# torch and transformers take seconds to import, and `tieredkv --help` needs neither.
_HOMES = {
    "Stream": "stream",
    "BudgetedPolicy": "memory.policies.budgeted",
    "register_policy": "memory.policies.registry",
}
_HOMES |= {"tune": "train"}  # not in __all__, since it needs an extra
_HOMES |= dict.fromkeys(["CompiledStep", "TieredCache", "attach", "detach", "load"], "runtimes.transformers")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with errors.explaining_imports():
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
