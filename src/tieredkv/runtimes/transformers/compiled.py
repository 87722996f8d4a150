"""A model's whole step for one token, as one compiled graph."""

from collections.abc import Callable
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx
from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException

from tieredkv.errors import InputError, StateError, UnsupportedError
from tieredkv.runtimes.transformers.cache import TieredCache
from tieredkv.runtimes.transformers.calibration import calibrate_for
from tieredkv.runtimes.transformers.forward import Forward
from tieredkv.runtimes.transformers.graph import optimise
from tieredkv.runtimes.transformers.positions import NOT_COMPILED, TruePositions
from tieredkv.runtimes.transformers.versions import cache_argument, decoder_of, input_device

_COMPILED: WeakKeyDictionary[Any, Callable[..., Tensor]] = WeakKeyDictionary()  # by model


class CompiledStep:
    """Reads one token a row. A model compiles once for one row and once for more, whatever the cache or position."""

    def __init__(self, model: Any) -> None:
        self.model, self._decoder = model, decoder_of(model)
        (self._keyword,) = cache_argument(model, None)
        if model.get_output_embeddings() is None:
            raise UnsupportedError(f"a compiled step needs a language-model head, and {type(model).__name__} has none")
        if any(each.is_meta for each in model.parameters()):
            raise UnsupportedError("a model with offloaded weights cannot be compiled")

    def __call__(self, ids: Tensor, cache: TieredCache) -> Tensor:
        """ids [rows, 1] -> logits [rows, vocabulary]."""
        if not isinstance(cache, TieredCache):
            raise InputError(f"a compiled step needs a cache from tieredkv.attach, not {type(cache).__name__}")
        if ids.dim() != 2 or ids.shape[1] != 1 or not len(ids) or ids.is_floating_point():
            raise InputError(f"a compiled step reads ids [rows, 1] as whole numbers, not {ids.dtype} {list(ids.shape)}")
        forward = vars(self._decoder).get("forward")
        if not isinstance(forward, Forward):
            raise StateError("a compiled step needs an attached model: call tieredkv.attach(model) first")
        forward.require_own(cache)
        if cache.architecture.mixers:
            raise UnsupportedError("a hybrid's step cannot be compiled: its recurrent layers run row by row")
        if cache.architecture.limit_reason and not cache.architecture.learned_positions:
            raise UnsupportedError(f"this model's step cannot be compiled: {cache.architecture.limit_reason}")
        calibrate_for(self.model, cache, 1)  # outside the graph
        if self.model not in _COMPILED:
            if any(isinstance(vars(each).get("forward"), TruePositions) for each in self._decoder.modules()):
                raise UnsupportedError(NOT_COMPILED)
            # torch keeps only a few graphs for each code object, so each model gets its own.
            own = FunctionType(_step.__code__.replace(), globals())
            _COMPILED[self.model] = torch.compile(own, fullgraph=True, dynamic=False, backend=_backend)

        # Anything that differs between two calls, even a stride or inference mode, would be compiled for again.
        with torch.inference_mode(False), torch.no_grad():
            ids = torch.empty(ids.shape, dtype=torch.long, device=input_device(self.model)).copy_(ids)
            if len(ids) > 1:
                torch._dynamo.mark_dynamic(ids, 0)
            if ids.is_cpu:
                self._require_known(ids)
            else:
                torch.compiler.cudagraph_mark_step_begin()
            try:
                logits = _COMPILED[self.model](self.model, ids, {self._keyword: cache})
            except (TorchDynamoException, FailOnRecompileLimitHit) as error:
                cause = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]
                raise UnsupportedError(f"this model's step cannot be compiled here: {cause}") from error
        return logits if logits.is_cpu else logits.clone()  # a CUDA graph writes over its last output

    def _require_known(self, ids: Tensor) -> None:
        """An index that is out of range inside a threaded loop of compiled code would end the process."""
        known, given = self.model.get_input_embeddings().weight.shape[0], ids.numpy()
        if given.min() < 0 or given.max() >= known:
            raise InputError(f"the model has ids from 0 to {known - 1}, and was given {given.min()} to {given.max()}")


def _step(model: Any, ids: Tensor, cache: dict[str, TieredCache]) -> Tensor:
    return model(ids, use_cache=True, logits_to_keep=1, return_dict=True, **cache).logits[:, -1]


def _backend(module: fx.GraphModule, inputs: list[Any]) -> Any:
    optimise(module)
    on_gpu = any(isinstance(each, Tensor) and each.is_cuda for each in inputs)
    options = {
        "size_asserts": False,
        "alignment_asserts": False,
        "triton.cudagraphs": on_gpu,
        "graph_partition": on_gpu,
    }
    return torch._inductor.compile(module, inputs, options)
