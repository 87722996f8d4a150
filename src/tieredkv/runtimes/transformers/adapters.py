"""What peft has put into a model, found without importing peft."""

from collections.abc import Iterator
from typing import Any

from tieredkv.errors import UnsupportedError

# Path parts under which peft keeps a layer's own weights, and the part by which one of its wrappers holds another.
_ORIGINALS, _NESTED = ("base_layer", "original_module"), "token_adapter"
# Beside the prompts, these change attention, run the model twice, or need more than the tokens of one pass.
_REFUSED = ("ADAPTION_PROMPT", "POLY", "XLORA")


def require_served(config: Any) -> None:
    """Raises UnsupportedError for a peft config whose adapter does more than change weights."""
    kind = getattr(config.peft_type, "value", config.peft_type)
    if getattr(config, "alora_invocation_tokens", None):
        kind = "activated LoRA"
    elif not config.is_prompt_learning and kind not in _REFUSED:
        return
    raise UnsupportedError(f"{kind} adapters are not supported: an adapter may only change weights, as LoRA does")


def adapted_layers(decoder: Any) -> dict[str, Any]:
    return {name: module for name, module in decoder.named_modules() if hasattr(type(module), "adapter_layer_names")}


def in_force(layer: Any) -> list[str]:
    """The adapters that a pass adds to the layer's own weights. Merged ones are in those already."""
    return [] if layer.disable_adapters or getattr(layer, "merged_adapters", None) else list(layer.active_adapters)


def settings(layer: Any, adapter: str) -> list[float]:
    """The numbers that are not weights, and yet decide the adapter's effect."""
    tables = (table for name, table in sorted(vars(layer).items()) if "scal" in name or "seed" in name)
    numbers = (table.get(adapter) for table in tables if isinstance(table, dict))
    return [float(number) for number in numbers if isinstance(number, int | float)]


def own_name(name: str, layers: dict[str, Any]) -> str | None:
    """What a parameter is called in the model without adapters, or None for an adapter's."""
    owner, rest = _owner(name, layers)
    return None if owner is not None and rest[0] not in _ORIGINALS else _plain(name.split("."))


def weights_in_force(decoder: Any, layers: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Each such parameter's name, and a description that does not depend on what its adapter is called."""
    for name, _ in decoder.named_parameters() if layers else ():
        owner, rest = _owner(name, layers)
        if owner is not None and rest[0] not in _ORIGINALS:
            for adapter in set(in_force(layers[owner])) & set(rest[1:]):
                place = _plain([*owner.split("."), rest[0], *(part for part in rest[1:] if part != adapter)])
                yield name, f"{place} {settings(layers[owner], adapter)}"


def _owner(name: str, layers: dict[str, Any]) -> tuple[str | None, list[str]]:
    """The innermost adapted layer that holds a parameter, and the path from there."""
    parts = name.split(".")
    for cut in range(len(parts) - 1, 0, -1):
        if (owner := ".".join(parts[:cut])) in layers:
            return owner, parts[cut:]
    return None, parts


def _plain(parts: list[str]) -> str:
    """torch's wrappers, for compiling and checkpointing, begin with an underscore."""
    return ".".join(part for part in parts if part not in (*_ORIGINALS, _NESTED) and not part.startswith("_"))
