"""What transformers offers for writing a chat, and for reading a model's calls of tools."""

import inspect
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from tieredkv.runtimes.base import CallParser, Message


def render(tokenizer: Any, messages: Sequence[Message], tools: Sequence[Any] | None, variables: Mapping) -> str:
    # The method takes its own options in the same way as variables, and `chat_template` would run a client's code.
    if variables and (own := variables.keys() & inspect.signature(tokenizer.apply_chat_template).parameters.keys()):
        raise ValueError(f"{min(own)} is not a variable of the template")
    if tokenizer.chat_template:
        _require_an_end(tokenizer.get_chat_template(None, tools), tuple(each["role"] for each in messages[:3]))
    return tokenizer.apply_chat_template(messages, tools, tokenize=False, add_generation_prompt=True, **variables)


@lru_cache(maxsize=256)
def _require_an_end(source: str, roles: tuple[str, ...]) -> None:
    """transformers sets a template no limits, so it first writes a short chat within ours."""
    from tieredkv.runtimes.sandbox import RunawayError, compiled, limited  # Jinja is slow to import

    messages = [{"role": role, "content": "Hello"} for role in roles]
    try:
        with limited(0, 0):
            compiled(source).render(
                messages=messages, tools=None, add_generation_prompt=True, bos_token="", eos_token=""
            )
    except RunawayError:
        raise
    except Exception:  # whether it takes the real messages is for transformers to say
        return


def call_parser(tokenizer: Any, config: Any) -> CallParser | None:
    """By the tokenizer's response template, or else by the one that `transformers serve` has for the family."""
    from transformers.cli.serving.utils import get_response_template  # slow to import
    from transformers.utils.chat_parsing import parse_response

    if not (template := get_response_template(tokenizer, config)):
        return None

    def parse(text: str, tools: Sequence[Any]) -> list[tuple[str, Any]]:
        try:
            calls = parse_response(text, template, prefix="", tools=list(tools))["tool_calls"]
            return [(call["function"]["name"], call["function"]["arguments"]) for call in calls]
        except (LookupError, RecursionError, SyntaxError, TypeError, ValueError):
            return []

    return parse
