"""A prompt's tokens, and the keys of its prefixes in the prefix cache.

Clients resend a whole history, and tokenising it would make late turns slow. But the text after a special token is
tokenised by itself. So a prefix is hashed by the text up to an anchor, its last special token, and by the tokens after.
"""

import hashlib
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from copy import copy
from itertools import accumulate, chain
from typing import NamedTuple

from tieredkv.session.template import BREAK
from tieredkv.session.tokenizer import Encoder
from tieredkv.session.turn import Branch, shared_length

CHARACTERS = 4  # in a token, roughly


class Key(NamedTuple):
    anchor: str
    before: int  # tokens up to the anchor
    tokens: int  # in all
    rest: str  # a digest of those after the anchor


class Prompt:
    def __init__(self, encoder: Encoder, parts: Sequence[str | int | Sequence[int]], pins: int = 0) -> None:
        """`parts` are texts, or lists of ids, with a special token's id between each two."""
        self.pins = pins
        self.opening = pins  # tokens before the first message, of which the pinned ones may be only the first
        self.last_anchor = len(parts) // 2
        self.last_message = 0  # the anchor before the last message
        self.ending = ""  # of its text
        self._encoder, self._parts = encoder, parts
        self._tokens: dict[int, array[int]] = {}  # a list would take five times the memory
        self._anchors: dict[str, list[str]] = {}

    @classmethod
    def of_markup(cls, encoder: Encoder, text: str, pins: int = 0) -> "Prompt":
        return cls(encoder, encoder.split_markup(text), pins)

    def anchors(self, root: str) -> list[str]:
        """`root` names all else that a state depends on."""
        if (root := f"{root} {self.pins}") not in self._anchors:
            digest = hashlib.sha256(root.encode())
            anchors = [digest.hexdigest()[:32]]
            for text, special in zip(self._parts[::2], self._parts[1::2], strict=False):
                digest.update(f"{len(str(text))} {text} {special} ".encode(errors="surrogatepass"))
                anchors.append(digest.hexdigest()[:32])
            self._anchors[root] = anchors
        return self._anchors[root]

    def tokens_from(self, anchor: int) -> list[int]:
        return list(self._each_from(anchor))

    def segment(self, index: int) -> "array[int]":
        """The tokens from one anchor to the next."""
        if index not in self._tokens:
            self._tokens[index] = array("q", chain.from_iterable(self._windows(index)))
        return self._tokens[index]

    def last_tokens(self, count: int) -> "array[int]":
        """About so many. A long text that a kept state holds is not tokenised whole for this."""
        ids = array("q")
        for index in reversed(range(self.last_anchor + 1)):
            if len(ids) >= count:
                break
            part, special = self._parts[2 * index], self._parts[2 * index + 1 : 2 * index + 2]
            if index not in self._tokens and len(part) > CHARACTERS * count:  # type: ignore[arg-type]
                ids[:0] = Prompt(self._encoder, [part[-CHARACTERS * count :], *special]).segment(0)  # type: ignore[index]
                break
            ids[:0] = self.segment(index)[-count:]
        return ids[-count:]

    def count(self, enough: int | None = None) -> int:
        """Its tokens. It stops soon after it has counted more than `enough`."""
        tokens = 0
        for window in chain.from_iterable(map(self._windows, range(self.last_anchor + 1))):
            tokens += len(window)
            if enough is not None and tokens > enough:
                break
        return tokens

    def branch_to(self, other: "Prompt") -> Branch:
        """What turns this prompt into `other`."""
        first = min(shared_length(self._parts, other._parts) // 2, self.last_anchor, other.last_anchor)
        if not (self.segment(first) and other.segment(first)):
            first = max(0, first - 1)
        return Branch.between(array("q", self._each_from(first)), array("q", other._each_from(first)))

    def _each_from(self, anchor: int) -> Iterator[int]:
        return chain.from_iterable(map(self.segment, range(anchor, self.last_anchor + 1)))

    def _windows(self, index: int) -> Iterator[Sequence[int]]:
        part, encoder = self._parts[2 * index], copy(self._encoder)
        if isinstance(part, str):
            if index:
                encoder.follow(self._parts[2 * index - 1])  # type: ignore[arg-type]
            yield from encoder.push(part.replace(BREAK, ""))
            part = encoder.finish()
        yield part  # type: ignore[misc]
        yield self._parts[2 * index + 1 : 2 * index + 2]  # type: ignore[misc]


class TokenSequence:
    """A prompt from one of its anchors on, whose position is known. Generated tokens are added to it.

    The prompt's tokens are not copied, since each choice of a request has a sequence.
    """

    def __init__(self, prompt: Prompt, anchors: list[str], first: int, before: int) -> None:
        self._anchors, self._first = anchors[first:], first
        segments = [prompt.segment(index) for index in range(first, len(anchors))]
        self._pieces = [*segments, array("q")]
        self._starts = list(accumulate(map(len, segments), initial=before))

    def __len__(self) -> int:
        return self._starts[-1] + len(self._pieces[-1])

    def extend(self, ids: Sequence[int]) -> None:
        self._pieces[-1].extend(ids)

    def between(self, start: int, stop: int) -> Iterator[int]:
        return chain.from_iterable(self._slices(start, stop))

    def position(self, anchor: int) -> int:
        return self._starts[min(max(0, anchor - self._first), len(self._anchors) - 1)]

    def key(self, tokens: int) -> Key:
        index = bisect_right(self._starts, tokens, hi=len(self._anchors)) - 1
        before = self._starts[index]
        return Key(self._anchors[index], before, tokens, self.digest(before, tokens))

    def digest(self, start: int, stop: int) -> str:
        digest = hashlib.sha256()
        for ids in self._slices(start, stop):
            digest.update(ids)
        return digest.hexdigest()[:32]

    def _slices(self, start: int, stop: int) -> "Iterator[array[int]]":
        for index in range(bisect_right(self._starts, start) - 1, bisect_right(self._starts, stop)):
            yield self._pieces[index][max(0, start - self._starts[index]) : stop - self._starts[index]]
