"""Finding everything in an archive that gives a text away."""

import re
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache

from tieredkv.archive import words
from tieredkv.archive.archive import Archive
from tieredkv.archive.index import Column
from tieredkv.archive.passage import ASSISTANT, CONVERSATION, UNNAMED, Passage
from tieredkv.archive.spans import Spans
from tieredkv.errors import InputError

Report = Callable[[Passage], object]  # is called with each text that is forgotten

QUOTATION = 4  # words in a row
_REDACTED = "[forgotten]"
_SPACE = re.compile(r"\s+")
_LETTER = rf"[^\W_{words.UNSPACED}]"
# Where a space or a line break may come or go: within a number, and in scripts that have no spaces.
_LOOSE_GAP = re.compile(rf"(?<=\d) ?(?=\d)|(?<=[{words.UNSPACED}]) ?(?=\S)|(?<=\S) ?(?=[{words.UNSPACED}])")


class Wanted:
    """A text to forget. Spacing does not count, nor does case where it stands as whole words: "Tom" spares "atom"."""

    def __init__(self, text: str) -> None:
        characters = _LOOSE_GAP.split(_normal(text).strip())
        exact, self.longest = " ?".join(map(re.escape, characters)), 2 * len(_normal(text))
        self.pattern = re.compile(rf"{exact}|(?<!{_LETTER})(?i:{exact})(?!{_LETTER})")

    def is_in(self, other: str) -> bool:
        return bool(self.pattern.search(_normal(other)))


def drop_text(archive: Archive, wanted: Wanted, report: Report) -> int:
    """Removes what holds the text, and the answers drawn from it. Returns how many passages that touched."""
    return _drop(archive, having(archive, wanted), report)


def drop_sources(archive: Archive, sources: Sequence[str], report: Report) -> int:
    """As `drop_text`, for whole sources."""
    if unknown := set(sources) - set(archive.sources):
        raise InputError(f"the archive has no source named {min(unknown)}")
    return _drop(archive, archive.of_sources(sources), report)


def _drop(archive: Archive, ids: Spans, report: Report) -> int:
    ids |= drawn_from(archive, ids)
    for _, (passage, _) in archive.index.entries(ids):
        report(passage)
    archive.remove(ids)
    return len(ids)


def having(archive: Archive, wanted: Wanted) -> Spans:
    """The passages that hold a text, or a part of it where it runs from one into the next."""
    archive.close()
    found = []
    tails: dict[str, deque[tuple[int, str]]] = {}  # for each source, as many passages as a match can reach back over
    for number, (passage, _) in archive.index.entries(archive.ids):
        tail, own = tails.setdefault(passage.source, deque()), _normal(passage.text)
        before = "".join(text for _, text in tail)
        own = own.lstrip() if before.endswith(" ") else own
        matches = wanted.pattern.finditer(before + own, max(0, len(before) - wanted.longest))
        match = next((each for each in matches if each.end() > len(before)), None)
        if match or wanted.pattern.search(own):
            found.append(number)
        at = match.start() if match else len(before)
        found += [earlier for earlier, text in tail if (at := at - len(text)) < 0]
        tail.append((number, own))
        while sum(len(text) for _, text in tail) - len(tail[0][1]) >= wanted.longest:
            tail.popleft()
    return Spans.of(found)


def drawn_from(archive: Archive, ids: Spans) -> Spans:
    """The answers that quote the passages `ids`, or use a word that only those passages told."""
    if not ids:
        return ids
    messages = archive.index.entries(archive.of_source(CONVERSATION) - ids)
    answers = {number: passage for number, (passage, _) in messages if passage.speaker == ASSISTANT}
    others = archive.ids - ids - Spans.of(answers)

    @cache
    def is_in(phrase: str, where: Spans) -> bool:
        columns: tuple[Column, ...] = ("told", "echo")
        return any(where.holds(archive.index.having(phrase, column)).any() for column in columns)

    def is_drawn(answer: Passage) -> bool:
        said = words.words_of(answer.text)
        runs = (said[start : start + QUOTATION] for start in range(len(said) - QUOTATION + 1))
        return any(is_in(word, ids) and not is_in(word, others) for word in set(said) - words.STOP_WORDS) or any(
            is_in(" ".join(run), ids) for run in runs if not words.STOP_WORDS.issuperset(run)
        )

    return Spans.of(number for number, answer in answers.items() if is_drawn(answer))


def redact_names(archive: Archive, wanted: Wanted) -> bool:
    """Rename the sources whose names hold a text, which moves their passages to the end. Tells if there were any."""
    named = [name for name in archive.sources if name not in (CONVERSATION, UNNAMED) and wanted.is_in(name)]
    for name in named:
        taken, ids = archive.sources, archive.of_source(name)
        new = next(each for n in range(1, len(taken) + 2) if (each := f"{_REDACTED} {n}") not in taken)
        entries = [(passage._replace(source=new), vector) for _, (passage, vector) in archive.index.entries(ids)]
        archive.remove(ids)
        archive.take(entries)
    return bool(named)


def _normal(text: str) -> str:
    return _SPACE.sub(" ", words.plain(text))
