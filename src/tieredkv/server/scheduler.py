"""Which jobs have a row of the batch, and which prompt is prefilled next."""

from collections.abc import Iterator

from tieredkv.server.job import Job, Running
from tieredkv.server.schema import CHAT_TOKENS

TIME_SLICE = 16  # decode steps after which a job gives its row to one that waits
CHUNK_WORK = 8  # the decode steps that a chunk of prefill counts for
PATIENCE = 8  # iterations for which a prompt gives way to shorter ones


class Scheduler:
    """Round robin. A preempted job keeps its state, and goes to the back of the queue."""

    def __init__(self, batch: int, states: int, nbytes: int) -> None:
        """`states` and `nbytes` are what the store may have in memory. Jobs take up to three quarters of the states.

        Long answers may reserve three quarters of the bytes, and so may short ones, so neither keeps the others out.
        """
        self.waiting: list[Job] = []
        self.running: list[Running] = []
        self.preempted: dict[Job, Running] = {}  # they are among the waiting too
        spare = states - states // 4
        self._batch, self._most_started = batch, batch + spare
        self._most_bytes, self._most_bytes_of_a_kind = nbytes, nbytes - nbytes // 4
        # Answers that may never end leave some places to those that will.
        self._most_long = self._most_started - max(1, spare // 4)

    @property
    def _started(self) -> list[Job]:
        return [*(each.job for each in self.running), *self.preempted]

    def finished(self) -> list[Running]:
        """Takes out the jobs that are over, and gives those that had started."""
        over = [each for each in [*self.running, *self.preempted.values()] if each.job.is_over]
        self.drop([each.job for each in over])
        return over

    def drop(self, jobs: list[Job]) -> None:
        self.running = [each for each in self.running if each.job not in jobs]
        self.preempted = {job: each for job, each in self.preempted.items() if job not in jobs}

    def schedule(self) -> Iterator[Job]:
        """Hands out the rows that can be had. The caller adds each job that it is given to `running`, or ends it."""
        held_back: set[bool] = set()  # by `_is_long`: a job that waits for memory must not be overtaken for ever
        for job in list(self.waiting):
            victim = max(self.running, key=lambda each: each.work) if len(self.running) >= self._batch else None
            if victim and victim.work < TIME_SLICE:
                return
            if job.is_over or not (job in self.preempted or self._can_start(job)):
                continue
            if job not in self.preempted:
                if _is_long(job) not in held_back:
                    held_back |= self._kinds_in_the_way(job)
                if _is_long(job) in held_back:
                    continue
            if victim:
                self.running.remove(victim)
                self.preempted[victim.job], victim.work = victim, 0
                self.waiting.append(victim.job)
            self.waiting.remove(job)
            if job in self.preempted:
                self.running.append(self.preempted.pop(job))
            else:
                yield job

    def _kinds_in_the_way(self, job: Job) -> set[bool]:
        """Empty if there is memory for it. A job that runs alone may take any amount."""
        started, kind = self._started, _is_long(job)
        alike = [each.nbytes for each in started if _is_long(each) == kind]
        if alike and sum(alike) + job.nbytes > self._most_bytes_of_a_kind:
            return {kind}
        if started and sum(each.nbytes for each in started) + job.nbytes > self._most_bytes:
            return {True, False}
        return set()

    def _can_start(self, job: Job) -> bool:
        if job.follows and job.follows.is_prefilling and not job.follows.is_over:
            return False
        started = self._started
        if len(started) < self._batch:
            return True
        # A request's further choices take only spare rows, or a few requests would use up all the places.
        if len(started) >= self._most_started or any(each.request is job.request for each in started):
            return False
        return not _is_long(job) or sum(map(_is_long, started)) < self._most_long


def next_to_prefill(prefilling: list[Running]) -> Running:
    """The shortest, so that a document holds up no chat; but a stream of chats must not hold up a document for ever."""
    chosen = max(prefilling, key=lambda each: each.passed_over)
    if chosen.passed_over < PATIENCE:
        chosen = min(prefilling, key=lambda each: each.turn.to_prefill)
    for each in prefilling:
        each.passed_over = 0 if each is chosen else each.passed_over + 1
    return chosen


def _is_long(job: Job) -> bool:
    return job.reply.max_tokens > CHAT_TOKENS
