"""Searches the served documents, a chat's files and its history for its question, and puts passages in its prompt."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import PurePath
from typing import NamedTuple

from tieredkv.archive import whole, words
from tieredkv.archive.archive import Archive
from tieredkv.archive.passage import ASSISTANT, CONVERSATION, USER, Passage
from tieredkv.archive.query import LONGEST_QUESTION
from tieredkv.errors import InputError, StateError
from tieredkv.server.archives import Archives, Documents, Utterance, utterances
from tieredkv.server.capacity import Capacity
from tieredkv.server.claims import Owner
from tieredkv.server.content import File
from tieredkv.server.prompt import Prompt
from tieredkv.server.rendering import messages_of, options_of
from tieredkv.server.schema import ApiError, ChatRequest, Message
from tieredkv.server.uploads import Attached
from tieredkv.session.model import ChatModel
from tieredkv.session.retrieval import Question, Retrieval, allowance, heading, retrieve
from tieredkv.session.turn import Branch

# Characters of one file that are read through for a summary or the like: if the client sent or named it, and if not.
MOST_READ, MOST_READ_UNASKED = 4_000_000, 150_000
_INSTRUCTING = ("system", "developer")
_ALL_FILES = re.compile(r"\b(?:all|both|the) (?:documents|docs|files)\b", re.IGNORECASE)
_RECENT = 8  # messages in which a follow-up can have its subject
_log = logging.getLogger(__name__)


class Found(NamedTuple):
    retrieval: Retrieval = Retrieval()
    branch: Branch | None = None  # the end of the prompt, with the passages in it
    archived: int = 0  # passages that were searched
    attached: Attached = ()  # the chat's files

    def cited(self, answer: str) -> tuple[int, ...] | None:
        """The indices of the passages on which it rests, or None if its question called for no source."""
        cited, shown = self.retrieval.cited(answer), self.retrieval.passages or []
        return None if cited is None else tuple(map(shown.index, cited))


class Search:
    """Any thread may use it."""

    def __init__(
        self,
        model: ChatModel,
        capacity: Capacity,
        archives: Archives | None,
        documents: Documents | None,
        passage_tokens: int | None = None,
    ) -> None:
        self._passage_tokens = passage_tokens
        self._model, self._capacity, self._archives, self._documents = model, capacity, archives, documents
        if archives or documents:  # loads the search's models, which the first question would wait for
            known = Archive()
            known.add_message("The ferry leaves at noon.", USER)
            retrieve(Question("When does the ferry leave?"), known, 0, len)

    def find(self, request: ChatRequest, attached: Attached, prompt: Prompt, length: int, owner: Owner) -> Found:
        """`length` is that of the prompt. A history that the memory holds exactly is not searched, or even indexed."""
        if not (question := _question(request.messages)):
            return Found()
        at, exact = _last_spoken(request.messages), self._capacity.exact_tokens(prompt)
        archives = [self._documents()] if self._documents else []
        archives += {upload.name: upload.archive for _, upload in attached if upload.archive}.values()
        try:
            if self._archives and length > exact:
                archives.append(self._archives.of(_history(request, at, prompt), owner))
            if not archives:
                return Found()
            archive = Archive.joined(archives)
            question = question._replace(given=_given(request.messages, attached, question.message))
            retrieval = retrieve(question, archive, allowance(exact, self._passage_tokens), self._model.count_tokens)
            if texts := _unread_texts(archive, retrieval.whole, question):
                retrieval = replace(retrieval, shown="\n\n".join([*texts, question.message]))
        except StateError as error:
            _log.warning("%s; the answer does without it", error)
            return Found()
        branch = None if retrieval.shown is None else self._branch(request, at, retrieval.shown, prompt)
        if branch and self._capacity.max_new_tokens(length - branch.replaces + len(branch.ids), 1) < 1:
            if texts:  # without them the answer would be an invention
                message = "the text is too long for this model to read through: ask about a part of it"
                raise ApiError(message, "messages", code="context_length_exceeded")
            retrieval, branch = Retrieval([]), None
        return Found(retrieval, branch, archive.count, attached)

    def _branch(self, request: ChatRequest, at: int, shown: str, prompt: Prompt) -> Branch:
        """`shown` takes the place of the words of the message at `at`. If a file follows those, it comes after that."""
        messages, said = messages_of(request), request.messages[at].words
        content = messages[at]["content"]
        if content == said or (said and content.endswith(said)):
            content = content.removesuffix(said) + shown
        else:
            content += "\n" + shown.removeprefix(f"{said}\n\n")
        messages[at] = {**messages[at], "content": content}
        text = self._model.render(messages, options_of(request))
        return prompt.branch_to(Prompt.of_markup(self._model.encoder, text))


def _given(messages: Sequence[Message], attached: Attached, asked: str) -> list[str]:
    """The files that "this" or "these" means: those that came since the last answer, or else all of the chat's."""
    answered = max((at for at, each in enumerate(messages) if each.role == "assistant"), default=0)
    new = {id(part) for message in messages[answered:] for part in message.parts}
    is_new = {upload.name: id(file) in new for file, upload in attached if upload.archive}
    if any(is_new.values()) and not _ALL_FILES.search(asked):
        return [name for name in is_new if is_new[name]]
    return list(is_new)


def _unread_texts(archive: Archive, sources: Sequence[str], question: Question) -> list[str]:
    """For a request about the whole of the sources. `whole` bounds what is read of several, but not of one."""
    ends = [archive.passage(at) for at in map(archive.index.last_of, sources) if at is not None]
    if len(skimmed := [each for each in ends if each.skimmed]) == 1:
        name, size = skimmed[0].source, skimmed[0].start + len(skimmed[0].text)
        is_named = set(words.words_of(PurePath(name).stem)) <= set(words.words_of(question.message))
        if size > MOST_READ:
            raise InputError(f"{name} is too long to read through, at over {MOST_READ:,} characters: ask about a part")
        if size > MOST_READ_UNASKED and not (is_named or name in (question.given or ())):
            raise InputError(f'{name} takes long to read through, so ask for it by name, as in "Summarise {name}"')
    runs = groupby(whole.unread(archive.index, sources)[0], lambda passage: passage.source)
    return [heading(name) + "".join(each.text for each in run).strip() for name, run in runs]


def _history(request: ChatRequest, last: int, prompt: Prompt) -> list[Utterance]:
    messages = list(request.messages)
    del messages[last]
    return utterances(messages, request.tools, 0 < prompt.pins == prompt.opening)


def _last_spoken(messages: Sequence[Message]) -> int:
    """The place of the last message that is no instruction, counted from the end."""
    return next(at for at in range(-1, -len(messages) - 1, -1) if messages[at].role not in _INSTRUCTING)


def _question(messages: Sequence[Message]) -> Question | None:
    """None if no question waits for an answer. Files alone belong to the question or the result before them."""
    spoken = [message for message in messages if message.role not in _INSTRUCTING]
    while len(spoken) > 1 and spoken[-1].role == "user" and spoken[-1].parts and not spoken[-1].words:
        spoken.pop()
    asked = next((each.words for each in reversed(spoken) if each.role == "user"), None)
    if not asked or spoken[-1].role == "assistant":
        return None
    last = messages[_last_spoken(messages)]
    return Question(asked, last.words if spoken[-1].role == "tool" else None, _recent(spoken))


def _recent(spoken: Sequence[Message]) -> list[Passage]:
    """The starts of the messages before the user's last, the last first. A new file brings a new subject."""
    asking = max(at for at, each in enumerate(spoken) if each.role == "user")
    if any(isinstance(part, File) for part in spoken[asking].parts):
        return []
    earlier = [each for each in spoken[max(asking - _RECENT, 0) : asking] if each.role in (USER, ASSISTANT)]
    return [Passage(each.words[:LONGEST_QUESTION], CONVERSATION, speaker=each.role) for each in reversed(earlier)]
