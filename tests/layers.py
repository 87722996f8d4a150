"""One attention layer with no model around it, for tests on constructed queries, keys and values."""

import torch

from tieredkv.memory.layout import LayerShape, Rotary
from tieredkv.memory.memory import Memory
from tieredkv.memory.policies.head_budgets import POOLING, RETRIEVES, HeadBudgets
from tieredkv.memory.spec import parse
from tieredkv.memory.step import Projections
from tieredkv.torch.arena import TensorArena, numpy_dtype, torch_dtype
from tieredkv.torch.batch import Batch
from tieredkv.torch.rotary import phases, rotate
from tieredkv.torch.tiers import Tiers


def rotary(pairs=8, interleaved=False):
    return Rotary(tuple((10_000.0 ** -(torch.arange(pairs) / pairs)).tolist()), interleaved)


def one_layer(*heads, scorer=b""):
    """Head budgets, from each head's rule and number of slots."""
    return HeadBudgets((heads,), scorer)


def pooling(*sizes):
    return one_layer(*((POOLING[RETRIEVES], slots) for slots in sizes))


class Layer:
    def __init__(
        self,
        spec,
        use_kernels=True,
        softcap=0.0,
        retrieval=(0,),
        sink_logits=False,
        dtype=torch.float32,
        budgets=None,
        **shape,
    ):
        """Where the policy treats heads apart, `budgets` or else `retrieval` stands in for a calibration."""
        defaults = {"heads": 2, "group": 2, "width": 16, "dtype": numpy_dtype(dtype), "trained_length": 4096}
        self.dtype = dtype
        self.shape = LayerShape(**defaults | {"rotary": rotary()} | shape)
        policy, shapes = parse(spec), (self.shape,)
        sharing = getattr(policy, "heads", None) == "calibrated" and policy.sharing(shapes)
        self.memory = Memory(policy, shapes, budgets or sharing and sharing.two_sizes((retrieval,)) or None)
        self.memory.use_kernels, self.softcap = use_kernels, softcap
        # From a sink that takes nearly all to one that takes little.
        self.sink_logits = torch.linspace(8, 1, self.shape.heads * self.shape.group) if sink_logits else None

    def random(self, tokens, rows=1, seed=0):
        generator, shape = torch.Generator().manual_seed(seed), self.shape
        sizes = [(rows, heads, tokens, shape.width) for heads in (shape.heads * shape.group, shape.heads, shape.heads)]
        return [torch.randn(size, generator=generator).to(self.dtype) for size in sizes]

    def feed(self, queries, keys, values, pieces=None, real=None, differentiable=False):
        """The output [rows, tokens, query heads, width]."""
        real = torch.ones(len(keys), keys.shape[2], dtype=torch.bool) if real is None else real
        pieces = pieces or keys.shape[2]
        outputs = []
        for *parts, part_real in zip(
            *(x.split(pieces, 2) for x in (queries, keys, values, real[:, None])), strict=True
        ):
            batch, is_real = self.begin(part_real[:, 0]), part_real[:, 0].to(keys.device)
            batch.differentiable = differentiable
            ragged = [x.transpose(1, 2).flatten(0, 1) if part_real.all() else x.transpose(1, 2)[is_real] for x in parts]
            sink_logits = None if self.sink_logits is None else self.sink_logits.to(keys.device)
            out = batch.attend(0, Projections(*ragged, self.shape.width**-0.5, self.softcap, sink_logits))
            batch.finish()
            padded = out.new_zeros(*is_real.shape, *out.shape[1:])
            outputs.append(out.view_as(padded) if part_real.all() else padded.index_put((is_real,), out))
        return torch.cat(outputs, 1).to(torch_dtype(self.shape.precise_dtype))

    def begin(self, real):
        return Batch.of(self.memory, real.long(), real)

    @property
    def parts(self):
        """The first row's tiers: those of the retrieval heads, if any, and then those of the rest."""
        program, arena = self.memory.rows[0].shards[0]
        groups = sorted(program.groups[0].items(), key=lambda item: "score" not in item[1].layout.stats)
        return [Tiers.unpack(arena, index, plan.shape) for index, plan in groups]

    @property
    def tiers(self):
        return self.parts[-1]

    @property
    def layout(self):
        return self.tiers.layout

    @property
    def counts(self):
        return self.memory.counts


def attention(shape, queries, keys, values, visible=None, query_positions=None):
    """Ordinary causal attention with RoPE, in float64. `query_positions` [tokens, tokens] may differ by key."""
    positions = torch.arange(keys.shape[2])
    queries, keys, values = queries.double(), keys.double(), values.double()
    keys = rotate(shape.rotary, keys, phases(shape.rotary, positions)).repeat_interleave(shape.group, 1)
    seen_from = positions[:, None] if query_positions is None else query_positions
    turns = phases(shape.rotary, seen_from)
    queries = rotate(shape.rotary, queries[:, :, :, None].expand(-1, -1, -1, seen_from.shape[1], -1), turns)
    scores = (queries * keys[:, :, None]).sum(-1) * shape.width**-0.5
    visible = (positions <= positions[:, None]) & (True if visible is None else visible)
    weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
    return (weights @ values.repeat_interleave(shape.group, 1)).transpose(1, 2).float()


def stored(memory):
    """The fields of every group of heads of every row."""
    arenas = [TensorArena.of(arena) for row in memory.rows for arena in row.arenas]
    return [arena.fields(group) for arena in arenas for group in range(len(arena.table.groups))]
