"""A GGUF file's chat template, rendered to the text that transformers would give."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

from tieredkv.errors import UnsupportedError
from tieredkv.runtimes.gguf.vocabulary import named_tokens

_KEY = "tokenizer.chat_template"


class ChatTemplate:
    def __init__(self, values: Mapping[str, Any]) -> None:
        self._plain, self._for_tools = values.get(_KEY), values.get(f"{_KEY}.tool_use")
        named = named_tokens(values).items()
        self._tokens = {f"{role}_token": values["tokenizer.ggml.tokens"][index] for role, index in named}

    @property
    def named_tokens(self) -> list[str]:
        """Those that it can write as `bos_token`, `eos_token` and so on."""
        return list(self._tokens.values())

    def __bool__(self) -> bool:
        return bool(self._plain)

    def render(self, messages: Sequence[Mapping[str, Any]], tools: Sequence[Any] | None, /, **variables: Any) -> str:
        """The text, with the generation prompt. Raises whatever the template does."""
        if not (source := self._for_tools if tools is not None and self._for_tools else self._plain):
            raise UnsupportedError("the file has no chat template")
        from tieredkv.runtimes.gguf.sandbox import limited  # Jinja is slow to import, and plain text needs none of it

        # Through JSON, so that a template, which anyone may have written, gets no object with methods of its own.
        text = json.dumps([list(map(_tidied, messages)), tools], default=dict)
        messages, tools = json.loads(text)
        given = {"messages": messages, "tools": tools, "documents": None, "add_generation_prompt": True}
        with limited(len(text), len(messages) + len(tools or ())):
            return _compiled(source).render(self._tokens | variables | given)


def _tidied(message: Mapping[str, Any]) -> dict[str, Any]:
    """Templates expect a field to be missing rather than None, and know reasoning by two of its names."""
    fields = {key: value for key, value in message.items() if value is not None}
    for name in ("reasoning_content", "thinking", "reasoning"):
        if name in fields:
            return {"thinking": fields[name]} | fields | {"reasoning_content": fields[name]}
    return fields


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own escapes HTML and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@cache
def _compiled(source: str) -> Any:
    from jinja2 import TemplateError, ext, nodes

    from tieredkv.runtimes.gguf.sandbox import Sandbox

    class Generation(ext.Extension):
        """`{% generation %}` marks the assistant's part for training. Here it only opens a scope."""

        tags = {"generation"}

        def parse(self, parser: Any) -> nodes.Node:
            next(parser.stream)
            return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))

    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    environment = Sandbox(
        {"tojson": _to_json}, trim_blocks=True, lstrip_blocks=True, extensions=[Generation, ext.loopcontrols]
    )
    environment.globals.update(raise_exception=refuse, strftime_now=lambda form: datetime.now().strftime(form))
    return environment.template(source)
