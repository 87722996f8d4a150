"""Reads a request's JSON into a model, in about its own memory, and names the first field that is wrong.

Clients gain fields, values and block types faster than we do. What we do not know is logged once and ignored, unless a
model lists it as something that would change the answer.
"""

import logging
import re
from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    model_validator,
)
from pydantic_core import from_json

from tieredkv.server import sizing
from tieredkv.server.refusals import ApiError

_IN_JSON_WORDS = {"model_type": "an object", "dict_type": "an object", "list_type": "an array"}

# Only the first error is shown, and each takes a kilobyte. So every list stops at its first.
_Item = TypeVar("_Item")
Array = Annotated[list[_Item], Field(fail_fast=True)]


MOST_LOGGED = 200
_logged: set[str] = set()
_log = logging.getLogger(__name__)


def log_ignored(what: str, name: str) -> None:
    """Logs it the first time. `name` comes from a client, so only a short, plain form of it is written."""
    if len(_logged) >= MOST_LOGGED:
        return
    described = f"{what} {plain_name(name)}"
    if described not in _logged:
        _logged.add(described)
        _log.warning("ignoring the %s, which this server does not use", described)


def plain_name(name: str) -> str:
    return re.sub(r"[^\w.-]", "?", name[:64], flags=re.ASCII)


class RequestModel(BaseModel):
    """A request, or an object of options in one. A field that is null counts as not given."""

    model_config = ConfigDict(allow_inf_nan=False)

    # Fields that we cannot honour, and that would give a wrong answer if they were ignored. Each comes with the values
    # at which it asks for nothing, and is refused at any other.
    _REFUSED: ClassVar[dict[str, list[Any]]] = {}

    @classmethod
    def parse(cls, body: bytes) -> Self:
        return cls.of(loaded(body))

    @classmethod
    def of(cls, given: Any) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as errors:
            error = errors.errors(include_url=False, include_input=False)[0]
        if wanted := _IN_JSON_WORDS.get(error["type"]):
            error["msg"] = f"Input should be {wanted}"
        # A step in a union's location names a type, not a field.
        steps = [each for each in error["loc"] if isinstance(each, int) or (each != "str" and "[" not in each)]
        param = "".join(f"[{each}]" if isinstance(each, int) else f".{each}" for each in steps).removeprefix(".")
        raise ApiError(f"{param or 'the request'}: {error['msg'].removeprefix('Value error, ')}", param or None)

    @model_validator(mode="before")
    @classmethod
    def _without_unknown_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known, kept = _field_names(cls), {}
        for name, value in given.items():
            if value is None:
                continue
            if name in known:
                kept[name] = value
            elif name not in cls._REFUSED:
                log_ignored("field", name)
            elif not any(same(value, harmless) for harmless in cls._REFUSED[name]):
                raise ApiError(f"{name} is not supported by this server", name, code="unsupported_parameter")
        return kept


@cache
def _field_names(model: type[BaseModel]) -> set[Any]:
    names: set[Any] = set()
    for name, field in model.model_fields.items():
        alias = field.validation_alias
        names.update(alias.choices if isinstance(alias, AliasChoices) else [alias or name])
    return names


def loaded(body: bytes) -> Any:
    if sizing.is_too_dense([body], most := sizing.most_objects(len(body))):
        raise ApiError(f"a request of this size can have at most {most:,} strings, arrays and objects")
    try:
        return from_json(body)
    except ValueError as invalid:
        raise ApiError(f"the request: Invalid JSON: {invalid}") from None


def by_type(
    models: dict[str, type[BaseModel]],
    default: str | None = None,
    or_string: bool = False,
    otherwise: Callable[[dict[str, Any]], Any] | None = None,
) -> PlainValidator:
    """A union that is told apart by its `type`. Unlike pydantic's own, it keeps that out of an error's location.

    An object of any other type is given to `otherwise`, or else refused.
    """

    def validate(given: Any) -> Any:
        if isinstance(given, BaseModel) or (or_string and isinstance(given, str)):  # a model is from a translation
            return given
        if not isinstance(given, dict):
            raise ValueError("Input should be an object")
        if not isinstance(kind := given.get("type") or default, str):
            raise ValueError(f"it needs a type: {', '.join(models)}")
        if kind in models:
            return models[kind].model_validate(given)
        if otherwise:
            return otherwise(given)
        raise ValueError(f"the type {kind[:100]} is not supported by this server, only {', '.join(models)}")

    return PlainValidator(validate)


def skip_tool(given: dict[str, Any]) -> None:
    """For a tool that the provider would run or define, such as a web search. The model is not told of it."""
    log_ignored("tool type", given["type"])


def one_of(what: str, *values: str) -> BeforeValidator:
    """For an optional string that only tunes the answer. Any other string counts as not given."""

    def validate(given: Any) -> Any:
        if isinstance(given, str) and given not in values:
            log_ignored(what, given)
            return None
        return given

    return BeforeValidator(validate)


def same(left: Any, right: Any) -> bool:
    """`logprobs: 0` asks for something, and `false` does not."""
    return type(left) is type(right) and left == right
