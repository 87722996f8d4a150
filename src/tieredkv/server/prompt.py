"""A prompt's tokens, and the names of its prefixes.

Clients resend a whole history, and tokenising it would make late turns slow. But the text after a special token is
tokenised by itself. So a prefix is named by the text up to an anchor, its last special token, and by the tokens after.
"""

import hashlib
from array import array
from bisect import bisect_right
from collections.abc import Sequence
from copy import copy
from typing import NamedTuple

from tieredkv.stream.encoder import Encoder
from tieredkv.stream.template import BREAK


class Key(NamedTuple):
    anchor: str
    before: int  # tokens up to the anchor
    tokens: int  # in all
    rest: str  # a digest of those after the anchor


class Prompt:
    def __init__(self, encoder: Encoder, parts: Sequence[str | int | list[int]], pins: int = 0) -> None:
        """`parts` are texts, or lists of ids, with a special token's id between each two."""
        self.pins = pins
        self.last_anchor = len(parts) // 2
        self.last_message = 0  # the anchor before the last message
        self._encoder, self._parts = encoder, parts
        self._tokens: dict[int, list[int]] = {}

    @classmethod
    def of_markup(cls, encoder: Encoder, text: str, pins: int = 0) -> "Prompt":
        return cls(encoder, encoder.split_markup(text), pins)

    def anchors(self, root: str) -> list[str]:
        """`root` names all else that a state depends on."""
        digest = hashlib.sha256(f"{root} {self.pins}".encode())
        anchors = [digest.hexdigest()[:32]]
        for text, special in zip(self._parts[::2], self._parts[1::2], strict=False):
            digest.update(f"{len(str(text))} {text} {special} ".encode(errors="surrogatepass"))
            anchors.append(digest.hexdigest()[:32])
        return anchors

    def tokens_from(self, anchor: int) -> list[int]:
        return [token for index in range(anchor, self.last_anchor + 1) for token in self.stretch(index)]

    def stretch(self, index: int) -> list[int]:
        """The tokens from one anchor to the next."""
        if index not in self._tokens:
            part, encoder = self._parts[2 * index], copy(self._encoder)
            if isinstance(part, str):
                if index:
                    encoder.follow(self._parts[2 * index - 1])  # type: ignore[arg-type]
                part = [token for ids in encoder.push(part.replace(BREAK, "")) for token in ids] + encoder.finish()
            self._tokens[index] = [*part, *self._parts[2 * index + 1 : 2 * index + 2]]  # type: ignore[misc, list-item]
        return self._tokens[index]


class Trail:
    """A prompt from one of its anchors on, whose position is known. Generated tokens are added to it."""

    def __init__(self, prompt: Prompt, anchors: list[str], first: int, before: int) -> None:
        self._anchors, self._first, self._positions = anchors[first:], first, [before]
        for index in range(first, len(anchors) - 1):
            self._positions.append(self._positions[-1] + len(prompt.stretch(index)))
        self._tokens = prompt.tokens_from(first)

    def __len__(self) -> int:
        return self._positions[0] + len(self._tokens)

    def append(self, token: int) -> None:
        self._tokens.append(token)

    def between(self, start: int, stop: int) -> list[int]:
        return self._tokens[start - self._positions[0] : stop - self._positions[0]]

    def position(self, anchor: int) -> int:
        return self._positions[min(max(0, anchor - self._first), len(self._positions) - 1)]

    def key(self, tokens: int) -> Key:
        index = bisect_right(self._positions, tokens) - 1
        before = self._positions[index]
        return Key(self._anchors[index], before, tokens, digest_of(self.between(before, tokens)))


def digest_of(ids: list[int]) -> str:
    return hashlib.sha256(array("q", ids)).hexdigest()[:32]
