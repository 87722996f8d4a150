"""A few tokens through an exact memory and through the stock model, compared layer by layer."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from tieredkv.errors import UntestedVersionWarning
from tieredkv.memory.architecture import Architecture
from tieredkv.memory.memory import Memory
from tieredkv.memory.policies.window import Exact
from tieredkv.runtimes.transformers.cache import TieredCache
from tieredkv.runtimes.transformers.families import examining, probed, short_length
from tieredkv.runtimes.transformers.observer import Mismatch, after_each_layer
from tieredkv.runtimes.transformers.passes import predict
from tieredkv.runtimes.transformers.probe import sample_ids
from tieredkv.runtimes.transformers.versions import (
    TESTED,
    cache_argument,
    decoder_of,
    input_device,
    installed,
    is_untested,
    text_part,
)

PIECES = (4, 1, 1, 3)  # three tokens follow a cut, where any state that the memory does not carry is missed
EXCUSED = 2  # tokens in a layer: at a near-tie, rounding sends one to another expert
TOLERANCE, ROUGH_TOLERANCE = 0.005, 0.12  # of a token's hidden state
# The tests hold these to the stock model, so they go untried. That also lets through what depends on how the input is
# cut, such as activations that are quantised with one scale for all tokens, or a user's hook on the last token.
KNOWN = (
    *("llama", "mistral", "qwen2", "qwen3", "smollm3"),
    *("cohere", "gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox"),
    *("granite", "granitemoehybrid", "olmo2", "phi", "phi3"),
)

_passed: set[tuple[str, str]] = set()


def require_agreement(model: Any, architecture: Architecture) -> None:
    """`model` must be attached. Raises UnsupportedError; a model that passes is not tried again."""
    version = installed()
    is_known = model.config.model_type in KNOWN and not architecture.mixers and not is_untested()
    if is_known or (version, architecture.weights) in _passed:
        return
    ids = sample_ids(text_part(model), sum(PIECES))[None].to(input_device(model))
    cache = TieredCache(architecture, Memory(Exact(), architecture.shapes))
    with examining(model):
        _compare(model, cache, ids)
        if model.get_output_embeddings() is not None:
            _require_head(model, cache, ids)
    _passed.add((version, architecture.weights))
    if is_untested():
        newer = f"transformers {version} is newer than those tested ({TESTED})"
        warnings.warn(f"{newer}, but passed a quick check on this model", UntestedVersionWarning, stacklevel=2)


def _compare(model: Any, cache: TieredCache, ids: Tensor) -> None:
    """Each layer goes on from the stock model's hidden state, so rounding does not build up with depth."""
    decoder, stock = decoder_of(model), {}
    errors: dict[nn.Module, list[float]] = {}  # of each token

    def record(layer: nn.Module, hidden: Tensor) -> Tensor:
        stock[layer], errors[layer] = hidden.clone(), []
        return hidden

    def correct(layer: nn.Module, hidden: Tensor) -> Tensor:
        whole = stock[layer]
        axis = next(axis for axis in range(whole.dim()) if whole.shape[axis] != hidden.shape[axis])
        expected = whole.narrow(axis, len(errors[layer]), hidden.shape[axis])
        ours, theirs = (each.float().movedim(axis, 0).flatten(1) for each in (hidden, expected))
        is_telling = theirs.isfinite().all(1) & theirs.any(1)
        error = ((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).nan_to_num(torch.inf)
        errors[layer] += error.where(is_telling, 0).tolist()
        return expected.clone(memory_format=torch.contiguous_format)

    first = _first_position(model, cache.architecture)  # at 0 the model counts for itself, and RoBERTa's starts at 2
    positions = first + torch.arange(ids.shape[1], device=ids.device)[None] if first else None
    with after_each_layer(model, record):
        record(decoder, decoder(ids, position_ids=positions, use_cache=False).last_hidden_state)
    with after_each_layer(model, correct):
        for piece in ids.split(PIECES, 1):
            correct(decoder, decoder(piece, **cache_argument(model, cache)).last_hidden_state)
    if cache.tokens_seen != ids.shape[1]:
        raise Mismatch("a forward pass leaves the memory out")
    error = max(sorted(each)[-1 - EXCUSED] for each in errors.values())
    if error > (ROUGH_TOLERANCE if _is_rough(model, cache.architecture) else TOLERANCE):
        raise Mismatch(f"an exact memory differs from the stock model by {error:.0%}")


def _first_position(model: Any, architecture: Architecture) -> int:
    """The stock model takes LongRoPE's long factors only past its short length."""
    pairs = zip(architecture.shapes, probed(model).layers, strict=True)
    return (short_length(model.config) or 0) * any(shape.rotary != layer.short_rotary for shape, layer in pairs)


def _is_rough(model: Any, architecture: Architecture) -> bool:
    # Some stock attention functions leave out a soft cap.
    is_capped = getattr(text_part(model).config, "attn_logit_softcapping", None)
    is_narrow = architecture.shapes[0].dtype.itemsize < 4 or torch.is_autocast_enabled(input_device(model).type)
    backend: Any = torch.backends.mkldnn if input_device(model).type == "cpu" else torch.backends.cuda
    is_narrow |= backend.matmul.fp32_precision in ("tf32", "bf16")
    return bool(is_capped or is_narrow or getattr(model, "is_quantized", False))


def _require_head(model: Any, cache: TieredCache, ids: Tensor) -> None:
    if is_untested() and hasattr(model, "generate"):
        longer = torch.cat([ids, ids[:, :1]], 1)
        options = {"max_new_tokens": 1, "do_sample": False, "num_beams": 1, "num_return_sequences": 1}
        model.generate(longer, attention_mask=torch.ones_like(longer), **options, **cache_argument(model, cache))
        if cache.tokens_seen != longer.shape[1]:
            raise Mismatch("generate skips tokens, or reads them twice")
    seen = cache.tokens_seen
    if len(predict(model, ids[:, :2], cache, [2])) != 1 or cache.tokens_seen != seen + 2:
        raise Mismatch("its language-model head does not hand on the cache, or ignores logits_to_keep")
