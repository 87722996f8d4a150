"""The entry point. Every process of vLLM loads it, so it imports little, and does nothing unless it is asked for."""

from collections.abc import Callable
from functools import wraps
from typing import Any

OPTION = "tieredkv"  # in vLLM's additional config


def register() -> None:
    """vLLM calls no plugin while it makes its config, so the two methods that do that are wrapped."""
    from vllm.engine.arg_utils import EngineArgs

    for name in ("create_model_config", "create_engine_config"):
        setattr(EngineArgs, name, _if_asked_for(getattr(EngineArgs, name), name))


def is_asked_for(config: Any) -> bool:
    """`config` is vLLM's config, or the arguments that it is made from."""
    given = getattr(config, "additional_config", None)
    return isinstance(given, dict) and OPTION in given


def _if_asked_for(usual: Callable[..., Any], name: str) -> Callable[..., Any]:
    @wraps(usual)
    def create(arguments: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_asked_for(arguments):
            return usual(arguments, *args, **kwargs)
        from tieredkv.runtimes.vllm import config

        return getattr(config, name)(arguments, lambda: usual(arguments, *args, **kwargs))

    return create
