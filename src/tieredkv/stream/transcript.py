"""Writes text and the turns of a chat into a context, in tokens that do not depend on how the text was cut.

The last few words always wait outside the cache, since later text may change their tokens.
"""

import re
from collections.abc import Iterable, Iterator
from copy import copy
from typing import Any, Literal, Self

from tieredkv.errors import InputError, SpecError
from tieredkv.memory.cache import Cache
from tieredkv.runtimes.base import Message
from tieredkv.session.model import ChatModel, ChatOptions, pinnable
from tieredkv.session.reply import Reply
from tieredkv.session.sampling import Sampler
from tieredkv.session.template import ASSISTANT, BREAK, MARK, USER, split_at_marks
from tieredkv.session.tokenizer import Decoder
from tieredkv.session.turn import Context

PARAGRAPH = "\n\n"
LONGEST_OPENING = 1 << 20  # tokens
SURROGATE = re.compile(r"[\ud800-\udfff]")

# Whose turn is open: "" before the first, and "ready" while the user's is open and still empty.
Speaker = Literal["", "ready", "user", "assistant"]
Text = str | Iterable[str]


def transcript_for(model: ChatModel, cache: Cache) -> "Transcript":
    kind = ChatTranscript if model.runtime.has_chat_template else Transcript
    return kind(model, Context(model.runtime, cache))


class Transcript:
    """One plain text, which a model with no chat template continues. Only `read` runs the model."""

    def __init__(self, model: ChatModel, context: Context) -> None:
        self.model, self.context = model, context
        self.encoder, self.decoder = copy(model.encoder), Decoder(model.runtime.vocabulary)
        self.is_opening = not context.cache.tokens_seen  # all the text so far was given to `pin`
        self.encoder.at_start = self.is_opening
        self.is_all_pinned = True  # of that text
        self._unpinned: Cache | None = None  # the empty cache as it was before the first `pin`
        self.speaker: Speaker = ""
        self.system: str | None = None  # the instructions that it began with
        self.options = ChatOptions()

    @property
    def tokens(self) -> int:
        return len(self.context) + len(self.encoder.peek())

    @property
    def last_token(self) -> int | None:
        ids = self.encoder.peek() or self.context.pending
        return ids[-1] if ids else None

    @property
    def is_answering(self) -> bool:
        """Whether the model's turn in a chat has begun and not ended."""
        return False

    @property
    def recent_text(self) -> str:
        """Its end, as far back as a state file quotes it."""
        ids = [*self.context.recent, *self.context.pending, *self.encoder.peek()]
        return self.model.runtime.vocabulary.decode(ids, skip_special_tokens=False)

    def fork(self) -> Self:
        """An independent copy."""
        return self._copy(self.context.cache.fork())

    def preview(self) -> Self:
        """A copy that shares the cache, to see which tokens a text would give. It must not `read`."""
        return self._copy(self.context.cache)

    def write(self, text: Text, markup: bool = False) -> None:
        """Queues the text's tokens. Only `markup` can spell special tokens."""
        for ids in self._tokenise(text, markup):
            self.context.pending.extend(ids)

    def read(self, text: Text, markup: bool = False) -> None:
        """As `write`, but it prefills as the text comes, so a text of any length takes the same memory."""
        before = self.tokens if self.speaker == "ready" else None
        for ids in self._tokenise(text, markup):
            self.context.pending.extend(ids)
            self.context.prefill(whole_chunks=True)
        if not self.is_opening:
            self.context.prefill()
        if before is not None and self.tokens > before:
            self.speaker = "user"

    def flush(self) -> None:
        """Queues the waiting words too, so that the model can go on from them."""
        self.is_opening = False
        self.context.pending.extend(self.encoder.finish())

    def pin(self, text: Text, markup: bool = False, may_overflow: bool = False) -> None:
        """Adds to the opening, which stays exact for good. A refusal changes nothing.

        What does not fit is a SpecError, or with `may_overflow` is left to fade like any other text.
        """
        if not self.is_opening:
            raise InputError("only the opening of a stream can be pinned: feed it before any other text")
        preview, cache = self.preview(), self.context.cache
        for ids in preview._tokenise(text, markup):
            preview.context.pending.extend(ids)
            if len(preview.context) > LONGEST_OPENING:
                raise SpecError(f"instructions can have at most {LONGEST_OPENING:,} tokens")
            if not may_overflow:  # so that the refusal does not wait for the end of the text
                cache.emptied().pin(len(preview.context))
        if self.is_all_pinned:
            unpinned = self._unpinned or cache.emptied()
            pins = pinnable(unpinned, preview.tokens) if may_overflow else preview.tokens
            if pins < preview.tokens:  # earlier calls may have pinned more than leaves room for a conversation
                cache.memory = unpinned.emptied().memory
            cache.pin(pins)
            self._unpinned, self.is_all_pinned = unpinned, pins == preview.tokens
        if self.speaker == "ready" and preview.tokens > self.tokens:
            self.speaker = "user"
        self.encoder, self.context.pending = preview.encoder, preview.context.pending

    def instruct(self, system: str | None, may_overflow: bool = False) -> None:
        """Opens with instructions, which are pinned."""
        self.pin(system + PARAGRAPH if system else "", may_overflow=may_overflow)
        self.system = system

    def say(self, text: Text) -> None:
        """Adds to the user's message."""
        self.write(text)

    def add(self, text: Text) -> None:
        """As `say`, in a paragraph of its own."""
        self.write(PARAGRAPH if self.tokens else "")
        self.write(text)

    def ask(self, message: str) -> None:
        """Adds the last part of the user's message."""
        self.write(message)

    def set_apart(self, has_passages: bool) -> None:
        """Comes before a question that is shown with passages or notes."""
        self.add("")

    def end_message(self) -> None:
        """Hands the turn to the model."""

    def write_answer(self, answer: str) -> None:
        """Ends the user's message, and adds `answer` as a past turn."""
        self.write(answer)

    def read_back(self, reply: Reply, leave_open: bool) -> None:
        """Adds a reply that was decoded on a fork. With `leave_open`, one that was cut short can be continued."""
        self.write(reply.text)

    def keeps_its_tokens(self, leave_open: bool) -> bool:
        """Whether a reply can stay as it is decoded, and so needs no fork."""
        return True

    def end_tokens(self) -> dict[str, Any]:
        """The sampling options that end a reply, where they differ from the model's own."""
        return {}

    def options_to_go_on(self) -> dict[str, Any]:
        """The sampling options for continuing whatever is open."""
        return {}

    def reply(self, sampler: Sampler, max_tokens: int) -> Reply:
        """For the message that `end_message` is about to end."""
        return self.model.continuation(sampler, max_tokens)

    def _copy(self, cache: Cache) -> Self:
        twin, context = copy(self), self.context
        twin.context = Context(context.runtime, cache, context.pending, context.recent)
        twin.encoder, twin.decoder = copy(self.encoder), copy(self.decoder)
        twin.decoder.held = list(self.decoder.held)
        return twin

    def _tokenise(self, text: Text, markup: bool) -> Iterator[list[int]]:
        for piece in checked_pieces(text):
            if self.is_opening and not (self.context.pending or self.encoder.tail or markup):
                yield self.encoder.first_tokens
            self.is_opening = False
            self.decoder.reset()
            yield from self.encoder.push(piece, markup)
        if not self.is_opening:
            yield self.encoder.settle()


class ChatTranscript(Transcript):
    """Writes the template's markup between the messages, which stay plain text and can be of any length."""

    @property
    def is_answering(self) -> bool:
        return self.speaker == "assistant" and self.last_token not in self.model.template.stops

    def instruct(self, system: str | None, may_overflow: bool = False) -> None:
        """With None it pins the template's own opening, which often holds a default system message."""
        self.pin(self.model.opening(_as_messages(system), self.options).split(BREAK), True, may_overflow)
        self.speaker, self.system = "ready", system

    def say(self, text: Text) -> None:
        """The user's message begins here, unless it is open."""
        self._take_over()
        if not self.speaker:
            self._write_markup(self._frames(USER)[0])
        elif self.speaker == "assistant":
            self._write_markup(self._rest_of_turn())
        self.speaker = "user"
        self.write(text)

    def add(self, text: Text) -> None:
        self._take_over()
        if self.speaker == "user":
            self.write(PARAGRAPH)
        self.say(text)

    def ask(self, message: str) -> None:
        self.add(self.model.template.as_written(message))

    def set_apart(self, has_passages: bool) -> None:
        """A small model reads passages better without the folded rest of their text.

        So the template's opening follows a text that came before any turn, and the model sets that text aside.
        """
        if has_passages and not self.speaker and self.tokens:
            self._write_markup(self._frames(USER)[0])
            self.speaker = "ready"

    def end_message(self) -> None:
        self._write_markup(self._frames(USER)[1])
        self.speaker = "assistant"

    def write_answer(self, answer: str) -> None:
        self._write_markup(self._frames(USER, ASSISTANT | {"content": answer.replace(MARK, "")}, USER)[1])
        self.speaker = "ready"

    def read_back(self, reply: Reply, leave_open: bool) -> None:
        if not leave_open or reply.finish_reason == "stop":
            self.write_answer(reply.text)
            return
        self.end_message()
        template = self.model.template
        if template.thinking and (reply.text or reply.thoughts):  # an empty thought stands for the model's own
            self._write_markup(template.thinking.skip(self._frames(USER)[1], if_needed=not reply.thoughts))
        if reply.text:
            self.write(" " * template.spaces_an_answer + reply.text)

    def keeps_its_tokens(self, leave_open: bool) -> bool:
        """A template may trim a past answer, and thoughts are not kept."""
        return leave_open and not self.model.thinks

    def end_tokens(self) -> dict[str, Any]:
        return {"eos_token_id": self.model.template.stops}

    def options_to_go_on(self) -> dict[str, Any]:
        """The model may end its own turn. The user's stays open for a question."""
        template = self.model.template
        if self.speaker == "user":
            return {"suppress_tokens": [*template.reserved, *template.stops]}
        if self.speaker and not self.is_answering:
            raise InputError("the last answer is complete, so there is nothing to continue: give a prompt or a file")
        return self.end_tokens()

    def reply(self, sampler: Sampler, max_tokens: int) -> Reply:
        return self.model.reply(self._frames(USER)[1], self.options, sampler, max_tokens)

    def _frames(self, *messages: Message) -> list[str]:
        """The markup before, between and after those `messages` that are a MARK. It can depend on the instructions."""
        conversation = [*_as_messages(self.system), *messages]
        return split_at_marks(self.model.render(conversation, self.options), conversation)

    def _write_markup(self, markup: str) -> None:
        self.write(markup.split(BREAK), markup=True)

    def _take_over(self) -> None:
        """Text that came before any turn is the user's open message, unless its own markup ended a turn.

        The template's opening must not follow it: a model takes that for a new document, and ignores the text.
        """
        if self.speaker or not self.tokens:
            return
        after, text = self._frames(USER, ASSISTANT, USER)[2].lstrip(), self.recent_text
        closers = [name for name in self.model.template.reserved.values() if after.startswith(name)]
        ends = range(len(after), len(closers[0]) - 1, -1) if closers else ()
        written = next((end for end in ends if text.endswith(after[:end])), 0)
        if written:
            self._write_markup(after[written:])
        self.speaker = "ready" if written else "user"

    def _rest_of_turn(self) -> str:
        """The markup up to the next user message, less the end token if the model wrote it."""
        after, last = self._frames(USER, ASSISTANT, USER)[2], self.last_token
        written = (
            self.model.runtime.vocabulary.id_to_token(last) if last is not None and not self.is_answering else None
        )
        return after.lstrip().removeprefix(written) if written and after.lstrip().startswith(written) else after


def checked_pieces(text: Text) -> Iterator[str]:
    """The pieces of `text` that are not empty, each whole or refused."""
    for piece in text if isinstance(text, Iterable) and not isinstance(text, str | bytes) else [text]:
        if not isinstance(piece, str):
            raise InputError(f"text must be a string or an iterable of strings, not {type(piece).__name__}")
        if SURROGATE.search(piece):
            raise InputError("the text is not valid Unicode: it holds a lone surrogate")
        if piece:
            yield piece


def _as_messages(system: str | None) -> list[Message]:
    return [{"role": "system", "content": system.replace(MARK, "")}] if system else []
