"""Spec strings, such as "adaptive:budget=256", and the policies that they name."""

from dataclasses import Field, fields
from typing import Any

from tieredkv.errors import SpecError
from tieredkv.memory.policies.adaptive import Adaptive
from tieredkv.memory.policies.base import Policy
from tieredkv.memory.policies.options import AUTO
from tieredkv.memory.policies.registry import find_policy

DEFAULT = "adaptive:budget=auto"


def parse(spec: str) -> Policy:
    """The policy that `spec` names. Case and spaces do not matter."""
    if not isinstance(spec, str):
        raise SpecError(f"a memory spec is a string such as {DEFAULT!r}, not {spec!r}")
    name, _, rest = (part.strip() for part in spec.lower().partition(":"))
    is_budget = (name[:1].isdigit() or name == AUTO) and not rest
    if "=" in name or is_budget:  # options or a budget alone belong to the default policy
        name, rest = Adaptive.name, name if "=" in name else f"budget={name}"
    policy = find_policy(name)
    options = {option.name: option for option in fields(policy)}
    items = [item.strip() for item in rest.split(",") if item.strip()]
    bare = [item for item in items if "=" not in item]
    if bare and len(bare) != len(policy.positional):
        raise SpecError(f"cannot read the memory {spec!r}: the form is {_form(policy)}")
    named = [(key.strip(), text.strip()) for key, equals, text in (item.partition("=") for item in items) if equals]
    values = {}
    for key, text in [*zip(policy.positional, bare, strict=False), *named]:
        if key not in options:
            raise SpecError(f"{name} has no option {key!r}: the form is {_form(policy)}")
        if key in values:
            raise SpecError(f"{name}: {key} is given twice")
        values[key] = _read(name, options[key], text)
    return policy(**values)


def in_full(policy: Policy) -> str:
    """The spec with every option, which keeps its meaning if a default changes."""
    return f"{policy.name}:" + ",".join(f"{option.name}={getattr(policy, option.name)}" for option in fields(policy))


def _read(name: str, option: Field[Any], text: str) -> Any:
    try:
        if isinstance(option.default, bool):
            return {"true": True, "false": False}[text]
        return option.metadata.get("read", type(option.default))(text)
    except (KeyError, ValueError):
        valid = option.metadata.get("valid", f"like {option.default}")
        raise SpecError(f"{name}: {option.name} must be {valid}, not {text!r}") from None


def _form(policy: type[Policy]) -> str:
    if policy.positional:
        return f"{policy.name}:{','.join(policy.positional).upper()}, such as {policy()}"
    return in_full(policy()).rstrip(":")
