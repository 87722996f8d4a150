"""What the speed benchmarks ask of a contender. It imports no torch, which would count in llama.cpp's peak memory."""

import copy
import ctypes
import gc
import resource
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

PIECE = 256  # tokens of a prompt that are read in one call
BURST = 32  # the most tokens that a contender decodes in one turn
BATCH = 8

OURS = ("ours", "ours-compiled")
STOCK = ("dynamic", "static", "static-compiled")
LLAMA = ("llama-16", "llama-8")
GGUF = ("gguf", "gguf-1024")  # ours inside llama.cpp: the memory under test, and a budget of 1,024
PEER = "llama"
READERS = ("ours", "dynamic", *LLAMA)  # the others differ from these only in decoding
ONE_CALL = "dynamic-one-call"
# These stay at the first piece and take their turns at every position, since a target compares ours with them there.
ANCHORS = {"dynamic-short": "dynamic", "static-short": "static"}
TITLES = {
    "ours": "ours",
    "ours-compiled": "ours, compiled",
    "dynamic": "stock, dynamic cache",
    "static": "stock, static cache",
    "static-compiled": "stock, static cache, compiled",
    "llama-16": "llama.cpp, 16-bit cache",
    "llama-8": "llama.cpp, 8-bit cache",
    "llama": "the faster llama.cpp",
    ONE_CALL: "stock, prefill in one call",
}
RUNTIMES = {  # the titles in gguf_speed.py, where "ours" would not tell which
    "gguf": "GGUF with the memory",
    "gguf-1024": "GGUF with a budget of 1,024",
    PEER: "stock llama.cpp",
    "ours": "transformers with the memory",
    "ours-compiled": "transformers with the memory, compiled",
} | {name: TITLES[name].replace("stock", "stock transformers") for name in STOCK}


@dataclass
class Setup:
    model: str
    dtype: str
    device: str
    memory: str
    threads: int
    positions: list[int]
    ids: list[int]
    folder: Path  # for the files that one process leaves to another
    gguf: Sequence[Path] = ()  # stock llama.cpp takes the fastest of them


class Contender(ABC):
    """Those in READERS also have `start_reading(start, stop)`, which leaves `start` tokens in the cache and returns
    the settings chosen, and `read(start, stop)`, which returns the seconds that those tokens of the text took."""

    @abstractmethod
    def warm_up(self):
        """Compile all that will be timed, and return what there is to record, with `weight_bytes`."""

    @abstractmethod
    def start_decoding(self, position):
        """Get ready for `decode`, and return what there is to record, with `state_bytes`."""

    @abstractmethod
    def step(self):
        """Decode one token, and return the seconds it took."""

    @abstractmethod
    def end_turn(self, tokens):
        """A cache that grows takes back the turn's tokens, so as to stay at its position."""

    def decode(self, tokens, seconds):
        """The times of `tokens` tokens, or of fewer if `seconds` run out first."""
        times = [self.step()]
        while len(times) < tokens and sum(times) < seconds:
            times.append(self.step())
        self.end_turn(len(times))
        return times

    @cached_property
    def twins(self):
        return {}

    def twin(self, key, method, *arguments):
        """Call a copy that shares the model and starts a cache of its own, so that several can take turns."""
        if key not in self.twins:
            self.twins[key] = copy.copy(self)
        return getattr(self.twins[key], method)(*arguments)

    def drop_twins(self):
        self.twins.clear()

    def reset_peak(self):
        """Only Linux can. Elsewhere a peak is that of the process so far."""
        gc.collect()
        if sys.platform == "linux":
            if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
                trim(0)
            Path("/proc/self/clear_refs").write_text("5")

    def peak_bytes(self):
        if sys.platform != "linux":
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
