"""The caches that kvpress's presses and transformers' quantisation leave of a text. It runs in .venv-peers."""

import copy
from contextlib import nullcontext
from dataclasses import dataclass, field
from unittest.mock import patch

import kvpress
import torch
import torch.nn.functional as F
from datasets import Dataset
from hqq.core.quantize import Quantizer
from kvpress.presses import duo_attention_press
from transformers import AutoModelForCausalLM, Cache, DynamicCache, QuantizedCache

PIECE = 32
SIZE = 2  # bytes that an unquantised number is counted as
GROUP = 64  # numbers that share a scale and a zero
DUO, HQQ, ZIPS = "DuoAttention", "HQQ", ("KVzip", "KVzip+")


class ExpectedAttention(kvpress.ExpectedAttentionPress):
    """kvpress takes the length of the latest piece for the position, which is right only in a prefill."""

    position = 0

    def apply_avg_rope(self, module, mu, cov, q_len):
        return super().apply_avg_rope(module, mu, cov, self.position)


STREAMING = {
    "SnapKV": lambda: kvpress.SnapKVPress(window_size=PIECE // 2),
    "TOVA": kvpress.TOVAPress,
    "KeyDiff": kvpress.KeyDiffPress,
    "ExpectedAttention": ExpectedAttention,
}
WHOLE_TEXT = {
    "SnapKV": kvpress.SnapKVPress,
    "KeyDiff": kvpress.KeyDiffPress,
    "ExpectedAttention": kvpress.ExpectedAttentionPress,
    "AdaKV with ExpectedAttention": lambda ratio: kvpress.AdaKVPress(kvpress.ExpectedAttentionPress(ratio)),
}
NAMES = [*(STREAMING | WHOLE_TEXT), DUO, *ZIPS, HQQ]


@dataclass(frozen=True)
class Peer:
    name: str
    budget: int  # its bytes are those of this many unquantised tokens; 0 for HQQ, which keeps all
    bits: int  # 0 for unquantised

    @property
    def title(self):
        if self.name == HQQ:
            return f"transformers HQQ:{self.bits} bits"
        return f"kvpress {self.name}:{self.budget}" + f", {self.bits} bits" * bool(self.bits)

    @property
    def streams(self):
        return self.name in (*STREAMING, DUO, HQQ)

    @property
    def takes_whole_text(self):
        return self.name in (*WHOLE_TEXT, DUO, *ZIPS, HQQ)

    @property
    def tokens(self):
        return int(self.budget * SIZE / (self.bits / 8 + 2 * SIZE / GROUP)) if self.bits else self.budget

    def nbytes(self, model, cache):
        if self.name != HQQ:
            heads = model.config.num_hidden_layers * model.config.num_key_value_heads
            return self.budget * heads * 2 * modules(model)[0].head_dim * SIZE
        parts = [(each.keys, each.values, *each._quantized_keys, *each._quantized_values) for each in cache.layers]
        flat = [each for layer in parts for part in layer for each in (part.values() if type(part) is dict else [part])]
        return sum(each.numel() * min(SIZE, each.itemsize) for each in flat if torch.is_tensor(each))


@dataclass
class Trimmed:
    cache: object
    seen: int = 0  # tokens of text
    dropped: dict = field(default_factory=dict)  # by layer, [kv heads, tokens]: the keys that count as freed


def modules(model):
    return [layer.self_attn for layer in model.model.layers]


@torch.no_grad()
def load(name):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    Cache.has_previous_state = True  # granitemoehybrid asks, though it has no recurrent layer
    for module in modules(model):
        # The presses take the usual scaling for granted, so another goes into the queries. Granite's is exact there.
        if (factor := module.scaling * module.head_dim**0.5) != 1:
            for parameter in module.q_proj.parameters():
                parameter *= factor
            module.scaling = module.head_dim**-0.5
    return model


def read(model, trimmed, rows, keep=0):
    """Logits of `rows` laid end to end. Each follows the text, and sees none of the others."""
    positions = torch.cat([trimmed.seen + torch.arange(len(row)) for row in rows])
    own = torch.block_diag(*(torch.ones(len(row), len(row)).tril() for row in rows)).bool()

    def mask(module, args, kwargs):
        """kvpress hides a key by searching for one that no query likes, and that search can fail."""
        held = trimmed.cache.get_seq_length(module.layer_idx)
        visible = F.pad(own, (held, 0), value=True)[None]
        if (dropped := trimmed.dropped.get(module.layer_idx)) is not None:
            dropped = F.pad(dropped, (0, visible.shape[2] - dropped.shape[1]))
            visible = visible & ~dropped.repeat_interleave(module.num_key_value_groups, 0)[:, None]
        return args, kwargs | {"attention_mask": visible[None]}

    needs_mask = len(rows) > 1 or trimmed.dropped
    hooks = [module.register_forward_pre_hook(mask, with_kwargs=True) for module in modules(model) if needs_mask]
    ids = torch.tensor([[token for row in rows for token in row]])
    logits = model(ids, position_ids=positions[None], past_key_values=trimmed.cache, logits_to_keep=keep).logits[0]
    for hook in hooks:
        hook.remove()
    return logits


def extend(model, trimmed, ids, keep=1):
    logits = read(model, trimmed, [ids], keep)
    trimmed.seen += len(ids)
    return logits


def fork(trimmed):
    cache = copy.copy(trimmed.cache)
    cache.layers = [*map(copy.copy, cache.layers)]  # a layer replaces its tensors, and never writes to them
    return Trimmed(cache, trimmed.seen, trimmed.dropped)


def rounded(keys, values, bits):
    """Through HQQ and back: keys by channel within a head, and values by token. Each is [1, heads, tokens, width]."""

    def by_last(tensor):
        count = tensor.shape[-1]
        padded = torch.cat([tensor, tensor[..., -1:].expand(*tensor.shape[:-1], -count % GROUP)], -1)
        options = {"nbits": bits, "group_size": GROUP, "axis": 1, "bitpack": False, "device": "cpu"}
        codes, meta = Quantizer.quantize(padded.float().contiguous(), **options)
        zero, scale = (meta[key].half().float() for key in ("zero", "scale"))
        return ((codes - zero) * scale).view(padded.shape)[..., :count].to(tensor.dtype)

    return (by_last(keys.mT).mT.contiguous(), by_last(values)) if bits else (keys, values)


def quantised(model, bits):
    return QuantizedCache("hqq", model.config, nbits=bits, axis_key=0, axis_value=1, residual_length=128)


def duo_scores(model, texts):
    """kvpress's scores for heads, [layers, kv heads]. It would take its texts from BookSum."""
    with patch.object(duo_attention_press, "load_dataset", lambda *_, **__: Dataset.from_dict({"chapter": texts})):
        return torch.from_numpy(duo_attention_press.duo_attention_on_the_fly(model, num_samples=len(texts)))


def duo_dropped(scores, tokens, length, seen):
    """After `seen` of `length` tokens. The best heads keep all, and the others sinks and a window.

    kvpress's 128 sinks and 256 latest would take most or all of a small budget, so those get a quarter of it, and
    whatever is too little for another whole head.
    """
    heads, least = scores.numel(), min(128 + 256, tokens // 4)
    if tokens >= length:
        return {}
    whole = heads * (tokens - least) // (length - least)
    size = (heads * tokens - whole * length) // (heads - whole)
    sinks, at = 128 if size >= 128 + 256 else min(4, size), torch.arange(seen)
    slides = scores.flatten().argsort(descending=True).argsort().view_as(scores) >= whole
    return dict(enumerate(slides[..., None] & (at >= sinks) & (at < seen - (size - sinks))))


def stream(model, peer, ids, piece, duo, scored=0):
    """Read `ids` in pieces, trimming after each -> the cache, and the logits of the last `scored` tokens.

    A token is quantised once, with its piece, where kvpress would quantise all again at each trim.
    `peer` None keeps all.
    """
    name, bits = (peer.name, peer.bits) if peer else (None, 0)
    trimmed, logits = Trimmed(quantised(model, bits) if name == HQQ else DynamicCache()), []
    press = kvpress.DecodingPress(STREAMING[name](), 1, peer.tokens) if name in STREAMING else None
    piece = -(-piece // GROUP) * GROUP if bits else piece

    def quantise(module, args, kwargs, output):
        layer, count = trimmed.cache.layers[module.layer_idx], output[0].shape[1]
        latest = layer.keys[:, :, -count:], layer.values[:, :, -count:]
        for held, rough in zip(latest, rounded(*latest, bits), strict=True):
            held.copy_(rough)

    hooks = [each.register_forward_hook(quantise, with_kwargs=True) for each in modules(model) if bits and name != HQQ]
    ends = range(piece + len(ids) % piece, len(ids), piece)  # SnapKV cannot take a short last piece
    with press(model) if press else nullcontext():
        for end in (*ends, len(ids)):
            if press:
                press.base_press.position = end
            wanted = min(end - trimmed.seen, end - (len(ids) - scored))
            got = extend(model, trimmed, ids[trimmed.seen : end], max(1, wanted))
            logits += [got] * (wanted > 0)
            if name == DUO:
                trimmed.dropped = duo_dropped(duo, peer.tokens, len(ids), end)
    for hook in hooks:
        hook.remove()
    return trimmed, torch.cat(logits) if logits else None


def _take_dropped(module, keys):
    """What a press has masked, which kvpress keeps on the attention module."""
    indices, module.masked_key_indices = getattr(module, "masked_key_indices", None), None
    if indices is None:
        return {}
    dropped = torch.zeros(keys.shape[:3], dtype=torch.bool)
    dropped[indices] = True
    return {module.layer_idx: dropped[0]}


@dataclass
class Many(kvpress.BasePress):
    """Lets several presses share one pass: a press that runs after each layer changes nothing within the pass."""

    presses: dict
    trimmed: dict

    def compress(self, module, hidden_states, keys, values, attentions, kwargs):
        for peer, press in self.presses.items():
            pair = press.compress(module, hidden_states, keys, values, attentions, kwargs)
            self.trimmed[peer].cache.update(*rounded(*pair, peer.bits), module.layer_idx)
            self.trimmed[peer].dropped |= _take_dropped(module, keys)
        return keys, values


class ManyZips(kvpress.KVzipPress):
    """Scores once, and trims to each of `ratios`."""

    def compress_post(self, model):
        for peer, ratio in self.ratios.items():
            self.compression_ratio = ratio
            super().compress_post(model)
            for module, layer in zip(modules(model), self._cache.layers, strict=True):
                self.trimmed[peer].dropped |= _take_dropped(module, layer.keys)


def trim_every_way(model, peers, ids, duo):
    """Each peer's cache, when it has seen all of `ids` at once, and under None the full cache."""
    ratios = {peer: max(0, 1 - peer.tokens / len(ids)) for peer in peers}
    presses = {peer: WHOLE_TEXT[peer.name](ratios[peer]) for peer in peers if peer.name in WHOLE_TEXT}
    trimmed, whole = {peer: Trimmed(DynamicCache(), len(ids)) for peer in peers}, Trimmed(DynamicCache())
    with Many(presses, trimmed)(model):
        extend(model, whole, ids)
    for name in {peer.name for peer in peers} & {*ZIPS}:
        zips = ManyZips(compression_ratio=0.5, kvzip_plus_normalization=name.endswith("+"))
        zips.ratios, zips.trimmed = {peer: ratios[peer] for peer in peers if peer.name == name}, trimmed
        with zips(model):  # it scores on leaving
            zips._context_ids, zips._cache = torch.tensor([ids]), fork(whole).cache
            zips.prefix_length = 0  # it would drop as many tokens unscored as a chat template opens with
    pairs = {}
    for peer in (peer for peer in peers if peer not in presses):
        if peer.name == DUO:
            trimmed[peer].dropped = duo_dropped(duo, peer.tokens, len(ids), len(ids))
        elif peer.name == HQQ:
            trimmed[peer].cache = quantised(model, peer.bits)
        if (bits := 0 if peer.name == HQQ else peer.bits) not in pairs:
            pairs[bits] = [rounded(layer.keys, layer.values, bits) for layer in whole.cache.layers]
        for index, pair in enumerate(pairs[bits]):
            trimmed[peer].cache.update(*pair, index)
    return trimmed | {None: whole}
