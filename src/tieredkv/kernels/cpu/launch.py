"""From tensors to the records of a layer's step, which any threads can then run through its C address."""

import struct
from array import array
from typing import Any

import numpy as np
from torch import Tensor

from tieredkv.kernels.cpu import cluster, codec, fold, pool
from tieredkv.kernels.cpu.jit import address_of
from tieredkv.kernels.cpu.rotation import rotary_tables
from tieredkv.kernels.cpu.splits import LEAST_TILES, MOST_SPLITS, run_split
from tieredkv.kernels.cpu.step import CHUNK, run_job, step_layer
from tieredkv.kernels.cpu.tiles import TILE
from tieredkv.memory import rules
from tieredkv.memory.codecs import FLOATS
from tieredkv.memory.layout import LayerShape
from tieredkv.torch.convention import CLUSTER, FOLD, Projections, Span


class Heads:
    def __init__(self, shape: LayerShape, records: np.ndarray) -> None:
        self._kept = records, *rotary_tables(shape.rotary, int((records["max_age"] * records["reindex"]).max()))
        policies = ((FOLD, fold.after_chunk), (CLUSTER, cluster.after_chunk))
        kernels = [address_of(kernel) if kind in records["kind"] else 0 for kind, kernel in policies]
        self.addresses = *(each.ctypes.data for each in self._kept), *kernels  # as a SPAN begins
        self.workspace_bytes = _workspace_bytes(records)


def prepare(shape: LayerShape, records: np.ndarray) -> Heads | None:
    formats = {*records["dtype"], *records["key_codec"], *records["value_codec"]}
    return Heads(shape, records) if formats <= codec.FORMATS and records["block"].max() <= CHUNK else None


def attend(spans: list[Span], inputs: Projections, out: Tensor, shared: dict[Any, Any]) -> None:
    pool.run([LayerStep(spans, inputs, out)])


class LayerStep:
    """It runs once, and keeps alive what its addresses lead to. `function` is the address of

        int64_t step(void *arguments, void *workspaces, int64_t thread, int64_t threads)

    which each of the caller's threads calls with the address of `Workspaces(threads, workspace_bytes)`. It needs
    no GIL, and returns 1, or 0 if the workspace was too small.
    """

    def __init__(self, spans: list[Span], inputs: Projections, out: Tensor) -> None:
        tensors = [each if each.stride(2) == 1 else each.contiguous() for each in (*inputs[:3], out)]
        places: list[int] = []
        for tensor in tensors:
            size, (of_token, of_head, _) = tensor.element_size(), tensor.stride()
            places += tensor.data_ptr(), FLOATS[tensor.dtype], size * of_token, size * of_head
        sinks_at = 0
        if inputs.sink_logits is not None:
            tensors.append(inputs.sink_logits.float().contiguous())
            sinks_at = tensors[-1].data_ptr()
        words = step_words(len(spans), inputs.keys.shape[1], places, inputs.scale, inputs.softcap, sinks_at=sinks_at)
        for heads, arena, *place, scores in spans:
            given = (0, 0) if scores is None else (scores.data_ptr(), 4 * scores.stride(0))
            words += *heads.addresses, arena.data_ptr(), *place, *given, 0, 0
        self.function, self.arguments, self._kept = address_of(step_layer), array("q", words), (spans, tensors)
        self.workspace_bytes = max([span.heads.workspace_bytes for span in spans])


def step_words(
    rows: int, heads: int, tensors: list[int], scale: float, softcap: float, neighbours: int = 0, sinks_at: int = 0
) -> list[int]:
    """A STEP that has not begun."""
    numbers = struct.unpack("2q", struct.pack("2d", scale, softcap))
    return [0, 0, 0, rows, heads, address_of(run_job), address_of(run_split), *tensors, *numbers, neighbours, sinks_at]


def _workspace_bytes(heads: np.ndarray) -> int:
    """A loose bound, which the kernels check."""
    width, lanes, bank = heads["width"], CHUNK * heads["group"], heads["bank"] + CHUNK
    slots = heads["pins"] + heads["ring"] + bank + 4 * LEAST_TILES * TILE
    weights = np.where(heads["attention"] < 0, slots // MOST_SPLITS + 4 * LEAST_TILES * TILE, 2 * slots)
    attending = lanes * ((MOST_SPLITS + 8) * (width + TILE) + weights)
    columns = 2 * rules.CANDIDATES * CHUNK + heads["probe_count"] + TILE
    widens = (heads["merges"] != 0) | (heads["kind"] == CLUSTER)
    return 4 * int((attending + bank * (16 + widens * (3 * width + columns)) + 2 * width * columns).max()) + (1 << 16)
