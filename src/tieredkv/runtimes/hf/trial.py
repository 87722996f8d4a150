"""A quick comparison with the stock model, for a version of transformers that is newer than those tested."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor

from tieredkv.engine.memory import Memory
from tieredkv.errors import TieredKVError, UnsupportedError, UntestedVersionWarning
from tieredkv.policies.exact import Exact
from tieredkv.runtimes.hf.cache import TieredCache
from tieredkv.runtimes.hf.families import Architecture
from tieredkv.runtimes.hf.reading import evaluating
from tieredkv.runtimes.hf.versions import TESTED, cache_argument, decoder_of, input_device, is_untested

TOKENS = 24
# Of the typical token's hidden state. A wrong rotation, scale or mask moves it by several tenths.
TOLERANCE, ROUGH_TOLERANCE = 0.01, 0.12

_passed: set[tuple[str, str]] = set()


@contextmanager
def blaming_the_version() -> Iterator[None]:
    """Under an untested version, any fault in what we assume of transformers is a refusal in one line."""
    try:
        yield
    except Exception as error:
        if isinstance(error, TieredKVError) or not is_untested():
            raise
        first_line = str(error).strip().partition("\n")[0]
        raise _refusal(f"{type(error).__name__}: {first_line}") from error


def try_if_untested(model: Any, architecture: Architecture) -> None:
    """`model` must be attached. Warns, or raises UnsupportedError; a model that passes is not tried again."""
    version = transformers.__version__
    if not is_untested() or (version, architecture.weights) in _passed:
        return
    generator, count = torch.Generator().manual_seed(0), min(TOKENS, architecture.limit - 2)
    size = model.config.vocab_size
    ids = torch.randint(size // 50, size * 9 // 10 + 1, (1, count), generator=generator, device="cpu")
    try:
        with torch.no_grad(), evaluating(model):
            fault = _fault(model, architecture, ids.to(input_device(model)))
    except TieredKVError as error:  # such as the cache's own, when a pass goes round our attention
        raise _refusal(str(error)) from error
    if fault:
        raise _refusal(fault)
    _passed.add((version, architecture.weights))
    message = f"transformers {version} is newer than those tested ({TESTED}), but passed a quick check on this model"
    warnings.warn(message, UntestedVersionWarning, stacklevel=2)


def _fault(model: Any, architecture: Architecture, ids: Tensor) -> str | None:
    decoder, cache, count = (
        decoder_of(model),
        TieredCache(architecture, Memory(Exact(), architecture.shapes)),
        ids.shape[1],
    )
    stock = decoder(ids, use_cache=False).last_hidden_state.float()
    pieces = ids.tensor_split([count // 4, count // 4 + 1], 1)
    ours = torch.cat([decoder(piece, **cache_argument(model, cache)).last_hidden_state for piece in pieces], 1)
    if cache.tokens_seen != count:
        return "a forward pass leaves the memory out"
    error = ((ours - stock).norm(dim=-1) / stock.norm(dim=-1)).median().item()
    # Some stock attention functions leave out a soft cap.
    rough = getattr(model, "is_quantized", False) or getattr(model.config, "attn_logit_softcapping", None)
    rough = rough or stock.device.type != "meta" and torch.is_autocast_enabled(stock.device.type)
    if not error <= (ROUGH_TOLERANCE if rough or architecture.shapes[0].dtype.itemsize < 4 else TOLERANCE):
        return f"an exact memory differs from the stock model by {error:.0%}"
    if hasattr(model, "generate") and model.get_output_embeddings() is not None:
        longer = torch.cat([ids, ids[:, :1]], 1)
        options = {"max_new_tokens": 1, "do_sample": False, "num_beams": 1, "num_return_sequences": 1}
        model.generate(longer, attention_mask=torch.ones_like(longer), **options, **cache_argument(model, cache))
        if cache.tokens_seen != count + 1:
            return "generate skips tokens, or reads them twice"
    return None


def _refusal(fault: str) -> UnsupportedError:
    return UnsupportedError(
        f"tieredkv does not work with transformers {transformers.__version__} ({fault}): install one from {TESTED}"
    )
