"""The parts of a message's content, which every protocol has in much the same form. The model reads only text.

A file whose bytes are in the request is read as a document. A picture or other attachment becomes a placeholder, since
a client sends it again with every later turn. Only one that the user is asking about now is refused: an answer without
it would be an invention.
"""

import re
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field

from tieredkv.server.parsing import Array, by_type, log_ignored, plain_name
from tieredkv.server.refusals import ApiError

_ATTACHMENT_TYPE = re.compile("image|picture|screenshot|audio|video|file|document|upload")
_FILE_TYPES = ("file", "input_file")
_URL = re.compile(r"[a-zA-Z]{1,16}://")


class Text(BaseModel):
    """Other fields are passed over, since clients send back whole parts as they got them."""

    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


class Attachment(Text):
    """Its text is the placeholder."""

    type: str
    reason: str  # why it is refused

    @classmethod
    def of(cls, kind: str, reason: str = "") -> "Attachment":
        kind = plain_name(kind)
        reason = reason or f"the type {kind} is not supported by this server, only text and documents"
        return cls(type=kind, reason=reason, text=f"[{kind} omitted: this model reads only text]")


class File(Text):
    """Its text stands for it where files are not read. As JSON it is an `input_file` part."""

    text: str = "[file omitted: this model reads only text]"
    type: str = "input_file"
    filename: str = ""
    file_data: str  # base64 or a data URL, unless it `is_plain` text
    is_plain: bool = False
    context: str = ""  # about the file, for the model to read


def _file(kind: str, fields: Any) -> File | Attachment:
    data = fields.get("file_data") if isinstance(fields, dict) else None
    if data is None or (isinstance(data, str) and _URL.match(data)):
        return Attachment.of(kind, "a file needs its bytes in file_data: this server has no file_id and fetches no URL")
    return File(filename=fields.get("filename") or "", file_data=data)


def other_part(given: dict[str, Any]) -> Text | None:
    """For a part whose type is not one of the protocol's types of text. None if it is ignored."""
    kind = given["type"]
    if kind in _FILE_TYPES:
        return _file(kind, given.get("file", given))
    if _ATTACHMENT_TYPE.search(kind):
        log_ignored("attachment type", kind)
        return Attachment.of(kind)
    if isinstance(given.get("text"), str):
        return Text(text=given["text"])
    log_ignored("content type", kind)
    return None


def as_parts(given: Any) -> Any:
    return [{"type": "text", "text": given}] if isinstance(given, str) else given


_TEXT_TYPES = ["text", "input_text", "output_text", "refusal"]
Part = Annotated[Text | None, by_type(dict.fromkeys(_TEXT_TYPES, Text), otherwise=other_part)]
Content = Annotated[Array[Part], BeforeValidator(as_parts)]


def joined(parts: Sequence[Text | None] | None) -> str:
    return "\n".join(part.text for part in parts or () if part)


def content_of(parts: Sequence[Text | None] | None) -> str | list[Any]:
    """As the content of a chat's message: one text, unless there is a file."""
    if not any(isinstance(part, File) for part in parts or ()):
        return joined(parts)
    return [part if isinstance(part, File) else {"type": "text", "text": part.text} for part in parts or () if part]


def current_question(roles: Sequence[str | None]) -> int | None:
    """The index of the user's message that is being answered now, if there is one.

    One that directly follows a tool's result does not count: agents put a tool's pictures there.
    """
    inputs = [index for index, role in enumerate(roles) if role in ("user", "tool")]
    if not inputs or roles[inputs[-1]] == "tool":
        return None
    last = inputs[-1]
    return None if last > 0 and roles[last - 1] == "tool" else last


def refuse_attachments(parts: Sequence[Any], param: str) -> None:
    """`param` is where the list of parts is in the request."""
    for index, part in enumerate(parts):
        if isinstance(part, Attachment):
            place = f"{param}[{index}]"
            raise ApiError(f"{place}: {part.reason}", place)
