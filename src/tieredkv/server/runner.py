"""The model's one thread. An iteration prefills a chunk of one prompt, and takes a decode step of each answer.

The two are separate steps, so that a row's logits do not depend on its neighbours.
"""

import logging
import threading
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager

from tieredkv.errors import TieredKVError
from tieredkv.runtimes.base import Runtime
from tieredkv.server.capacity import MemoryUse
from tieredkv.server.job import End, Job, Running
from tieredkv.server.prompt import TokenSequence
from tieredkv.server.scheduler import CHUNK_WORK, Scheduler, next_to_prefill
from tieredkv.server.store import Store
from tieredkv.session.turn import CHUNK, Context, Turn

NEAR = 32  # tokens that are quicker to prefill again than to keep a state for
_log = logging.getLogger(__name__)


class Runner:
    def __init__(self, runtime: Runtime, store: Store, batch: int) -> None:
        self._runtime, self.store, self.batch = runtime, store, batch
        self.scheduler = Scheduler(batch, store.most_states, store.most_bytes)
        self.totals: Counter[str] = Counter()
        self._arrived: list[Job] = []  # other threads change only this and the next, so they never wait for the model
        self._deletions: list[Future[None]] = []
        self._changed, self._stopping = threading.Condition(), False
        self._thread = threading.Thread(target=self._run, name="tieredkv runner", daemon=True)

    def start(self) -> None:
        """Compiles what the first request would have to."""
        prompt = [0] * min(NEAR, self.store.empty.architecture.limit)
        self._runtime.step([(self.store.pinned(0), prompt)], logits=False)
        for rows in (1, 2)[: self.batch]:
            self._runtime.step([(self.store.pinned(0), [0]) for _ in range(rows)])
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    @property
    def waiting(self) -> list[Job]:
        with self._changed:
            return self.scheduler.waiting + self._arrived

    @property
    def running(self) -> list[Running]:
        return self.scheduler.running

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

    def drop_abandoned(self) -> Future[None]:
        """Has the store drop the states that only deleted responses need."""
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()  # so that a client which leaves cannot cancel it
        with self._changed:
            self._deletions.append(done)
            self._changed.notify()
        return done

    def _run(self) -> None:
        while not self._stopping:
            self._release()
            self._admit()
            if prefilling := [each for each in self.running if each.turn.to_prefill and not each.job.is_over]:
                chosen = next_to_prefill(prefilling)
                with self._failing([chosen.job]):
                    self._prefill(chosen)
            if decoding := [each for each in self.running if not each.turn.to_prefill and not each.job.is_over]:
                with self._failing([each.job for each in decoding]):
                    self._decode(sorted(decoding, key=lambda each: each.job.prompt.pins))
            if not (self.running or self.scheduler.preempted or self.waiting or self.store.save_one()):
                with self._changed:
                    self._changed.wait_for(lambda: self._arrived or self._deletions or self._stopping)
        self._release()
        while self.store.save_one(newest=False):
            pass

    def _admit(self) -> None:
        with self._changed:
            self.scheduler.waiting = [job for job in self.waiting if not job.is_over]
            self._arrived = []
        for job in self.scheduler.schedule():
            with self._failing([job]):
                self._start_job(job)
        self._lend()

    def _lend(self) -> None:
        """Kept states give way as those of the jobs grow. Most answers end long before they take all that they may."""
        preempted = self.scheduler.preempted.values()
        with self._failing([]):
            self.store.lend(len(preempted), sum(each.turn.nbytes for each in [*self.running, *preempted]))

    def _start_job(self, job: Job) -> None:
        cache, sequence = self.store.resume(job.prompt, job.pending, job.owner)
        length, cached = len(sequence), cache.tokens_seen
        context = Context(self._runtime, cache, sequence.between(cached, length))
        turn = Turn(context, job.reply, job.branch, drafter=job.drafter)
        checkpoints = _checkpoints(job, sequence, cached)
        job.is_prefilling = bool(checkpoints)
        self.running.append(Running(job, turn, sequence, length, cached, checkpoints))
        self.totals.update(prompt_tokens=length, cached_tokens=cached)

    def _release(self) -> None:
        """Keeps the states of the jobs that are over, even if the client has gone: it may ask again."""
        with self._changed:  # first, since a response can be deleted as soon as its job is over
            deletions, self._deletions = self._deletions, []
        if finished := self.scheduler.finished():
            self._lend()  # or their states would count twice
        for each in finished:
            cache = each.turn.context.cache
            if cache.tokens_seen > each.cached_tokens:
                with self._failing([]):
                    self.store.keep(each.sequence.key(cache.tokens_seen), cache, each.job.owner)
        for done in deletions:
            with self._failing([]):
                self.store.drop_abandoned()
            done.set_result(None)

    def _prefill(self, running: Running) -> None:
        turn, checkpoints = running.turn, running.checkpoints
        cache = turn.context.cache
        turn.prefill(checkpoints[0] - cache.tokens_seen if checkpoints else CHUNK)
        running.work += CHUNK_WORK
        if checkpoints and checkpoints[0] == cache.tokens_seen:
            self.store.keep(running.sequence.key(checkpoints.popleft()), cache.fork(), running.job.owner)
            running.job.is_prefilling = bool(checkpoints)
        self._end_if_over(running)

    def _decode(self, rows: list[Running]) -> None:
        self.totals.update(decode_steps=1)
        for each, logits in zip(rows, Turn.predict([each.turn for each in rows]), strict=True):
            each.work += 1
            with self._failing([each.job]):
                ids, written = each.job.reply.ids, len(each.job.reply.ids)
                outputs = each.turn.advance(logits)
                each.sequence.extend(ids[written:])
                self.totals.update(completion_tokens=len(ids) - written)
                for output in outputs:
                    each.job.send(output)
                self._end_if_over(each)

    def _end_if_over(self, running: Running) -> None:
        job, reply = running.job, running.job.reply
        if reply.finish_reason and not running.turn.to_prefill:
            job.is_over = True
            counts = running.prompt_tokens, running.cached_tokens, len(reply.ids), reply.thought_tokens
            memory = MemoryUse.of(running.turn.context.cache, len(running.sequence), job.prompt.pins)
            job.send(End(reply.finish_reason, *counts, reply.stop_string, job.found.cited(reply.text), memory))

    @contextmanager
    def _failing(self, jobs: list[Job]) -> Iterator[None]:
        """A fault ends these jobs, whose states cannot be trusted, and not the server."""
        try:
            yield
        except Exception as error:
            if not isinstance(error, TieredKVError):
                _log.exception("a request failed")
            self.scheduler.drop(jobs)
            for job in jobs:
                job.is_over = True
                job.send(error)


def _checkpoints(job: Job, sequence: TokenSequence, start: int) -> deque[int]:
    """The positions at which to keep a state: where other requests are likely to diverge from this one.

    The last is where passages begin, or else before the last token, which is left for the first decode step.
    """
    prompt, last = job.prompt, len(sequence) - job.pending
    # After the instructions; before the last message; before a question at the end of a long one.
    wanted = [prompt.opening, sequence.position(prompt.last_message), last - CHUNK if last - start > 2 * CHUNK else 0]
    checkpoints = [start]
    for position in sorted(wanted):
        if position < last and position > checkpoints[-1] + NEAR * (position != prompt.opening):
            checkpoints.append(position)
    return deque(checkpoints[1:] + [last] * (last > (checkpoints[-1] + NEAR if job.branch else start)))
