"""How deeply a JSON schema nests, with its references followed. llguidance recurses as deep, on a stack that ends."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from tieredkv.errors import InputError
from tieredkv.server.sizing import values_in

MOST_LEVELS = 256
_BY_NAME = ("properties", "patternProperties", "dependentSchemas")
_NOT_ENTERED = ("$defs", "definitions", "const", "enum", "default", "examples")


def require_shallow(root: dict[str, Any]) -> None:
    """Each schema within another is a level, and so is each reference. One that leads back counts for nothing."""
    heights: dict[int, int] = {}
    names = dict(_names(root))

    def height(schema: dict[str, Any], level: int) -> int:
        if id(schema) not in heights and level <= MOST_LEVELS:
            heights[id(schema)] = below = 0
            for inner in _inner(schema, root, names):
                below = max(below, height(inner, level + 1) if isinstance(inner, dict) else 0)
            heights[id(schema)] = 1 + below
        if level - 1 + heights.get(id(schema), 1) > MOST_LEVELS:
            raise InputError(f"a schema can be at most {MOST_LEVELS} levels deep, through its references too")
        return heights[id(schema)]

    height(root, 1)


def _names(root: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for value in values_in(root):
        for keyword, prefix in (("$anchor", "#"), ("$id", "")) if isinstance(value, dict) else ():
            if isinstance(name := value.get(keyword), str):
                yield prefix + name, value


def _inner(schema: dict[str, Any], root: dict[str, Any], names: dict[str, Any]) -> Iterator[Any]:
    for keyword, value in schema.items():
        if keyword == "$ref" and isinstance(value, str):
            yield names.get(value) or _pointed_to(value, root)
        elif keyword in _BY_NAME and isinstance(value, dict):
            yield from value.values()
        elif keyword not in _NOT_ENTERED:
            yield from value if isinstance(value, list) else [value]


def _pointed_to(reference: str, root: Any) -> Any:
    """None for what it cannot follow, which is left to `grammar_check`."""
    document, *steps = unquote(reference).split("/")
    try:
        for step in steps:
            root = root[int(step) if isinstance(root, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return None
    return root if document == "#" else None
