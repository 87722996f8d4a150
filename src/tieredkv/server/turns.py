"""Which answers have a row of the batch, and which prompt is read next."""

from collections.abc import Iterator

from tieredkv.server.job import Job, Running
from tieredkv.server.schema import CHAT_TOKENS

TURN = 16  # steps of decoding after which an answer gives its row to one that waits
CHUNK_WORK = 8  # the steps that reading a chunk counts for
PATIENCE = 8  # rounds for which a prompt gives way to shorter ones


class Turns:
    """Round robin. An answer that is set aside keeps its state, and goes to the back of the queue."""

    def __init__(self, batch: int, states: int) -> None:
        """Those that are set aside take the places of some of the `states` that are kept in memory."""
        self.waiting: list[Job] = []
        self.running: list[Running] = []
        self.aside: dict[Job, Running] = {}  # they are among the waiting too
        room = states - states // 4
        self._batch, self._most_begun = batch, batch + room
        # Answers that may never end leave some places to those that will.
        self._most_long = self._most_begun - max(1, room // 4)

    def finished(self) -> list[Running]:
        """Takes out the jobs that are over, and gives those that had begun."""
        over = [each for each in [*self.running, *self.aside.values()] if each.job.is_over]
        self.drop([each.job for each in over])
        return over

    def drop(self, jobs: list[Job]) -> None:
        self.running = [each for each in self.running if each.job not in jobs]
        self.aside = {job: each for job, each in self.aside.items() if job not in jobs}

    def starters(self) -> Iterator[Job]:
        """Hands out the rows that can be had. The caller adds each job that it is given to `running`, or ends it."""
        for job in list(self.waiting):
            tired = max(self.running, key=lambda each: each.work) if len(self.running) >= self._batch else None
            if tired and tired.work < TURN:
                return
            if job.is_over or not (job in self.aside or self._can_begin(job)):
                continue
            if tired:
                self.running.remove(tired)
                self.aside[tired.job], tired.work = tired, 0
                self.waiting.append(tired.job)
            self.waiting.remove(job)
            if job in self.aside:
                self.running.append(self.aside.pop(job))
            else:
                yield job

    def _can_begin(self, job: Job) -> bool:
        if job.follows and job.follows.is_reading and not job.follows.is_over:
            return False
        begun = [*(each.job for each in self.running), *self.aside]
        if len(begun) < self._batch:
            return True
        # A request's further choices take only spare rows, or a few requests would use up all the places.
        if len(begun) >= self._most_begun or any(each.request is job.request for each in begun):
            return False
        return not _is_long(job) or sum(map(_is_long, begun)) < self._most_long


def next_to_read(reading: list[Running]) -> Running:
    """The shortest, so that a document holds up no chat; but a stream of chats must not hold up a document for ever."""
    chosen = max(reading, key=lambda each: each.passed_over)
    if chosen.passed_over < PATIENCE:
        chosen = min(reading, key=lambda each: len(each.trail) - each.cache.tokens_seen)
    for each in reading:
        each.passed_over = 0 if each is chosen else each.passed_over + 1
    return chosen


def _is_long(job: Job) -> bool:
    return job.answer.most_tokens > CHAT_TOKENS
