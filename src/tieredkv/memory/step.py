"""A step of every layer, laid out beforehand, for a runtime that runs the whole model without Python."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from tieredkv.kernels.cpu import score
from tieredkv.kernels.cpu.jit import address_of
from tieredkv.kernels.cpu.job import SPAN, STEP
from tieredkv.kernels.cpu.launch import step_words
from tieredkv.memory.policies.learned import Learned
from tieredkv.memory.policies.novelty import Novelty
from tieredkv.memory.program import Program
from tieredkv.torch.batch import Batch

_CPU = torch.device("cpu")
_OF_STEP, _OF_SPAN = STEP.names or (), SPAN.names or ()  # every field is one word
_STEP, _SPAN = len(_OF_STEP), len(_OF_SPAN)
_ARENA, _RULES = map(_OF_SPAN.index, ("arena", "score_rules"))
_ROWS, _FINISHED, _FAILED, _HEADS = map(_OF_STEP.index, ("rows", "finished", "failed", "layer_heads"))


class Arrival(NamedTuple):
    """How a layer's inputs come."""

    heads: int
    scale: float
    softcap: float
    neighbours: int  # see STEP


class WholeStep:
    """`words` [layers, words] hold each layer's STEP and SPANs. The runtime fills in the tensors, and runs them."""

    def __init__(self, batch: Batch, arrivals: tuple[Arrival, ...]) -> None:
        self.words = words = np.empty((len(arrivals), _STEP + len(batch.rows) * _SPAN), np.int64)
        words[:, :_STEP], words[:, _ROWS] = _steps(arrivals), len(batch.rows)
        self._kept: list[_Spans] = []
        for number, (row, place) in enumerate(zip(batch.rows, batch.places, strict=True)):
            for program, arena in set(row.shards.values()):
                self._kept.append(spans := _spans(program))
                mine = words[program.layers.start : program.layers.stop, _STEP + number * _SPAN :]
                mine[:, :_SPAN], mine[:, _ARENA : _ARENA + 4] = spans.words, (arena.data.data_ptr(), *place)
        self.workspace_bytes = max(spans.workspace_bytes for spans in self._kept)

    @property
    def is_done(self) -> bool:
        """Layers run in order, so the last one tells."""
        last = self.words[-1, :_STEP].tolist()
        return last[_FINISHED] == last[_ROWS] * last[_HEADS] and not any(self.words[:, _FAILED].tolist())


def whole_step(batch: Batch, arrivals: tuple[Arrival, ...]) -> WholeStep | None:
    """None if the batch must `attend` instead. No row may take more than its `tokens_to_repack`."""
    if batch.watcher or not batch.use_kernels:
        return None
    for row, (start, _, count) in zip(batch.rows, batch.places, strict=True):
        row.is_stepping = True
        row.make_room(start + count, _CPU)
        if start == row.shards[0].program.repack_at:
            for layer in row.shards:
                row.repack(layer)
    programs = {shard.program for row in batch.rows for shard in row.shards.values()}
    return WholeStep(batch, arrivals) if all(map(_is_served, programs)) else None


@lru_cache(maxsize=256)
def _is_served(program: Program) -> bool:
    """Whether the CPU's kernels do all that its rules ask, scoring included."""
    kinds = {type(plan.policy) for layer in program.layers for plan in _scoring(program, layer)}
    return program.runs_on("cpu") and kinds <= {Novelty, Learned}  # a user's own scores in PyTorch alone


class _Spans:
    """What the SPANs of a program's layers have in common, from step to step."""

    def __init__(self, program: Program) -> None:
        self.words, self._kept = np.zeros((len(program.layers), _SPAN), np.int64), []
        for words, layer in zip(self.words, program.layers, strict=True):
            heads = program.prepared(layer, "cpu")
            packed = {
                head: score.packed(plan.policy.score_rule(layer, head, plan.shape.width))
                for plan in _scoring(program, layer)
                for head in plan.heads
            }
            addresses = np.zeros(1 + max(packed, default=0), np.int64)
            addresses[list(packed)] = [each.ctypes.data for each in packed.values()]
            words[: len(heads.addresses)] = heads.addresses
            words[_RULES : _RULES + 2] = addresses.ctypes.data, address_of(score.score_block) if packed else 0
            self._kept.append((heads, packed, addresses))
        self.workspace_bytes = max(heads.workspace_bytes for heads, *_ in self._kept)


_spans = lru_cache(maxsize=256)(_Spans)


@lru_cache(maxsize=16)
def _steps(arrivals: tuple[Arrival, ...]) -> np.ndarray:
    return np.array([step_words(0, each.heads, [0] * 16, *each[1:]) for each in arrivals], np.int64)


def _scoring(program: Program, layer: int) -> list[Any]:
    """The layer's plans that select by a score."""
    return [plan for plan in program.groups[layer].values() if "score" in plan.layout.stats]
