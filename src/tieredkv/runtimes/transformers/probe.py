"""How each attention layer of a model works, read from the same tokens at position 0 and at positions far apart."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tieredkv.memory.architecture import MixerShape
from tieredkv.memory.layout import UNLIMITED, Rotary
from tieredkv.runtimes.transformers import mixers
from tieredkv.runtimes.transformers.observer import Call, Mask, Mismatch, Pass, after_each_layer, observe
from tieredkv.runtimes.transformers.routes import is_attention
from tieredkv.torch.rotary import rotate

TOKENS = 6
# Of a vector's length. Both passes compute the same numbers up to the rotation, so only its own rounding is left.
TOLERANCE, ROUGH_TOLERANCE = 0.002, 0.02

_SERVED = {"scaling", "softcap", "s_aux", "dropout", "is_causal", "sliding_window"}  # the mask has the window too
# A model hands these down to every layer, and attention makes no use of them.
_IDLE = {"position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep"}
_IDLE |= {"output_attentions", "output_hidden_states", "output_router_logits"}


@dataclass(frozen=True)
class Layer:
    index: int  # among all the decoder's layers
    heads: int  # KV heads
    group: int
    width: int
    window: int
    rotary: Rotary  # in a sequence as long as the probe's
    short_rotary: Rotary  # in a short one: LongRoPE has other frequencies there
    scales_queries: bool  # by a number that depends on their position


@dataclass(frozen=True)
class Probe:
    layers: tuple[Layer, ...]  # those that call attention, in order
    mixers: tuple[MixerShape, ...]  # a hybrid's
    learned_positions: bool


def probe(decoder: Any, length: int) -> Probe:
    """Of positions below `length`. Raises Mismatch, or whatever the model does."""
    ids = sample_ids(decoder, TOKENS)
    ids[-1] = ids[0]  # shows whether a token's place in the input matters
    positions = torch.logspace(0, 1, TOKENS, max(length - 1, 1), dtype=torch.float64, device="cpu").round().long()
    # Each layer gets the same input in both passes, even where a GPU's sums would send a token to another expert.
    hidden: dict[nn.Module, Tensor] = {}
    with after_each_layer(decoder, lambda layer, state: hidden.setdefault(layer, state).clone()):
        start, far = observe(decoder, ids, torch.zeros_like(positions)), observe(decoder, ids, positions)
    if not start.calls:
        raise Mismatch("no layer calls an attention function that can be replaced")
    for call in start.calls:
        _require_plain(call)
    indices = [call.module.layer_idx for call in start.calls]
    if indices != sorted(set(indices)):
        raise Mismatch("a layer calls attention more than once")
    first, mixing = start.calls[0], mixers.survey(decoder, indices)
    tolerance = ROUGH_TOLERANCE if far.frequencies else TOLERANCE  # without RoPE, even a faint signal is its positions
    if not mixing and indices[0] == 0 and _error(first.keys[:, :1], first.keys[:, -1:]) > tolerance:
        raise Mismatch("it counts positions itself, and ignores position_ids")
    learned = _error(first.values, far.calls[0].values) > TOLERANCE
    return Probe(
        tuple(_layer(number, start, far, positions, learned) for number in range(len(indices))),
        mixing,
        learned,
    )


def sample_ids(decoder: Any, count: int) -> Tensor:
    """Always the same, and away from both ends of the vocabulary, where the special tokens are."""
    size, generator = decoder.config.vocab_size, torch.Generator().manual_seed(0)
    return torch.randint(size // 50, size * 9 // 10 + 1, (count,), generator=generator, device="cpu")


def _require_plain(call: Call) -> None:
    given = {name for name, value in call.options.items() if value is not None}
    if unknown := given - _SERVED - _IDLE:
        raise Mismatch(f"its attention takes {', '.join(sorted(unknown))}, which the memory does not know")
    if not is_attention(call.module) or call.options.get("is_causal") is False:
        raise Mismatch("its attention is not marked as causal, or not with the number of its layer")
    if "scaling" not in given:
        raise Mismatch("its attention is given no scale")
    if call.keys.shape != call.values.shape:
        raise Mismatch("its keys and values differ in size")
    if call.keys.shape[1] != TOKENS:
        raise Mismatch("its attention has not one key for each token")


def _layer(number: int, start: Pass, far: Pass, positions: Tensor, learned: bool) -> Layer:
    before, after = start.calls[number], far.calls[number]
    index, (heads, _, width) = before.module.layer_idx, before.keys.shape
    window, rotary, short, scales = _window(before.mask), Rotary(), Rotary(), False
    if not learned:  # else the model is given true positions, and applies them itself
        tolerance = TOLERANCE if before.keys.dtype.itemsize >= 4 else ROUGH_TOLERANCE
        fitting = [name for name, each in far.frequencies.items() if 2 * len(each) <= width]
        choices = [(name, interleaved) for name in fitting for interleaved in (False, True)] + [("", False)]
        errors = [_error(_rotated(before.keys, _rotary(far, *each), positions), after.keys) for each in choices]
        if min(errors) > tolerance:
            raise Mismatch("its keys change with position, and not by a rotation that the memory knows")
        rotary, short = (_rotary(each, *choices[errors.index(min(errors))]) for each in (far, start))
        queries = _rotated(before.queries, rotary, positions)
        if scales := _error(queries, after.queries) > tolerance:
            gain = after.queries.float().norm(dim=(0, 2), keepdim=True) / queries.norm(dim=(0, 2), keepdim=True)
            if _error(queries * gain, after.queries) > tolerance:
                raise Mismatch("its queries change with position, and not as its keys do")
        if _error(before.values, after.values) > tolerance:
            raise Mismatch("its values change with position")
    return Layer(index, heads, len(before.queries) // heads, width, window, rotary, short, scales)


def _rotary(seen: Pass, buffer: str, interleaved: bool) -> Rotary:
    return Rotary(tuple(seen.frequencies[buffer].tolist()), interleaved) if buffer else Rotary()


def _rotated(vectors: Tensor, rotary: Rotary, positions: Tensor) -> Tensor:
    """With the model's float32 angles, which far out are not the exact ones."""
    angles = positions[:, None].float() * torch.tensor(rotary.frequencies, dtype=torch.float32, device="cpu")
    return rotate(rotary, vectors.float(), torch.stack([angles.cos(), angles.sin()], -2))


def _error(expected: Tensor, got: Tensor) -> float:
    """Of the worst token in [heads, tokens, width]. Numbers that overflowed are no evidence."""
    errors = (expected.float() - got.float()).norm(dim=(0, 2)) / got.float().norm(dim=(0, 2))
    return errors.nan_to_num(0).max().item()


def _window(mask: Mask | None) -> int:
    """The mask is asked about pairs of tokens at any distance, so a window need not fit in the probe."""
    if mask is None:
        raise Mismatch("it makes an attention mask of its own")
    window = mask.size or UNLIMITED
    edges = [1 << power for power in range(27)] + [mask.size or 0]
    marks = torch.tensor([edge + step for edge in edges for step in (-1, 0, 1)], device="cpu").clamp(min=0)
    queries, ages = torch.cartesian_prod(marks, torch.cat([marks, -marks])).unbind(1)
    queries, ages = queries[ages <= queries], ages[ages <= queries]
    first = torch.zeros_like(queries)
    allowed = mask.allows(first, first, queries, queries - ages).cpu()
    if allowed[ages < 0].any():
        raise Mismatch("its attention is not causal")
    if not torch.equal(allowed, (ages >= 0) & (ages < window)):
        raise Mismatch("its attention is in chunks, or has another mask that is neither causal nor a sliding window")
    return window
