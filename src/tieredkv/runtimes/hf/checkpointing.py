"""Training mode, and gradient checkpointing, which runs each layer again after our pass has ended."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from tieredkv.runtimes.hf.versions import decoder_of

_FUNCTION = "_gradient_checkpointing_func"


@contextmanager
def rerun_within(decoder: Any, context: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
    """A layer that is checkpointed meanwhile runs within `context()`, both now and when it is run again."""

    def around(checkpoint: Callable[..., Any]) -> Callable[..., Any]:
        def call(layer: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            def run(*args: Any, **kwargs: Any) -> Any:
                with context():
                    return layer(*args, **kwargs)

            return checkpoint(run, *args, **kwargs)

        return call

    stock = {module: vars(module)[_FUNCTION] for module in decoder.modules() if _FUNCTION in vars(module)}
    try:
        for module, checkpoint in stock.items():
            vars(module)[_FUNCTION] = around(checkpoint)
        yield
    finally:
        for module, checkpoint in stock.items():
            vars(module)[_FUNCTION] = checkpoint


def enable_checkpointing(model: Any) -> None:
    renamed = hasattr(type(model), "activation_checkpointing_enable")
    (model.activation_checkpointing_enable if renamed else model.gradient_checkpointing_enable)()


@contextmanager
def training_without_dropout(model: Any) -> Iterator[None]:
    """Of a model in eval mode, only what makes a pass differentiable, and checkpointed, is set to train."""
    decoder = decoder_of(model)
    modules = [decoder, *(module for module in decoder.modules() if _FUNCTION in vars(module))]
    try:
        for module in modules:
            module.training = True
        yield
    finally:
        for module in modules:
            module.training = False
