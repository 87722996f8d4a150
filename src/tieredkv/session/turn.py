"""Takes one turn through the model: prefill the prompt, decode the reply, and commit it to the memory.

The server interleaves the steps of many turns. A `Stream` runs one at a time.
"""

import time
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise, takewhile
from typing import NamedTuple, Self

from tieredkv import interrupts
from tieredkv.errors import InputError
from tieredkv.memory.cache import Cache
from tieredkv.runtimes.base import Runtime
from tieredkv.session.drafts import LONGEST, Drafter
from tieredkv.session.reply import Output, Reply
from tieredkv.session.sampling import RECENT, Logits

CHUNK = 256  # tokens in one step of prefill, which bounds the activations


class Context:
    """A cache, and the tokens that wait to go through it. The last one always waits, to give the next logits."""

    def __init__(self, runtime: Runtime, cache: Cache, pending: Iterable[int] = (), recent: Iterable[int] = ()) -> None:
        self.runtime, self.cache = runtime, cache
        self.pending = array("q", pending)  # a list would take five times the memory
        self.recent = deque(recent, RECENT)  # the last that the cache has read

    def __len__(self) -> int:
        return self.cache.tokens_seen + len(self.pending)

    def prefill(self, whole_chunks: bool = False) -> None:
        """Reads all but the last pending token. With `whole_chunks` it leaves a part of a chunk for more to join."""
        while len(self.pending) > (CHUNK if whole_chunks else 1):
            step([self], min(CHUNK, len(self.pending) - 1), logits=False)

    @property
    def room_for_draft(self) -> int:
        """How many tokens can follow the pending one, and be taken back with no copy of the cache."""
        model = self.cache.architecture
        if model.mixers:
            return 0
        return min(self.cache.memory.only_row().tokens_in_place, model.limit - self.cache.tokens_seen) - 1

    def follow_cache(self, seen: int) -> None:
        """Moves on past the pending tokens that the cache has read since it had `seen` so many."""
        taken = self.cache.tokens_seen - seen
        self.recent.extend(self.pending[:taken])
        del self.pending[:taken]


def step(contexts: Sequence[Context], count: int, logits: bool) -> Sequence[Logits]:
    """Runs the next `count` pending tokens of each context through the model, as one batch."""
    runtime = contexts[0].runtime
    rows = [(context.cache, context.pending[:count].tolist()) for context in contexts]
    _require_known(runtime, rows)
    before = [context.cache.tokens_seen for context in contexts]
    try:
        return list(runtime.step(rows, logits))
    finally:
        # Go by the cache: Ctrl-C can come after the last layer has taken some or all of the tokens.
        for context, seen in zip(contexts, before, strict=True):
            context.follow_cache(seen)


def _require_known(runtime: Runtime, rows: Sequence[tuple[Cache, list[int]]]) -> None:
    if (highest := max(max(ids) for _, ids in rows)) >= runtime.vocab_size:
        raise InputError(f"the tokenizer is not this model's: it gave id {highest} of {runtime.vocab_size}")


class _Pass(NamedTuple):
    """A decode step, as one of its turns sees it."""

    context: Context
    draft: list[int]
    seen: int  # by the cache before it
    written: int  # of the reply before it


class Branch(NamedTuple):
    """Another ending for a prompt, such as one with passages, which only the reply gets to see."""

    replaces: int  # tokens at the end of the prompt
    ids: list[int]

    @classmethod
    def between(cls, prompt: Sequence[int], shown: Sequence[int]) -> Self:
        """What turns `prompt` into `shown`. Each keeps at least its last token to itself."""
        shared = max(0, min(shared_length(prompt, shown), len(prompt) - 1, len(shown) - 1))
        return cls(len(prompt) - shared, list(shown[shared:]))


def shared_length(left: Iterable[object], right: Iterable[object]) -> int:
    """The length of their common start."""
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(left, right, strict=False)))


class Turn:
    """The prompt waits in `context`, which has the reply too when the turn is over.

    With a `branch`, the reply is decoded on a fork of the cache. The commit then drops the fork, and queues the reply
    behind the plain prompt: by `read_back`, or else token for token.

    With a `drafter`, a decode step also reads a draft. Each token is still drawn from its own logits, and the step
    goes on while that gives the draft's next, so drafts do not change what is sampled. The rest is taken back.
    """

    def __init__(
        self,
        context: Context,
        reply: Reply,
        branch: Branch | None = None,
        read_back: Callable[[Reply], None] | None = None,
        drafter: Drafter | None = None,
    ) -> None:
        self.context, self.reply, self.branch, self._read_back = context, reply, branch, read_back
        self.drafter = drafter
        self._fork: Context | None = None
        self._pass: _Pass | None = None  # between `predict` and `advance`

    @property
    def to_prefill(self) -> int:
        """The tokens to read before the next one can be decoded, or after the reply before the turn is over."""
        if self.branch and self._fork is None:
            return len(self.context.pending) - self.branch.replaces + len(self.branch.ids) - 1
        return max(0, len(self._current().pending) - 1)

    @property
    def nbytes(self) -> int:
        """What its caches take now."""
        return self.context.cache.nbytes + (self._fork.cache.nbytes if self._fork is not None else 0)

    def prefill(self, most: int = CHUNK) -> None:
        """Reads one chunk, of at most `most` tokens."""
        context = self._current()
        kept_back = self.branch.replaces if self.branch and context is self.context else 1
        step([context], min(CHUNK, most, len(context.pending) - kept_back), logits=False)

    @staticmethod
    def predict(turns: Sequence["Turn"]) -> list[Sequence[Logits]]:
        """One decode step for turns that have nothing to prefill. Each must then be given its logits, by `advance`."""
        rows, drafted, expected = [], 0, float(len(turns))
        for turn in turns:
            context, draft = turn._current(), list[int]()
            if turn.drafter:
                most = min(turn.reply.max_tokens - len(turn.reply.ids) - 1, context.room_for_draft)
                draft, expected = turn.drafter.draft(most, len(turns), drafted, expected)
            if draft:
                context.cache.memory.only_row().set_mark(1 + len(draft))
            turn._pass = _Pass(context, draft, context.cache.tokens_seen, len(turn.reply.ids))
            rows.append((context.cache, [context.pending[0], *draft]))
            drafted += len(draft)
        runtime, started = turns[0].context.runtime, time.perf_counter()
        _require_known(runtime, rows)
        logits = runtime.predict(rows, range(len(rows) + drafted)) if drafted else runtime.step(rows, True)
        for costs in {turn.drafter.costs for turn in turns if turn.drafter}:
            costs.note(len(rows), drafted, time.perf_counter() - started)
        bounds = pairwise(accumulate((len(ids) for _, ids in rows), initial=0))
        return [list(logits[start:stop]) for start, stop in bounds]

    def advance(self, logits: Sequence[Logits]) -> list[Output]:
        """Samples the next token and those that the draft has right, and returns what can now be shown of the reply."""
        assert self._pass
        outputs, reply = list[Output](), self.reply
        try:
            for own, drafted in zip(logits, [*self._pass.draft, None], strict=True):
                outputs += reply.advance(own)
                if self.drafter:
                    self.drafter.add(reply.ids[-1])
                if reply.finish_reason or reply.ids[-1] != drafted:
                    break
        finally:
            self._end_pass()
        if reply.finish_reason:
            self.commit()
        return outputs

    def prepare_to_decode(self) -> None:
        """Does the slow work before a decode step, in which Ctrl-C must not be put off."""
        while self.to_prefill:
            self.prefill()
        self.context.runtime.calibrate_for(self._current().cache, 1 + LONGEST)

    def decode(self) -> list[Output]:
        """For a turn that runs alone: prefills what is left, and advances by one step."""
        self.prepare_to_decode()
        with self.context.runtime.uninterrupted():
            try:
                return self.advance(self.predict([self])[0])
            finally:
                self._end_pass()

    def _end_pass(self) -> None:
        """Leaves the reply's last token pending, and the cache just before it, even if the step was interrupted."""
        if not self._pass:
            return
        with interrupts.put_off():
            context, draft, seen, written = self._pass
            self._pass, new, row = None, self.reply.ids[written:], context.cache.memory.only_row()
            if draft and not row.is_stepping:
                row.take_back(context.cache.tokens_seen - seen - len(new))
            context.pending.extend(new)
            context.follow_cache(seen)

    def commit(self) -> None:
        """Ends the reply where it is. The context may then have tokens to prefill."""
        if not self.branch:
            return
        self.branch = self._fork = None
        if self._read_back:
            self._read_back(self.reply)
        else:
            self.context.pending.extend(self.reply.ids)

    def _current(self) -> Context:
        """The context that the next step is on. The fork is made once the shared part of the prompt has been read."""
        context = self.context
        if self.branch and self._fork is None and len(context.pending) <= self.branch.replaces:
            self._fork = Context(context.runtime, context.cache.fork(), self.branch.ids)
        return context if self._fork is None else self._fork
