"""Finding the passages of a request's own history that bear on its question, and giving them a place in it."""

from collections.abc import Callable
from typing import NamedTuple

from tieredkv.archive import recall
from tieredkv.archive.passage import ASSISTANT, TOOL, USER, Passage
from tieredkv.server import schema
from tieredkv.server.archives import Archives, Said
from tieredkv.server.schema import ChatRequest

_SPEAKERS = {"user": USER, "assistant": ASSISTANT, "tool": TOOL}


class Recalled(NamedTuple):
    passages: list[Passage]
    request: ChatRequest  # with the passages in its last message


def recalled(
    request: ChatRequest, archives: Archives, most_tokens: int, count_tokens: Callable[[str], int]
) -> Recalled | None:
    """None if no question waits for an answer."""
    spoken = {index: each for index, each in enumerate(request.messages) if each.role in _SPEAKERS}
    asked = next((each.content for each in reversed(spoken.values()) if each.role == "user"), None)
    if not asked:
        return None
    at, last = spoken.popitem()
    if last.role == "assistant":
        return None

    text, question = last.content or "", recall.question_of(asked)
    if last.role == "user":
        cut = text.rfind(question) if question in text else 0
        before, after = text[:cut], text[cut:]
        searched = before  # a document may come with its question
    else:
        # Before the question itself, they would cost a read of every result since, and might not outlast it.
        before, after = text + "\n\n", question
        searched = text if recall.question_of(text) != text else ""

    history = [Said(_SPEAKERS[each.role], _text_of(each)) for each in spoken.values()]
    archive = archives.of(history + [Said(_SPEAKERS[last.role], searched)] * bool(searched), len(history))
    passages = recall.recall(archive, question, most_tokens, count_tokens)
    if last.role == "user" and before and not before.endswith("\n"):
        before += "\n\n"
    messages = list(request.messages)
    messages[at] = last.model_copy(update={"content": before + recall.quoted(passages) + after})
    return Recalled(passages, request.model_copy(update={"messages": messages}))


def _text_of(message: schema.Message) -> str:
    calls = [f"{call.function.name} {call.function.arguments}" for call in message.tool_calls or []]
    return "\n\n".join(filter(None, [message.content, *calls]))
