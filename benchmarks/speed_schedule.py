"""Whose turn it is, and where each figure goes in the results."""

import math
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from statistics import fmean

import torch
from speed_contender import ANCHORS, BATCH, BURST, ONE_CALL, OURS, PIECE, READERS
from speed_worker import Worker, WorkerError

from tieredkv.evaluate.reader import Stopwatch

READING_TURN = 4 * PIECE
PIECE_TURNS = 3
BATCH_TURN = 16  # steps
PAUSE = 0.05  # seconds before a turn, in which the last contender's threads stop spinning
FLOOR_BYTES = 2**29  # more than any processor's cache


def bandwidth(device):
    """The bytes a second at which the device reads its memory, at best."""
    block, speeds = torch.ones(FLOOR_BYTES // 4, device=device), []
    for read in 3 * [torch.sum, torch.max, lambda block: block @ block]:
        watch = Stopwatch(block.device)
        with watch.timing(block.nbytes):
            read(block)
        speeds.append(watch.tokens_per_second)
    return max(speeds)


class Schedule:
    """A contender that fails is noted in the results, and the others go on."""

    def __init__(self, names, setup, results, anchors=ANCHORS):
        self.setup, self.results = setup, results
        self.names = list(names)
        if setup.device == "cpu" and "ours" in names:
            self.names += [anchor for anchor, name in anchors.items() if name in names]
        self.workers = {}
        self.started = time.monotonic()

    def close(self):
        self.names = []
        for worker in list(self.workers.values()):
            worker.close()

    def setup_of(self, name):
        return self.setup

    def among(self, names):
        return [name for name in self.names if name in names]

    def announce(self, stage):
        minutes, seconds = divmod(round(time.monotonic() - self.started), 60)
        print(f"{minutes:2}:{seconds:02} {stage}", file=sys.stderr, flush=True)

    @contextmanager
    def turn(self, name):
        time.sleep(PAUSE)
        try:
            yield self.workers[name].call
        except WorkerError as error:
            if name in self.names:
                self.announce(f"{name} failed: {error}")
                self.results["failures"][name] = str(error)
                self.names.remove(name)

    def warm_up(self):
        """Two at a time, the slowest first."""

        def start(name):
            self.workers[name] = Worker(ANCHORS.get(name, name), self.setup_of(name))
            with self.turn(name) as call:
                self.results["contenders"][name] = call("warm_up")
                self.announce(f"{name} is ready")

        self.announce("Warming up")
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(start, sorted(self.names, key=lambda name: not name.endswith("compiled"))))

    def read(self, length, long):
        """All read `length` tokens in turns. Ours goes on to `long` or the last position, and saves its states."""
        self.announce(f"Reading {length:,} tokens")
        ours = self.among(OURS)[:1]  # the compiled one reads only if the other is not there
        readers, seconds = [*READERS, *ours], {}

        def take_turn(name, start, stop):
            with self.turn(name) as call:
                if not start:
                    self.results["reading_settings"][name] = call("start_reading", 0, length)
                seconds[name] = seconds.get(name, 0) + call("read", start, stop)
                self.results["reading"].setdefault(name, {})[str(stop)] = seconds[name]

        turns = stretches(0, length)
        for index, (start, stop) in enumerate(turns):
            for name in self.among(readers):
                take_turn(name, start, stop)
            if index == len(turns) // 2 and "dynamic" in self.names:
                with self.turn("dynamic") as call:
                    self.results["reading"][ONE_CALL] = {str(length): call("read_in_one_call", length)}
        long = max(length, long)
        for start, stop in [*stretches(length, long), *stretches(long, max(self.setup.positions))]:
            for name in self.among(ours):
                if start % (16 * READING_TURN) == length % (16 * READING_TURN):
                    self.announce(f"Ours reads on from {start:,}")
                take_turn(name, start, stop)

    def measure_at(self, position, tokens, seconds):
        """Ours decodes `tokens` tokens. The others stop sooner if they have had their `seconds`."""
        self.announce(f"Position {position:,}")
        rows = {name: {"times": []} for name in self.names}
        self._read_piece(position, seconds / 2, rows)
        for name in self.among(rows):
            with self.turn(name) as call:
                rows[name] |= call("start_decoding", PIECE if name in ANCHORS else position)
                call("reset_peak")
        turns = math.ceil(tokens / BURST)
        for _ in range(turns):
            for name in self.among(rows):
                with self.turn(name) as call:
                    rows[name]["times"] += call("decode", BURST, math.inf if name in OURS else seconds / turns)
                    rows[name]["peak_bytes"] = call("peak_bytes")
        time.sleep(PAUSE)
        self.results["bandwidth"] = max(self.results["bandwidth"], bandwidth(self.setup.device))
        self.results["positions"][str(position)] = {name: rows[name] for name in self.names}

    def _read_piece(self, position, seconds, rows):
        """The mean time of the piece that ends at `position`. It is read again while a contender has `seconds` left."""
        times = {name: [] for name in self.among(READERS)}
        for _ in range(PIECE_TURNS):
            for name in self.among([name for name in times if sum(times[name]) <= seconds]):
                with self.turn(name) as call:
                    rows[name]["read_settings"] = call("start_reading", position - PIECE, position)
                    times[name].append(call("read", position - PIECE, position))
                    rows[name]["read_seconds"] = fmean(times[name])

    def measure_batches(self, position, steps):
        self.announce(f"Batches of 1 and {BATCH}")
        times = {name: {"1": [], str(BATCH): []} for name in self.among(OURS)}
        for _ in range(math.ceil(steps / BATCH_TURN)):
            for name in self.among(OURS):
                with self.turn(name) as call:
                    for rows in (1, BATCH):
                        times[name][str(rows)] += call("decode_batch", position, rows, BATCH_TURN)
        self.results["batches"] = {name: times[name] for name in self.among(OURS)}


def stretches(start, stop):
    return [(each, min(each + READING_TURN, stop)) for each in range(start, stop, READING_TURN)]
