"""Estimate the vLLM plugin beside vLLM's paged cache on H100s, from a model's config. Nothing is measured.

The tables give a request's size, the requests that fit each GPU, the MiB read for a token (state + weights), and the
seconds to move a conversation or to read it again. They leave out the fold, kernel launches and the host, so they are
upper bounds on any gain. The paged cache also loses nothing, and stores a shared prefix once.
"""

import argparse
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from tables import digits, markdown
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig

from tieredkv.errors import SpecError
from tieredkv.memory.formats import DTYPES
from tieredkv.memory.layout import UNLIMITED, LayerShape, Rotary
from tieredkv.memory.memory import Memory
from tieredkv.memory.spec import parse

MIB, GIB = 1 << 20, 1 << 30

# From models/sku_list.py in github.com/meta-llama/llama-models. The MLPs' sizes and the trained length are those of
# torchtune/models/llama3_1/_model_builders.py in github.com/pytorch/torchtune, which agrees on the rest.
LLAMA = {"vocab_size": 128256, "num_key_value_heads": 8, "max_position_embeddings": 131072}
LLAMA_8B = {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
LLAMA_70B = {"num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}
MODELS = [("8B", LLAMA | LLAMA_8B, [1]), ("70B", LLAMA | LLAMA_70B, [4, 8])]

LENGTHS = [8_000, 32_000, 128_000, 1_000_000]  # whole blocks of vLLM's 64 tokens
MEMORIES = ["adaptive:budget=1024", "adaptive:budget=4096"]
PAGED = {"paged, 16 bits": 2, "paged, FP8": 1}  # bytes a number
USABLE = 0.92 * 81_559 * MIB  # vLLM's share of an H100, assumed
RESERVED = 4 * GIB  # assumed, for activations and scratch
BATCH = 64
LINKS = {"10 Gb/s": 10e9 / 8, "400 Gb/s": 400e9 / 8}
FLOPS = 500e12  # assumed of one GPU


class Model:
    """In bfloat16."""

    def __init__(self, name, config):
        self.name, self.config, self._memories = name, config.get_text_config(), {}
        self.shapes = layer_shapes(self.config)

    @cached_property
    def parameters(self):
        """Those of the whole model, those that a decode step reads, and those that each token of a prompt meets."""
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(self.config)
        table, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
        layers = model.num_parameters() - table.numel() - head.numel() * (head is not table)
        return model.num_parameters(), layers + head.numel(), layers

    def shapes_of_rank(self, gpus):
        """With more ranks than KV heads, vLLM repeats the heads."""
        heads, queries = self.shapes[0].heads, self.shapes[0].heads * self.shapes[0].group
        if queries % gpus or max(heads, gpus) % min(heads, gpus):
            raise SystemExit(
                f"{self.name} has {queries} query heads and {heads} KV heads: {gpus} GPUs cannot share them"
            )
        own = max(1, heads // gpus)
        return tuple(replace(shape, heads=own, group=queries // gpus // own) for shape in self.shapes)

    def memory(self, spec, gpus=1):
        """One rank's, with heads of one size."""
        if (spec, gpus) not in self._memories:
            memory = Memory(parse(spec), self.shapes_of_rank(gpus))
            if any(plan.grows for layer in memory.plans for plan in layer):
                raise SystemExit(f"{spec} has no fixed size")
            self._memories[spec, gpus] = memory
        return self._memories[spec, gpus]

    def state(self, cache, tokens, gpus=1):
        """The bytes of a request on one GPU. `cache` is a key of PAGED, or a spec."""
        if cache not in PAGED:
            return self.memory(cache, gpus).row_bytes
        shapes = self.shapes_of_rank(gpus)
        return sum(min(tokens, shape.window) * 2 * shape.heads * shape.width * PAGED[cache] for shape in shapes)

    def requests(self, cache, tokens, gpus):
        """That fit these GPUs together."""
        pool = USABLE - RESERVED - 2 * self.parameters[0] / gpus
        return max(0, int(pool // self.state(cache, tokens, gpus)))

    def reading(self, cache, tokens):
        """The floating-point operations of a prompt: the layers' weights, and attention's two products."""
        if cache in PAGED:
            reaches = [(shape, shape.window) for shape in self.shapes]
        else:
            plans = [plan.after(UNLIMITED) for layer in self.memory(cache).plans for plan in layer]
            reaches = [(plan.shape, plan.layout.pins + plan.layout.recent + plan.layout.bank) for plan in plans]
        total = 2 * self.parameters[2] * tokens
        for shape, reach in reaches:
            seen = min(tokens, reach)  # by the last token
            total += 4 * shape.heads * shape.group * shape.width * seen * (tokens - seen / 2)
        return total


def layer_shapes(config):
    window, queries = getattr(config, "sliding_window", None), config.num_attention_heads
    kind = "sliding_attention" if window else "full_attention"
    kinds = getattr(config, "layer_types", None) or [kind] * config.num_hidden_layers
    if others := set(kinds) - {"full_attention", "sliding_attention"}:
        raise SystemExit(f"only layers of full or sliding attention are counted, and this model has {min(others)}")
    for option in ("kv_lora_rank", "num_kv_shared_layers", "global_head_dim"):
        if getattr(config, option, None):
            raise SystemExit(f"the cache of a model with {option} is not counted")
    heads = getattr(config, "num_key_value_heads", None) or queries
    width = getattr(config, "head_dim", None) or config.hidden_size // queries
    full = LayerShape(heads, queries // heads, width, DTYPES["bfloat16"], Rotary(), config.max_position_embeddings)
    return tuple(replace(full, window=window) if each == "sliding_attention" else full for each in kinds)


def title(cache):
    return cache if cache in PAGED else f"`{cache.removeprefix('adaptive:')}`"


def sizes(setups, caches):
    return [
        {
            "model": model.name,
            "layers": str(len(model.shapes)),
            "query heads": str(model.shapes[0].heads * model.shapes[0].group),
            "KV heads": str(model.shapes[0].heads),
            "weights, GiB": digits(2 * model.parameters[0] / GIB),
            "a token in 16 bits, KiB": digits(sum(shape.token_bytes for shape in model.shapes) / 1024),
        }
        | {f"{title(cache)}, MiB": digits(model.state(cache, 0) / MIB, 4) for cache in caches if cache not in PAGED}
        for model in dict(setups)
    ]


def by_length(setups, cells):
    return [
        {"model": model.name, "GPUs": str(gpus), "tokens": f"{tokens:,}"} | cells(model, gpus, tokens)
        for model, gpus in setups
        for tokens in LENGTHS
    ]


def requests(setups, caches):
    def cells(model, gpus, tokens):
        return {title(cache): digits(model.requests(cache, tokens, gpus) / gpus) for cache in caches}

    return by_length(setups, cells)


def reads(setups, caches):
    def cell(model, gpus, tokens, cache):
        if not (batch := min(BATCH, model.requests(cache, tokens, gpus))):
            return "none fits"
        weights, state = 2 * model.parameters[1] / batch, gpus * model.state(cache, tokens, gpus)
        return f"{digits(state / MIB)} + {digits(weights / MIB)}" + f" (batch {batch})" * (batch < BATCH)

    return by_length(setups, lambda *setting: {title(cache): cell(*setting, cache) for cache in caches})


def moving(setups, caches):
    def row(model, cache, tokens):
        size, is_fixed = model.state(cache, tokens), cache not in PAGED
        named = {"model": model.name, "state": title(cache), "tokens": "any" if is_fixed else f"{tokens:,}"}
        seconds = {f"seconds at {link}": digits(size / speed, 2) for link, speed in LINKS.items()}
        return named | {"MiB": digits(size / MIB)} | seconds

    return [
        row(model, cache, tokens)
        for model in dict(setups)
        for cache in caches
        for tokens in (LENGTHS if cache in PAGED else LENGTHS[:1])
    ]


def rereading(setups, caches):
    def cells(model, gpus, tokens):
        seconds = {cache: digits(model.reading(cache, tokens) / FLOPS / gpus, 2) for cache in caches}
        return {"paged" if cache in PAGED else title(cache): each for cache, each in seconds.items()}

    return by_length(setups, cells)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", help="a config.json, a folder or a name on the hub; by default Llama 3.1")
    parser.add_argument("--gpus", type=int, nargs="+", default=[1], help="tensor ranks, with --config")
    parser.add_argument("--memories", nargs="+", default=MEMORIES, help="with --config; budgets must be in tokens")
    args = parser.parse_args(arguments)
    if not args.config and (args.gpus, args.memories) != ([1], MEMORIES):
        parser.error("--gpus and --memories need --config")
    if args.config and args.config.endswith(".json") and not Path(args.config).is_file():
        parser.error(f"there is no file {args.config}")
    if min(args.gpus) < 1:
        parser.error("--gpus must be at least 1")
    try:
        if sized := [spec for spec in args.memories if not isinstance(getattr(parse(spec), "budget", 0), int)]:
            parser.error(f"give the budget of {sized[0]} in tokens")
        if args.config:
            models = [(Model(Path(args.config).name, AutoConfig.from_pretrained(args.config)), args.gpus)]
        else:
            models = [(Model(name, LlamaConfig(**numbers)), counts) for name, numbers, counts in MODELS]
        setups, caches = [(model, gpus) for model, counts in models for gpus in counts], [*PAGED, *args.memories]
        made = {each.__name__: markdown(each(setups, caches)) for each in (sizes, requests, reads, moving, rereading)}
    except (OSError, SpecError) as error:
        raise SystemExit(str(error)) from None
    print(*(f"{name}\n\n{table}" for name, table in made.items()), sep="\n\n")


if __name__ == "__main__":
    main()
