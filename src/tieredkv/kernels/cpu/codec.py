"""Bank vectors, in the formats of memory/codecs.py. `ranges` [2, width] are centre and spread."""

import numpy as np
from numba import carray

from tieredkv.kernels.cpu import lanes
from tieredkv.kernels.cpu.jit import inner, pointer
from tieredkv.kernels.cpu.lanes import LANES
from tieredkv.kernels.cpu.storage import Vectors, fetch, from_bfloat16, put, to_bfloat16
from tieredkv.kernels.cpu.workspace import Floats
from tieredkv.memory.codecs import BFLOAT16, FLOAT16, FLOAT32, INT4, INT8, LEAST_SCALE, SCALE_BYTES

FORMATS = {FLOAT32, BFLOAT16, FLOAT16, INT8, INT4}  # any other runs on the reference


@inner
def decode(vectors: Vectors, first: int, out: Floats, ranges: Floats) -> None:
    """Fill `out` [count, width] from the vectors that start at `first`."""
    if vectors.format != INT8 and vectors.format != INT4:
        fetch(vectors, first, out)
        return
    width, run = out.shape[1], vectors.stride - SCALE_BYTES
    top = 255 if vectors.format == INT8 else 15
    middle = np.float32(top / 2)
    for half in range(1 if vectors.format == INT8 else 2):
        start, shift = half * run, 4 * half
        count = min(run, width - start)
        whole = count - count % LANES
        # The slots are the inner loop, since a vector is too short to pay for starting one.
        for j in range(0, whole, LANES):
            centre, spread = lanes.load(ranges, start + j), lanes.load(ranges, width + start + j)
            for i in range(len(out)):
                address = vectors.address + (first + i) * vectors.stride
                standard = (lanes.codes(address + SCALE_BYTES + j, shift, top) - middle) * lanes.scale_at(address)
                lanes.store(out, i * width + start + j, centre + spread * standard)
        for j in range(whole, count):
            for i in range(len(out)):
                address = vectors.address + (first + i) * vectors.stride
                scale = from_bfloat16(carray(pointer(address), 1, np.uint16)[0])
                code = np.float32(carray(pointer(address + SCALE_BYTES), run, np.uint8)[j] >> shift & top)
                out[i, start + j] = ranges[0, start + j] + ranges[1, start + j] * ((code - middle) * scale)


@inner
def encode(vectors: Vectors, index: int, vector: Floats, ranges: Floats) -> None:
    """Store `vector`, which is used as workspace."""
    if vectors.format != INT8 and vectors.format != INT4:
        put(vectors, index, vector)
        return
    top = 255 if vectors.format == INT8 else 15
    middle, sizes, most = np.float32(top / 2), vector.view(np.int32), np.int32(0)
    for d in range(len(vector)):
        vector[d] = (vector[d] - ranges[0, d]) / ranges[1, d]
    for d in range(len(vector)):  # compared as integers, which keeps a NaN and runs in lanes
        most = max(most, np.int32(sizes[d] & 0x7FFFFFFF))
    largest = np.int32(most).view(np.float32)
    address, run = vectors.address + index * vectors.stride, vectors.stride - SCALE_BYTES
    stored = to_bfloat16(np.maximum(largest / middle, np.float32(LEAST_SCALE)))
    carray(pointer(address), 1, np.uint16)[0] = stored
    codes, scale = carray(pointer(address + SCALE_BYTES), run, np.uint8), from_bfloat16(stored)
    for d in range(len(vector)):
        level = np.rint(vector[d] / scale + middle)
        vector[d] = (level if level < top else np.float32(top)) if level > 0 else np.float32(0)
    for j in range(run):
        codes[j] = np.int32(vector[j])
    for j in range(len(vector) - run):
        codes[j] |= np.int32(vector[run + j]) << 4
