"""The policies that a spec can name: ours, and those of other packages."""

import re
from dataclasses import MISSING, fields
from difflib import get_close_matches
from typing import TypeVar

from tieredkv.errors import SpecError
from tieredkv.memory.policies.adaptive import Adaptive
from tieredkv.memory.policies.base import Policy
from tieredkv.memory.policies.budgeted import Evict
from tieredkv.memory.policies.papers import KMeans, Tiered
from tieredkv.memory.policies.window import Exact, Sink

ENTRY_POINTS = "tieredkv.policies"
_BUILT_IN = (Adaptive, Exact, Sink, Evict, KMeans, Tiered)
_POLICIES: dict[str, type[Policy]] = {policy.name: policy for policy in _BUILT_IN}
PolicyClass = TypeVar("PolicyClass", bound=type[Policy])


def register_policy(policy: PolicyClass) -> PolicyClass:
    """Let specs name `policy`, a frozen dataclass that extends BudgetedPolicy. It can be used as a decorator."""
    if not (isinstance(policy, type) and issubclass(policy, Policy) and "__dataclass_fields__" in vars(policy)):
        raise SpecError(f"{policy!r} is not a policy: extend BudgetedPolicy, under @dataclass(frozen=True)")
    name = getattr(policy, "name", None)
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_-]*", name):
        raise SpecError(f"{policy.__name__}.name must be a word in lower case, not {name!r}")
    if _POLICIES.get(name) in _BUILT_IN:
        raise SpecError(f"the name {name} belongs to a built-in policy")
    for option in fields(policy):
        if option.default is MISSING or not isinstance(option.default, int | float | str) or not option.name.islower():
            raise SpecError(f"{name}: {option.name} must be in lower case, with a number, bool or str as its default")
    _POLICIES[name] = policy
    return policy


def find_policy(name: str) -> type[Policy]:
    """Another package is imported only when a spec names its policy."""
    if name in _POLICIES:
        return _POLICIES[name]
    from importlib.metadata import entry_points  # slow to import

    installed = entry_points(group=ENTRY_POINTS)
    if name not in installed.names:
        names = list(dict.fromkeys([*_POLICIES, *sorted(installed.names)]))
        guess = "".join(f" (did you mean {close}?)" for close in get_close_matches(name, names, 1))
        raise SpecError(f"there is no memory {name!r}{guess}; choose from {', '.join(names)}, or give --memory FILE.py")
    try:
        policy = installed[name].load()
    except Exception as error:
        raise SpecError(f"the memory {name} could not be imported from {installed[name].value}: {error}") from error
    if register_policy(policy).name != name:
        raise SpecError(f"the entry point {name} leads to a policy that is named {policy.name}")
    return policy
