"""The GPUs that llama.cpp was built for, and how many of a model's layers go on them."""

import re
from collections import Counter
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p
from itertools import accumulate
from typing import NamedTuple

from tieredkv.runtimes.gguf.library import ggml
from tieredkv.runtimes.gguf.metadata import Header

GPU, INTEGRATED_GPU, ACCELERATOR = 1, 2, 3  # ggml's types of device. An accelerator is a library such as BLAS
BATCH = 512  # tokens in one pass over weights on a GPU
MARGIN = 1 << 30  # bytes that `auto` leaves on each GPU, as llama.cpp does, for activations and for other programs


class Offload(NamedTuple):
    gpus: Sequence[int] = ()  # ggml's devices
    layers: int = 0  # as llama.cpp counts them: the output, and then the blocks from the last one back

    def __str__(self) -> str:
        describe = ggml("ggml_backend_dev_description", c_char_p, c_void_p)
        return " and ".join(describe(gpu).decode(errors="replace") for gpu in self.gpus)


ON_CPU = Offload()


def devices(kind: int) -> list[int]:
    count, type_of = ggml("ggml_backend_dev_count", c_size_t)(), ggml("ggml_backend_dev_type", c_int, c_void_p)
    found = map(ggml("ggml_backend_dev_get", c_void_p, c_size_t), range(count))
    return [device for device in found if type_of(device) == kind]


def gpus() -> list[int]:
    """Discrete ones if there are any. They are all of one back end, since two back ends can offer the same card."""
    found, back_end = devices(GPU) or devices(INTEGRATED_GPU), ggml("ggml_backend_dev_backend_reg", c_void_p, c_void_p)
    return [gpu for gpu in found if back_end(gpu) == back_end(found[0])]


def free_bytes(gpu: int) -> int:
    free, total = c_size_t(), c_size_t()
    ggml("ggml_backend_dev_memory", None, c_void_p, POINTER(c_size_t), POINTER(c_size_t))(gpu, free, total)
    return free.value


def layer_bytes(headers: Sequence[Header]) -> list[int]:
    """What each layer takes on a GPU, in the order in which they are offloaded."""
    sizes = {weight.name: weight.nbytes for header in headers for weight in header.weights}
    blocks = Counter[int]()
    for name, nbytes in sizes.items():
        if block := re.match(r"blk\.(\d+)\.", name):
            blocks[int(block[1])] += nbytes
    output = sizes.get("output.weight") or sizes.get("token_embd.weight", 0)
    logits = 4 * BATCH * len(headers[0].values["tokenizer.ggml.tokens"])
    return [output + logits, *(blocks[number] for number in sorted(blocks, reverse=True))]


def layers_that_fit(sizes: Sequence[int], free: Sequence[int]) -> int:
    """Given `layer_bytes`, and the `free_bytes` of each GPU."""
    room = sum(max(0, nbytes - MARGIN) for nbytes in free)
    return sum(total <= room for total in accumulate(sizes))
