"""Jinja's sandbox, with limits on work and size. A template comes with a file, and anyone may have written it."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime
from functools import cache, wraps
from typing import Any, NoReturn

from jinja2 import TemplateError, ext, nodes, runtime, sandbox, visitor

STEPS, SIZE = 200_000, 1 << 22  # that a template may use whatever it is given: turns of loops and calls; characters
CHARACTERS_PER_STEP = 1000  # of a text that it builds
MOST_BITS = 1024  # of a number
_WIDE_FIELD = re.compile(r"[%:][^\s\d]{0,3}\d{7}")  # a format's width of a million or more


class RunawayError(TemplateError):
    """The template went past a limit."""


@dataclass
class _Allowance:
    steps: int
    size: int


_allowance: ContextVar[_Allowance] = ContextVar("allowance")


@contextmanager
def limited(characters: int, items: int) -> Iterator[None]:
    """Compile and render within this. A sound template may go through its `items` again for each one of them."""
    token = _allowance.set(_Allowance(STEPS + characters * (items + 20) // 10, SIZE + 16 * characters))
    try:
        yield
    except RecursionError:
        raise RunawayError("it recurses without end, or is nested too deeply") from None
    except MemoryError:
        raise RunawayError("it takes too much memory") from None
    except SyntaxError as error:  # Python refuses the code that Jinja made of it
        raise RunawayError(f"it cannot be compiled: {error.msg}") from None
    finally:
        _allowance.reset(token)


@cache
def compiled(source: str) -> Any:
    """A chat template, with the options, filters and functions that transformers gives it."""
    environment = Sandbox(
        {"tojson": _to_json}, trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, ext.loopcontrols]
    )
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
    return environment.template(source)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own escapes HTML and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


class _Generation(ext.Extension):
    """`{% generation %}` marks the assistant's part for training. Here it only opens a scope."""

    tags = {"generation"}

    def parse(self, parser: Any) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class Sandbox(sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["+", "*", "**", "%"])

    def __init__(self, filters: dict[str, Callable[..., Any]], **options: Any) -> None:
        super().__init__(**options)
        self.filters = {name: _guarded(name, each) for name, each in (self.filters | filters).items()}
        self.filters.update(_counted=_counted, _measured=_measured)
        del self.globals["lipsum"]  # it writes as much as it is asked to

    def template(self, source: str) -> Any:
        return self.from_string(_Instrument().visit(self.parse(source)).set_environment(self))

    def call(self, context: Any, function: Any, /, *arguments: Any, **options: Any) -> Any:
        owner = getattr(getattr(function, "__wrapped__", function), "__self__", None)  # Jinja wraps str.format
        if isinstance(owner, str | bytes | int):
            arguments = _checked_call(function.__name__, (owner, *arguments), options)[1:]
        elif isinstance(function, runtime.LoopContext):  # a recursive loop calls itself
            arguments = tuple(map(_counted, arguments))
        return _charged(super().call(context, function, *arguments, **options))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "%":
            _checked_call("format", (left, *(right if isinstance(right, tuple) else [right])), {})
        elif operator == "**" and isinstance(left, int) and isinstance(right, int):
            _require_bits(left.bit_length() * right)
        elif operator == "*":
            for repeated, times in ((left, right), (right, left)):
                if isinstance(repeated, Sized) and isinstance(times, int):
                    _require_size(_size(repeated) * times)
        return _charged(super().call_binop(context, operator, left, right))

    def concat(self, pieces: Iterable[str]) -> str:  # type: ignore[override]
        """Joins what a template, a macro or a block writes."""
        pieces = list(pieces)
        _require_size(sum(map(len, pieces)))
        return _charged("".join(pieces))


class _Instrument(visitor.NodeTransformer):
    """Passes through a filter of ours what the sandbox has no hook for: loops, `~`, and lists and dictionaries."""

    def generic_visit(self, node: nodes.Node, *_: Any, **__: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _filtered(node.iter, "_counted")
        is_target = isinstance(node, nodes.Tuple) and node.ctx != "load"
        if isinstance(node, nodes.Concat | nodes.List | nodes.Tuple | nodes.Dict) and not is_target:
            return _filtered(node, "_measured")
        return node


def _filtered(node: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _counted(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _spend(1)
        yield item


def _measured(value: Any) -> Any:
    _require_size(_size(value))
    return _charged(value)


def _guarded(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    skipped = int(hasattr(function, "jinja_pass_arg"))  # Jinja gives some filters its context first

    @wraps(function)
    def guarded(*arguments: Any, **options: Any) -> Any:
        checked = _checked_call(name, arguments[skipped:], options)
        return _charged(function(*arguments[:skipped], *checked, **options))

    return guarded


def _checked_call(name: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, ...]:
    """Refuses a call whose result would be too large, before it is made. The first argument is its subject."""
    subject, *rest = arguments
    numbers = [abs(each) for each in (*rest, *options.values()) if isinstance(each, int)]
    if name in ("center", "ljust", "rjust", "zfill", "batch", "slice", "to_bytes"):
        _require_size(max(numbers, default=0))
    elif name in ("indent", "expandtabs", "tojson") and max(numbers, default=0) > 8:
        _require_size(_size(subject) * max(numbers))
    elif name == "round":
        _require_bits(max(numbers, default=0))
    elif name == "format" and isinstance(subject, str) and _WIDE_FIELD.search(subject):
        raise RunawayError("it takes too much memory")
    elif name == "replace" and len(rest) > 1 and all(isinstance(each, str) for each in arguments[:3]):
        _require_size(subject.count(rest[0]) * len(rest[1]))
    elif name == "join" and rest:
        arguments = tuple(list(each) if isinstance(each, Iterator) else each for each in arguments)
        if all(isinstance(each, Sized) for each in arguments[:2]):
            _require_size(len(arguments[0]) * len(arguments[1]))
    return arguments


def _size(value: Any) -> int:
    """About as many characters as it has when it is written out."""
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple):
        _spend(len(value) // 10)
        return 2 + sum(map(_size, value))
    return len(value) if isinstance(value, str | bytes) else 1


def _charged(result: Any) -> Any:
    length = len(result) if isinstance(result, str | bytes | list | tuple) else 0
    _require_size(length)
    _require_bits(result.bit_length() if isinstance(result, int) else 0)
    _spend(1 + length // CHARACTERS_PER_STEP)
    return result


def _spend(steps: int) -> None:
    allowance = _allowance.get()
    allowance.steps -= steps
    if allowance.steps < 0:
        raise RunawayError("it runs for too long")


def _require_size(size: int) -> None:
    if size > _allowance.get().size:
        raise RunawayError("it takes too much memory")


def _require_bits(bits: int) -> None:
    if bits > MOST_BITS:
        raise RunawayError("it computes a number that is too large")
