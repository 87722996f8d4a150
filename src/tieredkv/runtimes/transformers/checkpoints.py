"""Training mode, and gradient checkpointing."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tieredkv.runtimes.transformers.routes import CHECKPOINT
from tieredkv.runtimes.transformers.versions import decoder_of


def enable_checkpointing(model: Any) -> None:
    renamed = hasattr(type(model), "activation_checkpointing_enable")
    (model.activation_checkpointing_enable if renamed else model.gradient_checkpointing_enable)()


@contextmanager
def training_without_dropout(model: Any) -> Iterator[None]:
    """Of a model in eval mode, only what makes a pass differentiable, and checkpointed, is set to train."""
    decoder = decoder_of(model)
    modules = [decoder, *(module for module in decoder.modules() if CHECKPOINT in vars(module))]
    try:
        for module in modules:
            module.training = True
        yield
    finally:
        for module in modules:
            module.training = False
