"""The parts of gguf_speed.py in which contenders take turns. Each returns its figures."""

import math
import time
from dataclasses import replace
from itertools import pairwise, product
from statistics import fmean, median

import torch
from records import MIB
from speed_contender import BURST, GGUF, OURS, PEER, PIECE
from speed_schedule import PAUSE, Schedule, bandwidth, stretches

TURN_SECONDS = 0.5  # after which a full cache may end its block early: it has no folds to include


class GgufSchedule(Schedule):
    """Every contender and position has a turn in each round, so a slow minute falls on all alike."""

    def __init__(self, names, setup, memories, others_until):
        super().__init__(names, setup, {"contenders": {}, "failures": {}}, anchors={})
        self.memories, self.others_until, self.peaks = memories, others_until, None

    def setup_of(self, name):
        positions = [at for at in self.setup.positions if name in GGUF or at <= self.others_until]
        return replace(self.setup, memory=self.memories.get(name, self.setup.memory), positions=positions)

    def prefill(self, length, readings):
        """A long prompt in stretches, each at its median time, and a short one after each stretch."""
        names = self.among([*GGUF, PEER])
        long, short = {name: {} for name in names}, {name: [] for name in names}
        settings = {name: {} for name in names}
        for _, (start, stop) in product(range(readings), stretches(0, length)):
            for name in self.among(names):
                with self.turn(name) as call:
                    if not start:
                        settings[name][str(length)] = call("twin", "long", "start_reading", 0, length)
                    long[name].setdefault(stop, []).append(call("twin", "long", "read", start, stop))
                    settings[name][str(PIECE)] = call("start_reading", 0, PIECE)
                    short[name].append(call("read", 0, PIECE))
        speeds = {
            name: {str(PIECE): PIECE / median(short[name]), str(length): length / sum(map(median, long[name].values()))}
            for name in self.among(names)
        }
        return {"length": length, "tokens/s": speeds, "settings": settings.get(PEER, {})}

    def peak(self):
        """Ours reads to the last position, once. Its peak is counted from the start of that."""
        if self.peaks is None:
            self.peaks = {name: {} for name in self.among(GGUF)}
            for name in self.among(GGUF):
                with self.turn(name) as call:
                    call("drop_twins")
                    call("start_reading", 0, self.setup.positions[-1])
                    call("reset_peak")
                    for start, stop in pairwise([0, *self.setup.positions]):
                        self.announce(f"{name} reads to {stop:,}")
                        call("read", start, stop)
                        self.peaks[name][str(stop)] = call("stop_at", stop) / MIB
        return {name: self.peaks[name] for name in self.among(GGUF)}

    def decode(self, rounds):
        self.peak()
        for name in self.among(OURS)[:1]:  # the compiled one starts from the same files
            with self.turn(name) as call:
                self.announce(f"{name} reads to {(last := self.setup_of(name).positions[-1]):,}")
                call("start_reading", 0, last)
                call("read", 0, last)
        rows = {name: {at: {"blocks": []} for at in self.setup_of(name).positions} for name in self.names}

        def turns():
            return ((name, at) for at in self.setup.positions for name in self.among(rows) if at in rows[name])

        self.announce("Filling the caches, and trying the peer's settings")
        for name, at in turns():
            with self.turn(name) as call:
                rows[name][at] |= call("twin", at, "start_decoding", at)
        for number in range(rounds):
            self.announce(f"Round {number + 1} of {rounds}")
            for name, at in turns():
                with self.turn(name) as call:
                    times = call("twin", at, "decode", BURST, math.inf if name in OURS else TURN_SECONDS)
                    rows[name][at]["blocks"].append(1000 * fmean(times))
        time.sleep(PAUSE)
        torch.set_num_threads(self.setup.threads)  # loading a GGUF file can leave torch with one
        speed, contenders = bandwidth("cpu"), {}
        for name in self.names:
            own = self.results["contenders"][name]
            for row in rows[name].values():
                floor = (own["weight_bytes"] + row["state_bytes"]) / speed
                row |= {"median ms": median(row["blocks"]), "floor ms": 1000 * floor}
            contenders[name] = own | {"positions": {str(at): row for at, row in rows[name].items()}}
        return {"contenders": contenders, "GB/s": speed / 1e9}
