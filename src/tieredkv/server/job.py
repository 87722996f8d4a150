"""One choice of a request, and how far the engine has come with it."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tieredkv.archive.passage import Passage
from tieredkv.runtimes import hf
from tieredkv.server.answer import Answer
from tieredkv.server.calls import ToolCall
from tieredkv.server.prompt import Detour, Prompt, Trail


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
    passages: Sequence[Passage] | None = None  # what the archive gave, if it was searched
    detour: Detour | None = None  # the end of the prompt, with those passages in it
    request: object = None  # the same for all that were submitted together


@dataclass(eq=False)
class Running:
    job: Job
    cache: hf.TieredCache
    trail: Trail
    prompt_tokens: int
    cached_tokens: int
    stops: deque[int] = field(default_factory=deque)  # the positions, still to come, at which a state is kept
    passed_over: int = 0  # rounds since it was last read
    work: int = 0  # in steps of decoding, since it got its row
    lasting: tuple[hf.TieredCache, Trail] | None = None  # where it left the client's prompt, while it is on a detour
