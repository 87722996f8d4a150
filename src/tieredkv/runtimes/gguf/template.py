"""A GGUF file's chat template, rendered to the text that transformers would give."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tieredkv.errors import UnsupportedError
from tieredkv.runtimes.gguf.vocabulary import named_tokens

_KEY = "tokenizer.chat_template"


def stand_in(values: Mapping[str, Any]) -> str:
    """Our template for the file's family, or none. Ollama's files of these have no template, as it has its own code."""
    name = str(values.get("general.architecture"))
    if name not in ("gemma3", "gemma4", "gpt-oss"):
        return ""
    has_layer_embeddings = bool(values.get("gemma4.embedding_length_per_layer_input"))
    source = (Path(__file__).with_name("templates") / f"{name}.jinja").read_text("utf-8")
    return f"{{% set has_layer_embeddings = {has_layer_embeddings} %}}{source}"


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
        from tieredkv.runtimes.sandbox import compiled, limited  # Jinja is slow to import, and plain text needs none

        # Through JSON, so that a template, which anyone may have written, gets no object with methods of its own.
        text = json.dumps([list(map(_tidied, messages)), tools], default=dict)
        messages, tools = json.loads(text)
        given = {"messages": messages, "tools": tools, "documents": None, "add_generation_prompt": True}
        with limited(len(text), len(messages) + len(tools or ())):
            return compiled(source).render(self._tokens | variables | given)


def _tidied(message: Mapping[str, Any]) -> dict[str, Any]:
    """Templates expect a field to be missing rather than None, and know reasoning by two of its names."""
    fields = {key: value for key, value in message.items() if value is not None}
    for name in ("reasoning_content", "thinking", "reasoning"):
        if name in fields:
            return {"thinking": fields[name]} | fields | {"reasoning_content": fields[name]}
    return fields
