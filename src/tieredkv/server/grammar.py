"""Holding an answer to a JSON schema, with llguidance."""

import json
from collections.abc import Callable, Sequence
from copy import copy
from typing import Any, Self

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray
from tokenizers import Tokenizer

from tieredkv.errors import InputError
from tieredkv.server import grammar_check
from tieredkv.server.depth import require_shallow
from tieredkv.session.tools import ToolSyntax
from tieredkv.vocabulary import without_limits

# One way to space JSON, or a small model can write blanks for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
Encode = Callable[[str], Sequence[int]]  # from markup to its tokens


class Grammar:
    """The state of one answer within a grammar."""

    def __init__(self, vocabulary: Any, lark: str) -> None:
        if not grammar_check.survives(lark):
            most = f"{grammar_check.SECONDS} second, {grammar_check.MEMORY_MIB} MiB or the stack"
            raise InputError(f"the schema cannot be enforced: it is too complex to compile within {most}")
        self._vocabulary, self._matcher = vocabulary, LLMatcher(vocabulary, lark, log_level=0)
        self._is_shared = False
        self._require_sound()

    def fork(self) -> Self:
        """The copy is put off until it is used, so a choice that waits takes no memory."""
        self._is_shared = True
        return copy(self)

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped()

    def forbidden(self) -> NDArray[np.bool_]:
        allowed = np.frombuffer(self._own().compute_logit_bias(), np.uint8)
        self._require_sound()
        return allowed == 0

    def take(self, token: int) -> None:
        self._own().consume_token(token)
        self._require_sound()

    def take_text(self, text: str) -> bool:
        """Whether it can begin so. If not, it is as it was."""
        tokens = self._vocabulary.tokenize_str(text)
        return self._own().validate_tokens(tokens) == len(tokens) and self._matcher.consume_tokens(tokens)

    def _own(self) -> LLMatcher:
        if self._is_shared:
            self._matcher, self._is_shared = self._matcher.deep_copy(), False
        return self._matcher

    def _require_sound(self) -> None:
        if self._matcher.is_error():
            raise InputError(f"the schema cannot be enforced: {self._matcher.get_error().splitlines()[0]}")


class Grammars:
    def __init__(self, vocabulary: Tokenizer, size: int, stops: list[int]) -> None:
        plain = without_limits(vocabulary)
        self._vocabulary = LLTokenizer(plain.to_str(), max(size, plain.get_vocab_size()), stops or None)

    def spelling(self, token: int) -> bytes:
        """Unlike its text, this tells the parts of a character apart."""
        return self._vocabulary.decode_bytes([token])

    def of_schema(self, schema: dict[str, Any], strict: bool) -> Grammar:
        """Unless `strict`, a keyword that cannot be enforced is passed over."""
        return Grammar(self._vocabulary, f"start: {_rule(schema, lenient=not strict)}")

    def of_call(
        self, functions: Sequence[dict[str, Any]], syntax: ToolSyntax, opener: str | None, encode: Encode
    ) -> Grammar:
        """A call of one of `functions`, from `opener` on. With None, from just after the syntax's trigger."""

        def markup(text: str) -> str:
            return " ".join(f"<[{token}]>" for token in encode(text))

        calls, rules = [], []
        for index, function in enumerate(functions):
            schema = _closed({"type": "object"} | function.get("parameters", {}))
            head, separator, tail = syntax.head(function["name"])
            calls.append(f"{json.dumps(head)} {markup(separator)} arguments{index} {json.dumps(tail) * bool(tail)}")
            rules.append(f"arguments{index}: {_rule(schema, lenient=not function.get('strict'))}")
        opening = r"/[ \n\[]{0,3}/" if opener is None else markup(opener)
        return Grammar(self._vocabulary, "\n".join([f"start: {opening} ({' | '.join(calls)})", *rules]))


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """If it allows other fields only by saying nothing, it allows none: a small model would invent some."""
    required, properties = schema.get("required", []), schema.get("properties", {})
    if not (isinstance(properties, dict) and isinstance(required, list) and all(isinstance(x, str) for x in required)):
        raise InputError("in a schema, properties must be an object and required a list of names")
    if "object" not in (kinds if isinstance(kinds := schema["type"], list) else [kinds]):
        raise InputError("the parameters of a function must have the type object")
    schema = schema | {"type": "object"}
    is_plain = schema.keys() <= {"type", "properties", "required", "title", "description", "$defs"}
    return schema | {"additionalProperties": False} if is_plain and set(required) <= properties.keys() else schema


def _rule(schema: dict[str, Any], lenient: bool) -> str:
    require_shallow(schema)
    return "%json " + json.dumps(schema | {"x-guidance": _SPACING | {"lenient": lenient}})
