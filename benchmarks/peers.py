"""kvpress and transformers' quantised cache, on the tokens that `per_byte.py --task` saved. It runs in .venv-peers.

Each peer gets the benefit of the doubt. For KL a press trims the cache to the budget after every 32 tokens, so it holds
32 more. For recall it sees the whole text at once, in a cache of any size, before it trims. Presses that only mask
keys are counted as if they had freed them.
"""

import argparse
import copy
import json
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import kvpress
import records
import torch
import torch.nn.functional as F
from products import widen_products
from transformers import AutoModelForCausalLM, DynamicCache, QuantizedCache

PIECE = 32
GROUP = 64  # the quantised cache's; in whole groups of tokens its keys are quantised channel by channel
STREAMING = {
    "SnapKV": lambda: kvpress.SnapKVPress(window_size=PIECE // 2),
    "TOVA": kvpress.TOVAPress,
    "KeyDiff": kvpress.KeyDiffPress,
    "ExpectedAttention": kvpress.ExpectedAttentionPress,
}
WHOLE_TEXT = {
    "SnapKV": kvpress.SnapKVPress,
    "KeyDiff": kvpress.KeyDiffPress,
    "AdaKV with ExpectedAttention": lambda ratio: kvpress.AdaKVPress(kvpress.ExpectedAttentionPress(ratio)),
}


@dataclass
class Trimmed:
    cache: object
    masks: dict = field(default_factory=dict)  # kvpress keeps these on the attention modules


@dataclass
class Many(kvpress.BasePress):
    """Lets several presses share one pass: a press that runs after each layer changes nothing within the pass."""

    presses: dict
    trimmed: dict

    def compress(self, module, hidden_states, keys, values, attentions, kwargs):
        for name, press in self.presses.items():
            kept = self.trimmed.setdefault(name, Trimmed(DynamicCache()))
            pair = press.compress(module, hidden_states, keys, values, attentions, kwargs)
            kept.cache.update(*pair, module.layer_idx)
            kept.masks[module], module.masked_key_indices = module.masked_key_indices, None
        return keys, values


class ManyZips(kvpress.KVzipPress):
    """Scores once, and trims to each of `ratios`."""

    def compress_post(self, model):
        for name, ratio in self.ratios.items():
            self.compression_ratio = ratio
            super().compress_post(model)
            modules = [layer.self_attn for layer in model.model.layers]
            self.trimmed[name] = Trimmed(self._cache, {module: module.masked_key_indices for module in modules})


def read(model, ids, start, cache, keep=0):
    positions = torch.arange(start, start + len(ids))[None]
    return model(torch.tensor([ids]), position_ids=positions, past_key_values=cache, logits_to_keep=keep).logits[0]


def second_half(model, ids, cache, press=None, piece=PIECE):
    """Log-probabilities after each token of the second half."""
    half = len(ids) // 2
    with press(model) if press else nullcontext():
        for start in range(0, half, piece):
            read(model, ids[start : min(half, start + piece)], start, cache, keep=1)
        logits = [read(model, ids[start : start + piece], start, cache) for start in range(half, len(ids), piece)]
    return torch.cat(logits).log_softmax(-1, dtype=torch.float32)


def answers(model, passage, trimmed):
    for layer in model.model.layers:
        layer.self_attn.masked_key_indices = trimmed.masks.get(layer.self_attn)
    for fact in passage["facts"]:
        asked, cache = fact["question"] + fact["answer"][:-1], copy.deepcopy(trimmed.cache)
        yield read(model, asked, len(passage["ids"]), cache, len(fact["answer"])).argmax(-1).tolist() == fact["answer"]


def quantised(model, bits):
    return QuantizedCache("hqq", model.config, nbits=bits, axis_key=0, axis_value=1, residual_length=128)


def held_bytes(cache):
    parts = [(layer.keys, layer.values, *layer._quantized_keys, *layer._quantized_values) for layer in cache.layers]
    flat = [each for layer in parts for part in layer for each in (part.values() if type(part) is dict else [part])]
    return sum(each.nbytes for each in flat if torch.is_tensor(each))


def trim_every_way(model, ids, budgets, bits):
    """Each peer's cache after `ids`, by its name and size."""
    trimmed = {}
    ratios = {budget: 1 - budget / len(ids) for budget in budgets}
    presses = {(name, budget): make(ratios[budget]) for name, make in WHOLE_TEXT.items() for budget in budgets}
    zips = ManyZips(compression_ratio=0.5)
    zips.ratios, zips.trimmed = {("KVzip", budget): ratio for budget, ratio in ratios.items()}, trimmed
    cache = DynamicCache()
    with zips(model), Many(presses, trimmed)(model):
        read(model, ids, 0, cache, keep=1)
    for each in bits:
        trimmed["HQQ", each] = Trimmed(quantised(model, each))
        for index, layer in enumerate(cache.layers):
            trimmed["HQQ", each].cache.update(layer.keys, layer.values, index)
    return trimmed


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", type=Path, help="what per_byte.py saved")
    records.add_option(parser)
    parser.add_argument("--budgets", type=int, nargs="+", default=[256], help="tokens (default: 256)")
    parser.add_argument("--bits", type=int, nargs="+", default=[2, 4], help="of the quantised cache (default: 2 4)")
    args = parser.parse_args()
    task, rows = json.loads(args.task.read_text()), {}
    recorder = records.Recorder("per_byte", args, ("torch", "transformers", "kvpress", "hqq"))
    model = AutoModelForCausalLM.from_pretrained(task["model"], dtype=task["dtype"])
    widen_products(model)
    config = model.config
    token_bytes = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * model.dtype.itemsize

    def row(name, size, cache):
        title = f"transformers HQQ:{size} bits" if name == "HQQ" else f"kvpress {name}:{size}"
        nbytes = held_bytes(cache) if name == "HQQ" else size * token_bytes
        return rows.setdefault(title, {"MiB": nbytes / records.MIB, "kl": {}, "tokens": task["tokens"], "hits": []})

    for passage in task["passages"]:
        for key, trimmed in trim_every_way(model, passage["ids"], args.budgets, args.bits).items():
            row(*key, trimmed.cache)["hits"] += answers(model, passage, trimmed)
        print({name: sum(each["hits"]) for name, each in rows.items()}, flush=True)
    for text, ids in task["texts"].items():
        reference = second_half(model, ids, DynamicCache(), piece=256)
        runs = {("HQQ", bits): (quantised(model, bits), None) for bits in args.bits}
        for name, make in STREAMING.items():
            runs |= {(name, size): (DynamicCache(), kvpress.DecodingPress(make(), 1, size)) for size in args.budgets}
        for key, (cache, press) in runs.items():
            got = second_half(model, ids, cache, press, PIECE if press else GROUP)
            row(*key, cache)["kl"][text] = F.kl_div(got, reference, reduction="batchmean", log_target=True).item()
            print(key, row(*key, cache)["kl"], flush=True)
    for title, figures in rows.items():
        hits = figures.pop("hits")
        recorder.save(f"{task['setting']} | {title}", figures | (records.recalled(hits) if hits else {}))


if __name__ == "__main__":
    main()
