"""The one thread that runs the model. Each round reads a chunk of one prompt, and decodes a token of every answer."""

import logging
import threading
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from tieredkv.errors import TieredKVError
from tieredkv.runtimes import hf
from tieredkv.server.job import End, Event, Job, Running
from tieredkv.server.prompt import Trail
from tieredkv.server.store import Store
from tieredkv.server.turns import CHUNK_WORK, Turns, next_to_read
from tieredkv.stream.stream import CHUNK

__all__ = ["End", "Engine", "Event", "Job"]

NEAR = 32  # tokens that are quicker to read again than to stop for
_log = logging.getLogger(__name__)


class Engine:
    def __init__(self, model: Any, store: Store, batch: int, compile: bool) -> None:
        self.store, self.batch = store, batch
        self.turns = Turns(batch, store.most_states)
        self.totals: Counter[str] = Counter()
        self._model = model
        self._compiled = hf.CompiledStep(model) if compile else None
        self._joined: tuple[list[Running], hf.TieredCache] | None = None
        self._arrived: list[Job] = []  # all that other threads change, so they never wait for the model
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

    @property
    def waiting(self) -> list[Job]:
        with self._changed:
            return self.turns.waiting + self._arrived

    @property
    def running(self) -> list[Running]:
        return self.turns.running

    def stop(self) -> None:
        """Returns when every state in memory has been saved."""
        with self._changed:
            self._stopping = True
            self._changed.notify()
        self._thread.join()

    def submit(self, jobs: list[Job]) -> None:
        """`jobs` are the choices of one request."""
        request = object()
        for job in jobs:
            job.request = request
        with self._changed:
            self._arrived += jobs
            self._changed.notify()

    @torch.no_grad()
    def _run(self) -> None:
        while not self._stopping:
            self._release()
            self._admit()
            if reading := [each for each in self.running if each.stops and not each.job.is_over]:
                chosen = next_to_read(reading)
                with self._failing([chosen.job]):
                    self._read(chosen)
            if decoding := [each for each in self.running if not each.stops and not each.job.is_over]:
                with self._failing([each.job for each in decoding]):
                    self._decode(sorted(decoding, key=lambda each: each.job.prompt.pins))
            if not (self.running or self.turns.aside or self.waiting or self.store.save_one()):
                with self._changed:
                    self._changed.wait_for(lambda: self._arrived or self._stopping)
        self._release()
        while self.store.save_one(newest=False):
            pass

    def _admit(self) -> None:
        with self._changed:
            self.turns.waiting = [job for job in self.waiting if not job.is_over]
            self._arrived = []
        for job in self.turns.starters():
            with self._failing([job]):
                self._begin(job)
        with self._failing([]):
            self.store.lend(len(self.turns.aside))

    def _begin(self, job: Job) -> None:
        cache, trail = self.store.resume(job.prompt, job.detour.back if job.detour else 1)
        running = Running(job, cache, trail, len(trail), cache.tokens_seen, _stops(job, trail, cache.tokens_seen))
        self.running.append(running)
        self.totals.update(prompt_tokens=len(trail), cached_tokens=cache.tokens_seen)
        if not running.stops:
            self._after_reading(running, cache.fork() if job.detour else cache)

    def _release(self) -> None:
        """The state is kept even if the client has gone: it may ask again."""
        for each in self.turns.finished():
            self._joined = None
            if each.cache.tokens_seen > each.cached_tokens and not each.lasting:
                with self._failing([]):
                    self.store.keep(each.trail.key(each.cache.tokens_seen), each.cache)

    def _read(self, running: Running) -> None:
        cache, start = running.cache, running.cache.tokens_seen
        hf.read(self._model, running.trail.between(start, min(start + CHUNK, running.stops[0])), cache)
        running.work += CHUNK_WORK
        if cache.tokens_seen < running.stops[0]:
            return
        running.stops.popleft()
        if running.job.answer.finish_reason:
            self._end(running)
        elif not running.lasting:
            self.store.keep(running.trail.key(cache.tokens_seen), kept := cache.fork())
            if not running.stops:
                self._after_reading(running, kept)

    def _after_reading(self, running: Running, kept: hf.TieredCache) -> None:
        """Passages are read from here on, so `kept`, a copy of the state, is what the next turn builds on."""
        running.job.is_reading = False
        if detour := running.job.detour:
            running.lasting = kept, running.trail
            running.trail = running.trail.branch(kept.tokens_seen, detour)
            if (last := len(running.trail) - 1) > kept.tokens_seen:
                running.stops.append(last)

    def _decode(self, rows: list[Running]) -> None:
        if not self._joined or self._joined[0] != rows:
            self._joined = rows, hf.TieredCache.joined([each.cache for each in rows])
        ids = [each.trail.between(len(each.trail) - 1, len(each.trail)) for each in rows]
        self.totals.update(decode_steps=1, completion_tokens=len(rows))
        for each, logits in zip(rows, self._step(ids, self._joined[1]), strict=True):
            job, answer = each.job, each.job.answer
            each.work += 1
            with self._failing([job]):
                token, ready = answer.advance(logits)
                each.trail.append(token)
                for event in ready:
                    job.send(event)
                if answer.finish_reason and each.lasting:
                    self._catch_up(each, *each.lasting)
                elif answer.finish_reason:
                    self._end(each)

    def _catch_up(self, running: Running, kept: hf.TieredCache, trail: Trail) -> None:
        """Have the lasting state read the question and the answer, as if there had been no passages."""
        written = len(running.trail)
        for token in running.trail.between(written - running.job.answer.tokens, written):
            trail.append(token)
        running.cache, running.trail, running.lasting, self._joined = kept.fork(), trail, None, None
        running.stops.append(len(trail) - 1)

    def _end(self, running: Running) -> None:
        job, answer = running.job, running.job.answer
        assert answer.finish_reason
        job.is_over = True
        job.send(End(answer.finish_reason, running.prompt_tokens, running.cached_tokens, answer.tokens))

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
            self.turns.drop(jobs)
            self._joined = None
            for job in jobs:
                job.is_over = True
                job.send(error)


def _stops(job: Job, trail: Trail, start: int) -> deque[int]:
    """Where other requests are likely to part from this one.

    The last is where a detour begins, or else before the last token, which is left for the first step of decoding.
    """
    prompt, last = job.prompt, len(trail) - (job.detour.back if job.detour else 1)
    # After the instructions; before the last message; before a question at the end of a long one.
    wanted = [prompt.opening, trail.position(prompt.last_message), last - CHUNK if last - start > 2 * CHUNK else 0]
    stops = [start]
    for position in sorted(wanted):
        if position < last and position > stops[-1] + NEAR * (position != prompt.opening):
            stops.append(position)
    return deque(stops[1:] + [last] * (last > (stops[-1] + NEAR if job.detour else start)))
