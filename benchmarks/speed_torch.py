"""The contenders that run in PyTorch: the stock model, which is never attached, and ours."""

import math

import torch
from speed_contender import BATCH, BURST, PIECE, Contender
from transformers import DynamicCache, StaticCache

import tieredkv
from tieredkv.cli.loading import load_model
from tieredkv.evaluate.reader import Stopwatch
from tieredkv.runtimes import transformers as hf


class InTorch(Contender):
    def __init__(self, setup):
        torch.set_num_threads(setup.threads)
        self.setup = setup
        self.model, _ = load_model(setup.model, setup.device, setup.dtype)
        self.ids = torch.tensor([setup.ids], device=self.model.device)
        self.on_gpu = self.model.device.type == "cuda"
        self.forward = self.model
        self.cache = None

    def run(self, ids, cache):
        return self.forward(ids, use_cache=True, logits_to_keep=1, **hf.cache_argument(self.model, cache))

    @torch.no_grad()
    def timed(self, function, ids, cache):
        watch = Stopwatch(self.model.device)
        with watch.timing(ids.numel()):
            function(ids, cache)
        return watch.seconds

    def read(self, start, stop):
        return sum(self.timed(self.run, piece, self.cache) for piece in self.ids[:, start:stop].split(PIECE, dim=1))

    def weight_bytes(self):
        """Those that a step reads: an embedding that is not also the output layer is only looked up."""
        embedding, output = self.model.get_input_embeddings().weight, self.model.get_output_embeddings().weight
        return sum(each.nbytes for each in self.model.parameters() if each is output or each is not embedding)

    def reset_peak(self):
        super().reset_peak()
        if self.on_gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(self.model.device)

    def peak_bytes(self):
        return torch.cuda.max_memory_allocated(self.model.device) if self.on_gpu else super().peak_bytes()


class Stock(InTorch):
    def __init__(self, setup):
        super().__init__(setup)
        first = DynamicCache(config=self.model.config)
        self.timed(self.run, self.ids[:, :PIECE], first)
        self.entries = [(layer.keys, layer.values) for layer in first.layers]
        self.decoded = 0

    def fill(self, cache, tokens):
        """Give an empty `cache` the entries of the text's first piece, over and over."""
        self.cache = cache
        for index, pair in enumerate(self.entries if tokens else []):
            cache.update(*(each.repeat(1, 1, math.ceil(tokens / PIECE), 1)[:, :, :tokens] for each in pair), index)

    def warm_up(self):
        self.start_decoding(PIECE)
        return {"weight_bytes": self.weight_bytes()}

    def start_decoding(self, position):
        self.fill(self.empty_cache(position), position - BURST)
        self.decode(2, math.inf)
        return {"state_bytes": sum(keys.nbytes + values.nbytes for keys, values in self.entries) * position // PIECE}

    def step(self):
        self.decoded += 1
        return self.timed(self.run, self.ids[:, self.decoded % PIECE, None].clone(), self.cache)


class Dynamic(Stock):
    def empty_cache(self, room):
        return DynamicCache(config=self.model.config)

    def start_reading(self, start, stop):
        self.fill(self.empty_cache(stop), start)

    def read_in_one_call(self, tokens):
        return self.timed(self.run, self.ids[:, :tokens], self.empty_cache(tokens))

    def end_turn(self, tokens):
        self.cache.crop(-tokens)


class Static(Stock):
    def empty_cache(self, room):
        return StaticCache(self.model.config, max_cache_len=room)

    def end_turn(self, tokens):
        for layer in self.cache.layers:
            layer.cumulative_length.sub_(tokens)


class StaticCompiled(Static):
    """The cache's length is the only symbolic size. On a processor inductor needs a second graph past 4,096."""

    def __init__(self, setup):
        super().__init__(setup)
        if not self.on_gpu:  # compiled, sdpa copies the cache for each query head, and is several times slower
            self.model.set_attn_implementation("eager")
        self.forward = torch.compile(self.model, dynamic=True, mode="reduce-overhead" if self.on_gpu else None)

    def warm_up(self):
        for position in (self.setup.positions[0], self.setup.positions[-1]):
            self.start_decoding(position)
        return {"weight_bytes": self.weight_bytes()}

    def fill(self, cache, tokens):
        super().fill(cache, tokens)
        for layer in cache.layers:
            torch._dynamo.mark_static(layer.keys, (0, 1, 3))
            torch._dynamo.mark_static(layer.values, (0, 1, 3))


class Ours(InTorch):
    """Saves its memory as it reads, at each position and a piece before, and starts from those files."""

    def __init__(self, setup):
        super().__init__(setup)
        self.advance = self.run
        self.batches = {}

    def path(self, position):
        return self.setup.folder / f"ours-{position}.safetensors"

    def memory_at(self, position):
        if position:
            return tieredkv.load(self.model, self.path(position))
        return tieredkv.attach(self.model, self.setup.memory)

    def warm_up(self):
        self.start_reading(0, 2 * PIECE)
        super().read(0, 2 * PIECE)
        self.decode(BURST, math.inf)
        self.cache.batch_repeat_interleave(BATCH)
        self.decode(2, math.inf)
        return {"weight_bytes": self.weight_bytes()}

    def start_reading(self, start, stop):
        self.cache = self.memory_at(start)

    def read(self, start, stop):
        seconds = 0.0
        for end in range(start + PIECE, stop + 1, PIECE):
            seconds += super().read(end - PIECE, end)
            if {end, end + PIECE} & set(self.setup.positions) and not self.path(end).exists():
                self.cache.save(self.path(end))
        return seconds

    def start_decoding(self, position, rows=1):
        self.cache = self.memory_at(position)
        if rows > 1:
            self.cache.batch_repeat_interleave(rows)
        self.timed(self.advance, self.next_ids(), self.cache.fork())
        return {"state_bytes": self.cache.nbytes}

    def next_ids(self):
        """[rows, 1]. The first row goes on with the text, and each other one with an earlier part of it."""
        columns = self.cache.tokens_seen - BURST * torch.arange(self.cache.batch_size)
        return self.ids[0, columns].view(-1, 1)

    def step(self):
        return self.timed(self.advance, self.next_ids(), self.cache)

    def end_turn(self, tokens):
        """A memory cannot take tokens back, and does not grow."""

    def decode_batch(self, position, rows, steps):
        """The times of the next `steps` steps of a batch that is kept between turns."""
        if rows not in self.batches:
            self.start_decoding(position, rows)
            self.batches[rows] = self.cache
        self.cache = self.batches[rows]
        return self.decode(steps, math.inf)


class OursCompiled(Ours):
    def __init__(self, setup):
        super().__init__(setup)
        tieredkv.attach(self.model, setup.memory)
        self.advance = hf.CompiledStep(self.model)
