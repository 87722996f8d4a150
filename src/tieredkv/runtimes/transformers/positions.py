"""True positions for an attention module that scales its queries by them, as Ministral 3's does."""

from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from tieredkv.errors import UnsupportedError
from tieredkv.runtimes.transformers.steps import Step
from tieredkv.runtimes.transformers.wrapper import Wrapper

NOT_COMPILED = "this model's step cannot be compiled: it scales its queries by their position"

# Gradient checkpointing runs a layer again after its step has moved the rows on.
_POSITIONS: WeakKeyDictionary[Step, Tensor] = WeakKeyDictionary()


class TruePositions(Wrapper):
    """The rotation is made outside the module, and stays that of position 0. The scale stops at the trained length."""

    method = "forward"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (step := kwargs.get("tieredkv_step")) is not None:
            if not isinstance(step, Step):
                raise UnsupportedError(NOT_COMPILED)
            if step not in _POSITIONS:
                _POSITIONS[step] = step.positions().clamp(max=step.batch.shapes[0].trained_length - 1)
            kwargs["position_ids"] = _POSITIONS[step].to(kwargs["position_ids"].device)
        return self.__wrapped__(*args, **kwargs)
