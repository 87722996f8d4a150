"""In vLLM's front end: counts the tokens of a chat's instructions, and sends that count to the workers.

The count goes into the request's cache salt. vLLM carries the salt along wherever it rebuilds a prompt, as in beam
search, and its prefix cache never mixes two salts. That matters, since the number of pins decides a page's layout.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, wraps
from typing import Any

from vllm.renderers import BaseRenderer
from vllm.v1.engine.input_processor import InputProcessor

from tieredkv.runtimes.vllm.plugin import is_asked_for

_ROLES = ("system", "developer")
_MARK = "\ue000"  # a private-use character, which stands in for the text of every other message
_SALT = re.compile(r"tieredkv-([0-9]{1,9}):")
_ARGUMENT = "tieredkv_instruction_tokens"  # in the extra arguments of a request's sampling parameters
_HARMONY_USER = "<|start|>user<|message|>"


@cache
def install() -> None:
    """vLLM has no hook for this, so three methods are wrapped. An engine without the plugin is not affected."""
    BaseRenderer.render_chat = _counting(BaseRenderer.render_chat)
    BaseRenderer.render_chat_async = _counting_async(BaseRenderer.render_chat_async)
    InputProcessor.process_inputs = _sending(InputProcessor.process_inputs)


def instruction_tokens(request: Any) -> int:
    """The count, as a worker reads it from a new request. vLLM's own warm-up requests have none."""
    count = (request.sampling_params.extra_args or {}).get(_ARGUMENT)
    return count if isinstance(count, int) and count > 0 else 0


def _counting(usual: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(usual)
    def render_chat(renderer: Any, conversations: Any, chat_params: Any, tok_params: Any = None, **options: Any) -> Any:
        parsed, prompts = usual(renderer, conversations, chat_params, tok_params, **options)
        if is_asked_for(renderer.config):
            _, marked = usual(renderer, _marked(conversations), chat_params, _unlimited(renderer, tok_params))
            _add_counts(prompts, marked)
        return parsed, prompts

    return render_chat


def _counting_async(usual: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(usual)
    async def render_chat(
        renderer: Any, conversations: Any, chat_params: Any, tok_params: Any = None, **options: Any
    ) -> Any:
        parsed, prompts = await usual(renderer, conversations, chat_params, tok_params, **options)
        if is_asked_for(renderer.config):
            _, marked = await usual(renderer, _marked(conversations), chat_params, _unlimited(renderer, tok_params))
            _add_counts(prompts, marked)
        return parsed, prompts

    return render_chat


def _marked(conversations: Sequence[Sequence[Any]]) -> list[list[Any]]:
    """Copies that keep only the instructions' text. Rendered, each parts from its original at the first message.

    So this works for any template, even one that writes the system message or the tools inside the user's turn.
    """

    def marked(message: Any) -> Any:
        if message["role"] in _ROLES or not message.get("content"):
            return message
        return {**message, "content": _MARK}

    return [[marked(message) for message in conversation] for conversation in conversations]


def _unlimited(renderer: Any, tok_params: Any) -> Any:
    """A marked copy can be a few tokens longer than its original, and must not be refused or cut for that."""
    given = tok_params or renderer.default_chat_tok_params
    return replace(given, max_total_tokens=None, truncate_prompt_tokens=None, pad_prompt_tokens=None)


def _add_counts(prompts: Sequence[Any], marked: Sequence[Any]) -> None:
    for prompt, copy in zip(prompts, marked, strict=True):
        count = 0
        for ours, theirs in zip(prompt.get("prompt_token_ids") or (), copy["prompt_token_ids"], strict=False):
            if ours != theirs:
                break
            count += 1
        prompt["cache_salt"] = _salted(count, prompt.get("cache_salt"))


def _salted(count: int, salt: str | None) -> str:
    """The client's own salt stays, so that it still keeps its states apart from those of other clients."""
    return f"tieredkv-{count}:{salt or ''}"


def _sending(usual: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(usual)
    def process_inputs(processor: Any, *args: Any, **kwargs: Any) -> Any:
        request = usual(processor, *args, **kwargs)
        if is_asked_for(processor.vllm_config):
            if request.resumable:  # each part of a streamed input has its own count, and a layout cannot change
                request.cache_salt = _salted(0, request.cache_salt)
            elif processor.model_config.hf_config.model_type == "gpt_oss" and not _SALT.match(request.cache_salt or ""):
                request.cache_salt = _salted(_harmony_count(processor, request.prompt_token_ids), request.cache_salt)
            found, params = _SALT.match(request.cache_salt or ""), request.sampling_params
            params.extra_args = (params.extra_args or {}) | {_ARGUMENT: int(found[1]) if found else 0}
        return request

    return process_inputs


def _harmony_count(processor: Any, ids: list[int] | None) -> int:
    """vLLM's server renders gpt-oss's chats with the Harmony library, which opens a user's turn in one fixed way."""
    if not (ids and processor.tokenizer):
        return 0
    opener = processor.tokenizer.encode(_HARMONY_USER, add_special_tokens=False)
    for end in range(len(opener), len(ids) + 1):
        if ids[end - len(opener) : end] == opener:
            return end
    return 0
