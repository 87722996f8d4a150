"""Searches the served documents and a chat's own history for its question, and puts the passages in its prompt."""

import logging
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import NamedTuple

from tieredkv.archive.archive import Archive
from tieredkv.archive.passage import USER
from tieredkv.archive.recall import is_long
from tieredkv.errors import StateError
from tieredkv.runtimes.base import Message
from tieredkv.server.archives import Archives, Utterance, utterances
from tieredkv.server.capacity import Capacity
from tieredkv.server.claims import Owner
from tieredkv.server.prompt import Prompt
from tieredkv.server.rendering import messages_of, options_of
from tieredkv.server.schema import ChatRequest
from tieredkv.session.model import ChatModel
from tieredkv.session.retrieval import Question, Retrieval, retrieve
from tieredkv.session.turn import Branch

Documents = Callable[[], Archive]  # the served ones as they are now, which nobody may change
_log = logging.getLogger(__name__)


class Found(NamedTuple):
    retrieval: Retrieval = Retrieval(None, None)
    branch: Branch | None = None  # the end of the prompt, with the passages in it
    archived: int = 0  # passages that were searched

    def cited(self, answer: str) -> tuple[int, ...]:
        """The indices of the passages on which it rests."""
        passages = self.retrieval.passages
        return tuple(map(passages.index, self.retrieval.cited(answer))) if passages else ()


class Search:
    """Any thread may use it."""

    def __init__(
        self, model: ChatModel, capacity: Capacity, archives: Archives | None, documents: Documents | None
    ) -> None:
        self._model, self._capacity, self._archives, self._documents = model, capacity, archives, documents
        if archives or documents:  # loads the search's models, which the first question would wait for
            known = Archive()
            known.add_message("The ferry leaves at noon.", USER)
            retrieve(Question("When does the ferry leave?"), known, 0, len)

    def find(self, request: ChatRequest, prompt: Prompt, length: int, owner: Owner) -> Found:
        """`length` is that of the prompt. A history that the memory holds exactly is not searched, or even indexed."""
        messages, exact = messages_of(request), self._capacity.exact_tokens(prompt)
        if not (question := _question(messages)):
            return Found()
        at = _last_spoken(messages)
        archives = [self._documents()] if self._documents else []
        if archives and is_long(messages[at]["content"]):
            _seal(archives[-1])
        try:
            if self._archives and length > exact:
                archives.append(self._archives.of(_history(request, at, prompt), owner))
            if not archives:
                return Found()
            archive = Archive.joined(archives)
            retrieval = retrieve(question, archive, exact, self._model.count_tokens)
        except StateError as error:
            _log.warning("%s; the answer does without it", error)
            return Found()
        if retrieval.shown is None:
            return Found(retrieval, None, archive.count)
        messages[at] = {**messages[at], "content": retrieval.shown}
        shown = Prompt.of_markup(self._model.encoder, self._model.render(messages, options_of(request)))
        branch = prompt.branch_to(shown)
        if self._capacity.max_new_tokens(length - branch.replaces + len(branch.ids), 1) < 1:
            return Found(Retrieval([], None), None, archive.count)
        return Found(retrieval, branch, archive.count)


def _seal(shared: Archive) -> None:
    """`retrieve` adds a long message to a fork, which would write it into the last segment if that could grow."""
    for part in shared.index.parts[-1:]:
        part.segment.finish(part.segment.count)


def _history(request: ChatRequest, last: int, prompt: Prompt) -> list[Utterance]:
    messages = list(request.messages)
    del messages[last]
    return utterances(messages, request.tools, 0 < prompt.pins == prompt.opening)


def _last_spoken(messages: Sequence[Message]) -> int:
    """The place of the last message that is no instruction, counted from the end."""
    return next(at for at in range(-1, -len(messages) - 1, -1) if messages[at]["role"] != "system")


def _question(messages: Sequence[Message]) -> Question | None:
    """None if no question waits for an answer."""
    asked = next((each["content"] for each in reversed(messages) if each["role"] == "user"), None)
    if not asked or (last := messages[_last_spoken(messages)])["role"] == "assistant":
        return None
    since = takewhile(lambda each: each["role"] != "user", reversed(messages))
    steps = sum(each["role"] == "assistant" for each in since)
    return Question(asked, last["content"] if last["role"] == "tool" else None, steps)
