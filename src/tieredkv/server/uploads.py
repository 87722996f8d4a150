"""The files in a chat's messages, as text for its prompt and as archives to search.

A client sends a file again with every turn, so the latest are kept. Each goes by a digest of its content, which only a
request that has the same bytes can name.
"""

import base64
import hashlib
import sys
import threading
from collections import OrderedDict
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from tieredkv.archive.archive import Archive
from tieredkv.archive.passage import CONVERSATION, INSTRUCTIONS
from tieredkv.documents import Document, Part, UnreadableError
from tieredkv.errors import InputError
from tieredkv.server.archives import Documents
from tieredkv.server.claims import Claims, Owner
from tieredkv.server.content import File, current_question
from tieredkv.server.prompt import Prompt
from tieredkv.server.schema import ChatRequest
from tieredkv.session.retrieval import heading
from tieredkv.session.tokenizer import Encoder

MOST_FILES, MOST_CHARACTERS = 500, 32_000_000  # in one conversation
KEPT_BYTES = 512 << 20  # more than one conversation can have
_INDEX_BYTES, _INDEX_FACTOR = 256 << 10, 4  # what an index takes when it is empty, and for each character
_LONGEST_NAME = 255


class Upload(NamedTuple):
    name: str
    text: str = ""
    archive: Archive | None = None
    tokens: int = 0  # of its text, if that is in the prompt
    fault: str = ""  # why it cannot be read, as a sentence that names it

    @property
    def nbytes(self) -> int:
        return sys.getsizeof(self.text) + _INDEX_BYTES + _INDEX_FACTOR * len(self.text)

    def in_prompt(self) -> str:
        if self.fault:
            return f"[file omitted: {self.fault}]\n"
        if self.tokens:
            return f"{heading(self.name)}{self.text.rstrip()}\n"
        return f"[The file {self.name} is attached. It is long, so its passages are shown as they are needed.]\n"


class _Key(NamedTuple):
    """All that an upload depends on. None of it changes when a conversation goes on."""

    digest: bytes
    name: str
    room: int  # tokens that it can have in the prompt
    characters: int  # that it can have at all


Attached = Sequence[tuple[File, Upload]]


class Uploads:
    """Any thread may use it."""

    def __init__(self, encoder: Encoder, room: int, documents: Documents | None) -> None:
        """The files of one message are put in the prompt for as long as they fit in `room` tokens."""
        self._encoder, self._room, self._documents, self.nbytes = encoder, room, documents, 0
        self._kept: OrderedDict[_Key, Upload] = OrderedDict()
        self._claims: Claims[_Key] = Claims()
        self._lock = threading.Lock()

    def read(self, request: ChatRequest, owner: Owner) -> tuple[ChatRequest, Attached]:
        """The request with its files in its messages' content, and those files in order.

        One that cannot be read is refused only in the message that is being answered, so a conversation can go on.
        """
        files = [part for message in request.messages for part in message.parts if isinstance(part, File)]
        if not files:
            return request, []
        if len(files) > MOST_FILES:
            raise InputError(f"a conversation can have at most {MOST_FILES} files")
        messages, characters = list(request.messages), MOST_CHARACTERS
        attached: list[tuple[File, Upload]] = []
        asking = current_question([message.role for message in messages])
        known: dict[tuple[bytes, str], Upload] = {}  # by digest and label
        for index, message in enumerate(messages):
            texts, room = [], self._room
            for part in message.parts:
                if not isinstance(part, File):
                    texts.append(part.text)
                    continue
                digest, label = hashlib.sha256(f"{part.is_plain} {part.file_data}".encode()).digest(), _label(part)
                if not (upload := known.get((digest, label))):
                    name = self._unique(label, {each.name for each in known.values()})
                    upload = known[digest, label] = self._of(part, _Key(digest, name, room, characters), owner)
                    characters -= len(upload.text)
                if upload.fault and index == asking:
                    raise InputError(upload.fault)
                room = max(0, room - upload.tokens)
                texts += filter(None, [upload.in_prompt(), part.context])
                attached.append((part, upload))
            if texts:
                messages[index] = message.model_copy(update={"content": "\n".join(texts)})
        return request.model_copy(update={"messages": messages}), attached

    def drop_abandoned(self) -> None:
        """Drops the files that only deleted responses need."""
        with self._lock:
            for key in self._claims.abandoned():
                self._drop(key)

    def _unique(self, label: str, taken: set[str]) -> str:
        """A name that no other source of the conversation has."""
        taken, served = taken | {CONVERSATION, INSTRUCTIONS}, self._documents and self._documents()
        names = (f"{label} ({number})" if number > 1 else label for number in count(1))
        return next(name for name in names if name not in taken and not (served and served.of_source(name)))

    def _of(self, file: File, key: _Key, owner: Owner) -> Upload:
        try:
            upload = self._kept.get(key) or self._indexed(_parts(file, key.characters), key)
        except UnreadableError as error:
            upload = Upload(key.name, fault=str(error))
            if error.may_pass:
                return upload
        with self._lock:
            if key not in self._kept:
                self._kept[key] = upload
                self.nbytes += upload.nbytes
            self._kept.move_to_end(key)
            self._claims.add(key, owner)
            while self.nbytes > KEPT_BYTES:
                self._drop(next(iter(self._kept)))
        return upload

    def _indexed(self, parts: list[Part], key: _Key) -> Upload:
        text, archive = "".join(part.text for part in parts), Archive()
        tokens = Prompt(self._encoder, [heading(key.name) + text]).count(enough=key.room)
        is_skimmed = tokens > key.room
        for part in parts:
            archive.add(part.text, key.name, part.page, is_skimmed, part.section_name)
        archive.close()
        return Upload(key.name, text, archive, 0 if is_skimmed else tokens)

    def _drop(self, key: _Key) -> None:
        self.nbytes -= self._kept.pop(key).nbytes
        self._claims.remove(key)


def _label(file: File) -> str:
    """Its name as one short line. The end is kept, since the suffix helps to tell its format."""
    printable = "".join(each if each.isprintable() else " " for each in file.filename[-_LONGEST_NAME:])
    return printable.strip() or "document"


def _parts(file: File, most: int) -> list[Part]:
    """Text that came as text is left as it is, so that places in it are the client's own."""
    label, parts = _label(file), []
    if file.is_plain:
        given = iter([Part(file.file_data)])
    else:
        given = Document(label, raw=False, encoding=None, note=lambda _: None, content=_content(file)).parts()
    for part in given:
        parts.append(part)
        if (most := most - len(part.text)) < 0:
            limit = f"a conversation's files can have at most {MOST_CHARACTERS:,} characters of text"
            raise UnreadableError.because(label, f"is too long: {limit}")
    return parts


def _content(file: File) -> bytes:
    data = file.file_data
    if data.startswith("data:"):
        head, _, data = data.partition(",")
        if not head.lower().endswith(";base64"):
            return unquote_to_bytes(data)
    try:
        return base64.b64decode(data.encode().translate(None, b" \t\r\n"), validate=True)
    except ValueError:
        raise UnreadableError.because(_label(file), "is neither valid base64 nor a data URL") from None
