"""From text that arrives in pieces to tokens, and from tokens back to text, one at a time."""

import re
from collections.abc import Collection, Iterator
from itertools import compress
from typing import Any

from tokenizers import AddedToken, Encoding, Tokenizer

from tieredkv.errors import InputError
from tieredkv.runtimes.base import vocabulary_of

WINDOW = 2048  # characters to gather before tokenising
OPEN_WORDS = 3  # later text can still change this many words...
OPEN_TOKENS = 32  # ...or this many tokens, where words are long or the tokenizer knows none
CUTS_TRIED = 16
LONGEST_TAIL = 65536

# A character that no vocabulary merges. Put before a text, it takes the space marker that the text must not get.
_SHIELD = "\U000f0000"
_UNFINISHED = "\ufffd"  # what part of a character decodes to
_MOST_HELD = 16  # tokens
_LONGEST_CHARACTER = 4  # bytes


class Encoder:
    """Gives the tokens of the whole text, however it was cut, while holding only its tail.

    Tokens are settled up to a cut that lies well before the end, and only if the tail, tokenised
    on its own, gives the same tokens as it does in place. So the tail is all the state there is.
    """

    def __init__(self, tokenizer: Any, markers: Collection[int] = ()) -> None:
        """`markers` are added tokens to treat as special, although the vocabulary does not flag them."""
        self.tail = ""
        self.at_start = True  # whether the tail opens a text, where some tokenizers add a space marker

        source = vocabulary_of(tokenizer)
        self._backend = _plain_backend(source, markers)
        probe = self._backend.encode("a").ids
        if not probe:
            raise InputError("the tokenizer gives no tokens for plain text: its vocabulary is missing")
        shield = self._backend.encode(_SHIELD).ids
        self._shield = "" if self._backend.encode(_SHIELD + "a").ids == shield + probe else _SHIELD
        self._shield_tokens = len(shield) if self._shield else 0

        added = self._backend.get_added_tokens_decoder()
        self._longest_added = max((len(token.content) for token in added.values() if not token.special), default=0)
        self._specials = {token.content: (index, token) for index, token in added.items() if token.special}
        self._restarts_after: set[int] = set()  # tokens after which a text gets a space marker again
        if self._specials:
            self._backend.encode_special_tokens = False
            if self._backend.encode(min(self._specials) + "a").ids[1:] == probe:
                self._restarts_after = {index for index, _ in self._specials.values()}
        self._backend.encode_special_tokens = True

        framed = self._backend.encode("a")
        if source.post_processor:
            framed = source.post_processor.process(framed)
        self.first_tokens: list[int] = framed.ids[: framed.special_tokens_mask.index(0)]  # such as a BOS

    def push(self, text: str, markup: bool = False) -> Iterator[list[int]]:
        """Takes more text, and yields tokens whenever a window is full. Only `markup` can spell special tokens."""
        for part in self.split_markup(text) if markup else [text]:
            if isinstance(part, int):
                yield [*self.finish(), part]
                self.follow(part)
                continue
            for start in range(0, len(part), WINDOW):
                windows = len(self.tail) // WINDOW
                self.tail += part[start : start + WINDOW]
                if len(self.tail) // WINDOW > windows:
                    yield self.settle()

    def settle(self) -> list[int]:
        """Gives up the tokens that later text cannot change."""
        encoding, skipped, shift = self._encode(self.tail, self.at_start)
        ids = encoding.ids
        cuts = self._cuts(encoding, skipped, shift)
        for index, offset in cuts:
            alone, shield_tokens, _ = self._encode(self.tail[offset:], at_start=False)
            if alone.ids[shield_tokens:] == ids[index:]:
                self.tail, self.at_start = self.tail[offset:], False
                return ids[skipped:index]
        # Only a tokenizer that drops or fuses text without limit comes this far with so much.
        return self.finish() if len(self.tail) > LONGEST_TAIL else []

    def peek(self) -> list[int]:
        """The tail's tokens, if the text were to end here."""
        if not self.tail:
            return []
        encoding, skipped, _ = self._encode(self.tail, self.at_start)
        return encoding.ids[skipped:]

    def finish(self) -> list[int]:
        """Gives up the whole tail. Later text goes on from here, but cannot join its last token."""
        ids = self.peek()
        self.tail, self.at_start = "", False
        return ids

    def follow(self, token: int) -> None:
        """Go on after a token that came from no text."""
        self.at_start = token in self._restarts_after

    def _encode(self, text: str, at_start: bool) -> tuple[Encoding, int, int]:
        """The encoding, and how many tokens and characters in it come before `text`."""
        if at_start:
            return self._backend.encode(text), 0, 0
        return self._backend.encode(self._shield + text), self._shield_tokens, len(self._shield)

    def _cuts(self, encoding: Encoding, skipped: int, shift: int) -> list[tuple[int, int]]:
        """The last places that are far enough from the end, as (token, character), latest first."""
        words, offsets = encoding.word_ids, encoding.offsets
        cuts: list[tuple[int, int]] = []
        words_after = 0
        for index in range(len(words) - 1, skipped, -1):
            starts_word = words[index] != words[index - 1]
            words_after += starts_word
            offset = offsets[index][0] - shift
            if (
                (len(words) - index >= OPEN_TOKENS or (starts_word and words_after >= OPEN_WORDS))
                and offsets[index][0] >= offsets[index - 1][1]  # not between the bytes of one character
                and len(self.tail) - offset >= self._longest_added
            ):
                cuts.append((index, offset))
                if len(cuts) == CUTS_TRIED:
                    break
        return cuts

    def split_markup(self, text: str) -> list[str | int]:
        """Plain text and the ids of special tokens, in turn."""
        if not self._specials:
            return [text]
        names = "|".join(map(re.escape, sorted(self._specials, key=len, reverse=True)))
        parts: list[Any] = re.split(f"({names})", text)
        for place in range(1, len(parts), 2):
            parts[place], token = self._specials[parts[place]]
            if token.lstrip:
                parts[place - 1] = parts[place - 1].rstrip()
            if token.rstrip:
                parts[place + 1] = parts[place + 1].lstrip()
        return parts


def _plain_backend(source: Tokenizer, markers: Collection[int]) -> Tokenizer:
    """Shares the vocabulary, but not the settings that each call of the tokenizer changes, nor trimmed offsets."""
    backend = Tokenizer(source.model)
    backend.normalizer = source.normalizer
    backend.pre_tokenizer = source.pre_tokenizer
    added = source.get_added_tokens_decoder()
    for index in markers:
        token = added[index]
        added[index] = AddedToken(token.content, lstrip=token.lstrip, rstrip=token.rstrip, special=True)
    backend.add_tokens([token for _, token in sorted(added.items())])
    return backend


class Decoder:
    """Holds tokens back only while they end in part of a character."""

    def __init__(self, vocabulary: Tokenizer) -> None:
        self.held: list[int] = []
        self.shown = 0  # characters of the held tokens that were given out already
        self._backend = vocabulary
        # Some tokenizers strip the space from the first token, so ours never come first.
        lead = vocabulary.encode("a", add_special_tokens=False)
        self._lead = list(compress(lead.ids, lead.attention_mask))  # its last user may have left padding on
        self._lead_length = len(self._backend.decode(self._lead))

    def push(self, token: int) -> str:
        """The text that `token` completes, which may be none. Special tokens have no text."""
        self.held.append(token)
        text = self._held_text()
        piece = text.rstrip(_UNFINISHED)[self.shown :]
        self.shown += len(piece)
        if not text.endswith(_UNFINISHED):
            self.reset()
        elif len(self.held) > _MOST_HELD:
            piece += text[self.shown : -1]
            del self.held[:-_LONGEST_CHARACTER]
            self.shown = max(len(self._held_text()) - 1, 0)
        return piece

    def reset(self) -> None:
        self.held, self.shown = [], 0

    def _held_text(self) -> str:
        return self._backend.decode(self._lead + self.held, skip_special_tokens=True)[self._lead_length :]


def first_ids(tokenizer: Any, text: str, count: int) -> list[int]:
    """The first `count` ids that a Stream would read, or all if there are fewer. The rest is never tokenised."""
    encoder = Encoder(tokenizer)
    ids = list(encoder.first_tokens)
    for settled in encoder.push(text):
        ids += settled
        if len(ids) >= count:
            break
    return (ids + encoder.finish())[:count]
