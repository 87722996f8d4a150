"""The one thread that runs the model. Each round reads a chunk of one prompt, and decodes a token of every answer."""

import logging
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from tieredkv import hf
from tieredkv.errors import TieredKVError
from tieredkv.server.answer import Answer, ToolCall
from tieredkv.server.prompt import Prompt, Trail
from tieredkv.server.store import Store
from tieredkv.stream.stream import CHUNK

NEAR = 32  # tokens that are quicker to read again than to stop for
PATIENCE = 8  # rounds for which a prompt gives way to shorter ones
_log = logging.getLogger(__name__)


class End(NamedTuple):
    reason: str
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


Event = str | ToolCall | End | Exception


@dataclass(eq=False)
class Job:
    """One choice of a request."""

    prompt: Prompt
    answer: Answer
    send: Callable[[Event], None] = field(init=False)  # set by whoever submits it
    follows: "Job | None" = None  # has the same prompt, so it is left to read that first
    is_over: bool = False  # any thread may set it
    is_reading: bool = True


@dataclass(eq=False)
class _Running:
    job: Job
    cache: hf.TieredCache
    trail: Trail
    prompt_tokens: int
    cached_tokens: int
    stops: deque[int] = field(default_factory=deque)  # the positions, still to come, at which a state is kept
    passed_over: int = 0  # rounds since it was last read


class Engine:
    def __init__(self, model: Any, store: Store, batch: int, compile: bool) -> None:
        self.store, self.batch = store, batch
        self.waiting: list[Job] = []
        self.running: list[_Running] = []
        self.totals: Counter[str] = Counter()
        self._model = model
        self._compiled = hf.CompiledStep(model) if compile else None
        self._joined: tuple[list[_Running], hf.TieredCache] | None = None
        self._changed, self._stopping = threading.Condition(), False
        self._thread = threading.Thread(target=self._run, name="tieredkv engine", daemon=True)

    @torch.no_grad()
    def start(self) -> None:
        """Compiles what the first request would have to."""
        hf.read(self._model, [0] * min(NEAR, self.store.empty.architecture.limit), self.store.pinned(0))
        for rows in (1, 2)[: self.batch]:
            self._step([[0]] * rows, hf.TieredCache.joined([self.store.pinned(0) for _ in range(rows)]))
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def stop(self) -> None:
        """Returns when every state in memory has been saved."""
        with self._changed:
            self._stopping = True
            self._changed.notify()
        self._thread.join()

    def submit(self, jobs: list[Job]) -> None:
        with self._changed:
            self.waiting += jobs
            self._changed.notify()

    @torch.no_grad()
    def _run(self) -> None:
        while not self._stopping:
            self._release()
            self._admit()
            if reading := [each for each in self.running if each.stops and not each.job.is_over]:
                chosen = _take_turn(reading)
                with self._failing([chosen.job]):
                    self._read(chosen)
            if decoding := [each for each in self.running if not each.stops and not each.job.is_over]:
                with self._failing([each.job for each in decoding]):
                    self._decode(sorted(decoding, key=lambda each: each.job.prompt.pins))
            if not (self.running or self.waiting or self.store.save_one()):
                with self._changed:
                    self._changed.wait_for(lambda: self.waiting or self._stopping)
        self._release()
        while self.store.save_one(newest=False):
            pass

    def _admit(self) -> None:
        with self._changed:
            self.waiting = [job for job in self.waiting if not job.is_over]
            ready = [
                job for job in self.waiting if not job.follows or job.follows.is_over or not job.follows.is_reading
            ]
            admitted = ready[: self.batch - len(self.running)]
            self.waiting = [job for job in self.waiting if job not in admitted]
        for job in admitted:
            with self._failing([job]):
                cache, trail = self.store.resume(job.prompt)
                stops = _stops(job.prompt, trail, cache.tokens_seen)
                self.running.append(_Running(job, cache, trail, len(trail), cache.tokens_seen, stops))
                self.totals.update(prompt_tokens=len(trail), cached_tokens=cache.tokens_seen)
                job.is_reading = bool(stops)

    def _release(self) -> None:
        """The state is kept even if the client has gone: it may ask again."""
        for each in [each for each in self.running if each.job.is_over]:
            self.running.remove(each)
            self._joined = None
            if each.cache.tokens_seen > each.cached_tokens:
                with self._failing([]):
                    self.store.keep(each.trail.key(each.cache.tokens_seen), each.cache)

    def _read(self, running: _Running) -> None:
        cache, start = running.cache, running.cache.tokens_seen
        ids = running.trail.between(start, min(start + CHUNK, running.stops[0]))
        hf.read(self._model, ids, cache)
        if cache.tokens_seen == running.stops[0]:
            self.store.keep(running.trail.key(running.stops.popleft()), cache.fork())
            running.job.is_reading = bool(running.stops)

    def _decode(self, rows: list[_Running]) -> None:
        if not self._joined or self._joined[0] != rows:
            self._joined = rows, hf.TieredCache.joined([each.cache for each in rows])
        ids = [each.trail.between(len(each.trail) - 1, len(each.trail)) for each in rows]
        self.totals.update(decode_steps=1, completion_tokens=len(rows))
        for each, logits in zip(rows, self._step(ids, self._joined[1]), strict=True):
            job, answer = each.job, each.job.answer
            with self._failing([job]):
                token, ready = answer.advance(logits)
                each.trail.append(token)
                for event in ready:
                    job.send(event)
                if answer.finish_reason:
                    job.is_over = True
                    job.send(End(answer.finish_reason, each.prompt_tokens, each.cached_tokens, answer.tokens))

    def _step(self, ids: list[list[int]], cache: hf.TieredCache) -> torch.Tensor:
        inputs = torch.tensor(ids, device=hf.input_device(self._model))
        return self._compiled(inputs, cache) if self._compiled else hf.predict(self._model, inputs, cache)

    @contextmanager
    def _failing(self, jobs: list[Job]) -> Iterator[None]:
        """A fault ends these jobs, whose states cannot be trusted, and not the server."""
        try:
            yield
        except Exception as error:
            if not isinstance(error, TieredKVError):
                _log.exception("a request failed")
            self.running, self._joined = [each for each in self.running if each.job not in jobs], None
            for job in jobs:
                job.is_over = True
                job.send(error)


def _take_turn(reading: list[_Running]) -> _Running:
    """The shortest, so that a document holds up no chat; but a stream of chats must not hold up a document for ever."""
    chosen = max(reading, key=lambda each: each.passed_over)
    if chosen.passed_over < PATIENCE:
        chosen = min(reading, key=lambda each: each.prompt_tokens - each.cache.tokens_seen)
    for each in reading:
        each.passed_over = 0 if each is chosen else each.passed_over + 1
    return chosen


def _stops(prompt: Prompt, trail: Trail, start: int) -> deque[int]:
    """Where other requests are likely to part from this one. The last token is left for the first step of decoding."""
    last = len(trail) - 1
    # After the instructions; before the last message; before a question at the end of a long one.
    wanted = [prompt.pins, trail.position(prompt.last_message), last - CHUNK if last - start > 2 * CHUNK else 0]
    stops = [start]
    for position in sorted(wanted):
        if position < last and position > stops[-1] + NEAR * (position != prompt.pins):
            stops.append(position)
    return deque(stops[1:] + [last] * (last > start))
