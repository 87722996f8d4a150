"""A build of the core in another process, which driver.cpp runs. It stands in for `tieredkv.torch.cpu`."""

import os
import struct
import subprocess
from contextlib import contextmanager

import numpy as np
import torch

from tieredkv import native
from tieredkv.memory.arena import ABSENT, FIELDS
from tieredkv.memory.formats import FLOATS
from tieredkv.torch.arena import as_array, numpy_dtype

# Memory that the core has not written to holds NaNs, which then show in any result that depends on it.
SANITISER = {
    "ASAN_OPTIONS": f"malloc_fill_byte=255:max_malloc_fill_size={2**30}",
    "UBSAN_OPTIONS": "print_stacktrace=1",
}
ARENA = 64  # the address that is given for every arena. Offsets lead from it to each field's own allocation


class KeptLayer(native.Layer):
    """It keeps its arguments, so that the driver can make the same layer."""

    def __init__(self, heads, frequencies):
        super().__init__(heads, frequencies)
        self.heads, self.frequencies, self.scorers = heads, np.array(frequencies, np.float64), {}

    def score(self, head, novelty_weight, scorer=()):
        super().score(head, novelty_weight, scorer)
        self.scorers[head] = novelty_weight, [np.ascontiguousarray(each, np.float32) for each in scorer]


class Driver:
    def __init__(self, command):
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=os.environ | SANITISER)
        self.threads, self._arrays, self._changed, self._layers = 3, [], [], []

    def close(self):
        self._free()
        self.process.communicate()
        assert self.process.returncode == 0, "the driver failed as it ended: see its standard error"

    def call(self, name, *arguments, send=b"", receive=None):
        self.process.stdin.write(struct.pack("32s8q", name.encode(), *arguments, *[0] * (8 - len(arguments))) + send)
        self.process.stdin.flush()
        if receive is not None:
            self.process.stdout.readinto(receive)
        result = self.process.stdout.read(8)
        assert result, f"the driver ended in {name}: see its standard error"
        return struct.unpack("q", result)[0]

    def put(self, array):
        """The address of a copy."""
        self._arrays.append(self.call("put", array.nbytes, send=array.tobytes()))
        return self._arrays[-1]

    def get(self, address, array):
        self.call("get", address, array.nbytes, receive=array.reshape(-1).view(np.uint8))

    def new_hook(self, ops):
        return self.call("new_hook", self.put(ops))

    def run_custom_op(self, node):
        self.call("run_custom_op", node, self.threads)

    def attend(self, spans, inputs, out, shared):
        with self._one_call():
            rows, step = np.zeros(len(spans), native.SPAN), np.zeros(1, native.STEP)
            for row, span in zip(rows, spans, strict=True):
                row["layer"], row["arena"] = self._layer(span.heads, as_array(span.arena)), ARENA
                row["position"], row["first"], row["tokens"] = span.position, span.first, span.tokens
                if span.scores is not None:
                    row["scores"], row["scores_step"] = self.put(as_array(span.scores)), span.scores.shape[1]
            for name, tensor in zip(("queries", "keys", "values", "out"), (*inputs[:3], out), strict=True):
                array, (_, heads, width) = as_array(tensor), tensor.shape
                address = self._put_changing(array) if name == "out" else self.put(array)
                head_bytes = width * array.itemsize
                step[name] = address, FLOATS[numpy_dtype(tensor.dtype)], heads * head_bytes, head_bytes
            if inputs.sink_logits is not None:
                step["sink_logits"] = self.put(as_array(inputs.sink_logits.to(torch.float32)))
            step["spans"], step["rows"] = self.put(rows), len(rows)
            step["scale"], step["softcap"] = inputs.scale, inputs.softcap
            assert self.call("tkv_attend", self.put(step), self.threads, 0)

    def repack(self, source, target, layer):
        with self._one_call():
            old, new = (
                self._layer(each.program.core_layers[layer], each.arena.in_numpy().data) for each in (source, target)
            )
            assert self.call("tkv_repack", old, ARENA, new, ARENA, source.program.repack_at, self.threads, 0)

    @contextmanager
    def _one_call(self):
        yield
        while self._changed:
            self.get(*self._changed.pop())
        self._free()

    def _free(self):
        while self._layers:
            self.call("tkv_layer_free", self._layers.pop())
        while self._arrays:
            self.call("free", self._arrays.pop())

    def _put_changing(self, array):
        self._changed.append((self.put(array), array))
        return self._changed[-1][0]

    def _layer(self, layer, arena):
        """The driver's copy of a layer, whose arena holds no other. A read past any of its fields is caught."""
        heads = layer.heads.copy()
        places = sorted(
            (head[name], at, name) for at, head in enumerate(heads) for name in FIELDS if head[name] > ABSENT
        )
        for (start, at, name), (end, *_) in zip(places, [*places[1:], (len(arena),)], strict=True):
            heads[at][name] = self._put_changing(arena[start:end]) - ARENA
        handle = self.call("tkv_layer_new", self.put(heads), len(heads), self.put(layer.frequencies))
        self._layers.append(handle)
        for head, (novelty_weight, scorer) in layer.scorers.items():
            bits, hidden = int(np.float32(novelty_weight).view(np.uint32)), len(scorer[2]) if scorer else 0
            assert self.call("tkv_layer_score", handle, head, bits, hidden, *map(self.put, scorer))
        return handle
