"""One choice of a request, and its progress."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from tieredkv.server.capacity import MemoryUse
from tieredkv.server.claims import ANYONE, Owner
from tieredkv.server.prompt import Prompt, TokenSequence
from tieredkv.server.search import Found
from tieredkv.session.drafts import Drafter
from tieredkv.session.reply import Output, Reply
from tieredkv.session.turn import Branch, Turn


class End(NamedTuple):
    reason: str
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int = 0  # among those
    stop_string: str | None = None  # that ended it
    cited: tuple[int, ...] | None = ()  # see `Found.cited`
    memory: MemoryUse = MemoryUse()


Event = Output | End | Exception


@dataclass(eq=False)
class Job:
    """One choice of a request."""

    prompt: Prompt
    reply: Reply
    nbytes: int  # the most that its states can take
    send: Callable[[Event], None] = field(init=False)  # set by whoever submits it
    follows: "Job | None" = None  # has the same prompt, so it is left to prefill that first
    is_over: bool = False  # any thread may set it
    is_prefilling: bool = True
    found: Found = field(default_factory=Found)
    drafter: Drafter | None = None
    request: object = None  # the same for all that were submitted together
    owner: Owner = ANYONE  # of the states that it leaves behind

    @property
    def branch(self) -> Branch | None:
        return self.found.branch

    @property
    def pending(self) -> int:
        """The tokens at the end of its prompt that no kept state may hold."""
        return self.branch.replaces if self.branch else 1


@dataclass(eq=False)
class Running:
    job: Job
    turn: Turn
    sequence: TokenSequence  # the prompt and the reply, by which the turn's states are named
    prompt_tokens: int
    cached_tokens: int
    checkpoints: deque[int]  # the positions, still to come, at which a state is kept
    passed_over: int = 0  # iterations since its last chunk of prefill
    work: int = 0  # in decode steps, since it got its row
