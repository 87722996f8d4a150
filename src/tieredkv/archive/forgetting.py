"""Taking everything that gives a text away out of an archive, and nothing else."""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from functools import cache
from itertools import accumulate, chain, count, pairwise

from tieredkv.archive import outline, words
from tieredkv.archive.archive import Archive, with_embeddings
from tieredkv.archive.cutting import sentence_ends
from tieredkv.archive.index import Index
from tieredkv.archive.outline import Headings
from tieredkv.archive.passage import ASSISTANT, CONVERSATION, INSTRUCTIONS, UNNAMED, Passage
from tieredkv.errors import InputError

Report = Callable[[Passage], object]  # is called with each text that is forgotten
Choice = Callable[[list[str]], Iterable[int]]  # given the sentences of a text, gives the numbers of those that go
Run = list[tuple[int, Passage]]  # passages that lead to each other, with their positions

QUOTATION = 4  # words in a row
_LONGEST_SENTENCE = 1000  # characters. A longer stretch with no stop, as in minified data, is taken by passages
_REACH = 9  # passages on each side of a match, which hold at least that many bytes
_REDACTED = "[forgotten]"
_SPACE = re.compile(r"\s+")
_LETTER = rf"[^\W_{words.UNSPACED}]"
# Where a space or a line break may come or go: within a number, and in scripts that have no spaces.
_LOOSE_GAP = re.compile(rf"(?<=\d) ?(?=\d)|(?<=[{words.UNSPACED}]) ?(?=\S)|(?<=\S) ?(?=[{words.UNSPACED}])")


class Wanted:
    """A text to forget. Spacing does not count, nor does case where it stands as whole words: "Tom" spares "atom"."""

    def __init__(self, text: str) -> None:
        self.text = text
        characters = _LOOSE_GAP.split(_normal(text).strip())
        exact, self.longest = " ?".join(map(re.escape, characters)), 2 * len(_normal(text))
        self.pattern = re.compile(rf"{exact}|(?<!{_LETTER})(?i:{exact})(?!{_LETTER})")

    def is_in(self, other: str) -> bool:
        return bool(self.pattern.search(_normal(other)))

    def split(self, other: str) -> tuple[str, list[str]]:
        """`other` without the sentences or lines that hold the text, and those."""
        stretches = _chosen_stretches(other, [0, len(other)], self.sentences_with) if self.is_in(other) else []
        edges = [0, *chain.from_iterable(stretches), len(other)]
        parts = [other[start:end] for start, end in pairwise(edges)]
        return "".join(parts[::2]), parts[1::2]

    def sentences_with(self, sentences: list[str]) -> Iterator[int]:
        """The numbers of the sentences that hold the text, or a part of it where it runs from one into the next."""
        texts, after_space = [], False
        for sentence in sentences:
            text = _normal(sentence).lstrip() if after_space else _normal(sentence)
            after_space = text.endswith(" ") or (after_space and not text)
            texts.append(text)
        ends = list(accumulate(map(len, texts)))
        for match in self.pattern.finditer("".join(texts)):
            yield from range(bisect_right(ends, match.start()), bisect_left(ends, match.end()) + 1)


def drop_text(archive: Archive, wanted: Wanted, report: Report) -> int:
    """Removes the sentences or lines that hold the text, and those of answers that were drawn from them.

    Returns how many passages that touched. If it fails, the archive is as it was.
    """
    with archive.transaction():
        matches = having(archive, wanted)
        touched, gone = _drop_sentences(archive, _with_neighbours(archive.index, matches), wanted.sentences_with)
        _drop_headings(archive, range(archive.count), lambda _, heading: wanted.is_in(heading))  # its line can be gone
        removed = Archive()
        for passage in gone:
            # The rest of an answer's sentence is the model's own wording, which other answers share by chance.
            told = wanted.text if passage.speaker == ASSISTANT else passage.text
            removed.add(told + "\n\n", UNNAMED, skimmed=True)
        removed.close()
        return touched + _drop_answers(archive, removed.index, gone, report)


def drop_sources(archive: Archive, sources: Sequence[str], report: Report) -> int:
    """As `drop_text`, for whole sources."""
    if unknown := set(sources) - set(archive.sources):
        raise InputError(f"the archive has no source named {min(unknown)}")
    with archive.transaction():
        positions = archive.of_sources(sources)
        removed = archive.index.only(positions)
        archive.remove(positions)
        return len(positions) + _drop_answers(archive, removed, (passage for passage, _ in removed.entries()), report)


def having(archive: Archive, wanted: Wanted) -> list[int]:
    """The passages that hold a text, or a part of it where it runs from one into the next."""
    archive.close()
    found: set[int] = set()
    tails: dict[str, deque[tuple[int, str]]] = {}  # for each source, as many passages as a match can reach back over
    for position, (passage, _) in enumerate(archive.index.entries()):
        tail, own = tails.setdefault(passage.source, deque()), _normal(passage.text)
        if passage.start == 0:  # a new message
            tail.clear()
        before = "".join(text for _, text in tail)
        own = own.lstrip() if before.endswith(" ") else own
        matches = wanted.pattern.finditer(before + own, max(0, len(before) - wanted.longest))
        if match := next((each for each in matches if each.end() > len(before)), None):
            at = match.start()
            found.update([position], (earlier for earlier, text in tail if (at := at - len(text)) < 0))
        if own:
            tail.append((position, own))
        while tail and sum(len(text) for _, text in tail) - len(tail[0][1]) >= wanted.longest:
            tail.popleft()
    return sorted(found)


def redact_names(archive: Archive, wanted: Wanted) -> bool:
    """Rename the sources and sections whose names hold a text. Tells if there were any."""
    sources = archive.sources
    named = [name for name in sources if name not in (CONVERSATION, INSTRUCTIONS, UNNAMED) and wanted.is_in(name)]
    new = dict(zip(named, _free_names(set(sources)), strict=False))
    archive.change(archive.of_sources(named), lambda _, old: [(old[0]._replace(source=new[old[0].source]), old[1])])
    return _redact_sections(archive, wanted) or bool(named)


def _redact_sections(archive: Archive, wanted: Wanted) -> bool:
    sections = [passage.section or "" for passage, _ in archive.index.entries()] if archive.had_structure else []
    taken = dict.fromkeys(sections)
    new = dict(zip([name for name in taken if name and wanted.is_in(name)], _free_names(taken), strict=False))
    positions = [position for position, name in enumerate(sections) if name in new]
    archive.change(positions, lambda _, old: [(old[0]._replace(section=new[old[0].section or ""]), old[1])])
    return bool(new)


def _free_names(taken: Container[str]) -> Iterator[str]:
    return (name for number in count(1) if (name := f"{_REDACTED} {number}") not in taken)


def _drop_answers(archive: Archive, removed: Index, gone: Iterable[Passage], report: Report) -> int:
    """Drop the sentences of answers that quote what was `removed`, or use a word that only it told.

    Then purge the files, and report all that went. Returns how many passages of answers that touched.
    """
    index, messages = archive.index, archive.of_source(CONVERSATION) if removed.count else []
    said = zip(messages, index.entries(messages), strict=True)
    answers = {position for position, (passage, _) in said if passage.speaker == ASSISTANT}

    @cache
    def was_removed(phrase: str) -> bool:
        return bool(len(removed.having([phrase], "told", 1)) or len(removed.having([phrase], "answer", 1)))

    @cache
    def is_still_told(word: str) -> bool:
        return bool(len(index.having([word], "told", 1)))

    def is_quotation(run: list[str]) -> bool:
        return all(map(was_removed, run)) and not words.STOP_WORDS.issuperset(run) and was_removed(" ".join(run))

    def drawn(sentences: list[str]) -> Iterator[int]:
        for number, sentence in enumerate(sentences):
            used = words.words_of(sentence)
            runs = (used[start : start + QUOTATION] for start in range(len(used) - QUOTATION + 1))
            is_telling = any(was_removed(word) and not is_still_told(word) for word in set(used) - words.STOP_WORDS)
            if is_telling or any(map(is_quotation, runs)):
                yield number

    touched, drawn_passages = _drop_sentences(archive, sorted(answers), drawn)
    archive.purge()
    for passage in chain(gone, drawn_passages):
        report(passage)
    return touched


def _drop_sentences(archive: Archive, positions: list[int], choose: Choice) -> tuple[int, list[Passage]]:
    """Drop the chosen sentences of the passages at `positions`. Returns how many that touched, and what went."""
    left: dict[int, list[Passage]] = {}  # of each passage that loses text
    gone, copies = [], set()  # the second has the headings whose lines lose text, each with its source
    for run in _runs(archive.index, positions):
        text = "".join(passage.text for _, passage in run)
        edges = [0, *accumulate(len(passage.text) for _, passage in run)]
        for start, end in _chosen_stretches(text, edges, choose):
            touched = range(bisect_right(edges, start) - 1, bisect_left(edges, end))
            gone.append(_from(run[touched[0]][1], start - edges[touched[0]])._replace(text=text[start:end]))
            for number in touched:
                position, passage = run[number]
                copies |= _copies(passage, text, max(start, edges[number]), min(end, edges[number + 1]))
                pieces = left.setdefault(position, [passage])
                last = pieces.pop()  # stretches come in order, so this one is in the last piece
                offset = edges[number] + last.start - passage.start
                pieces += [last._replace(text=last.text[: max(start - offset, 0)]), _from(last, end - offset)]
    kept = [(position, piece) for position, pieces in left.items() for piece in pieces if piece.text]
    entries = defaultdict(list)
    for (position, _), entry in zip(kept, with_embeddings([piece for _, piece in kept]), strict=True):
        entries[position].append(entry)
    archive.change(sorted(left), lambda position, _: entries[position])
    _drop_headings(archive, archive.of_sources(source for source, _ in copies), lambda *copy: copy in copies)
    return len(left), gone


def _copies(passage: Passage, text: str, start: int, end: int) -> set[tuple[str, str]]:
    """The passage's headings that were made from the lines of which a stretch of `text` is a part."""
    before = text[max(start - outline.LONGEST_LINE, 0) : start].rpartition("\n")[2]
    after = text[end - 1 : end + outline.LONGEST_LINE].partition("\n")[0]
    lines, kind = (before + text[start : end - 1] + after).split("\n"), outline.kind_of(passage.source)
    return {(passage.source, each) for each in passage.headings for line in lines if outline.is_copy(each, line, kind)}


def _drop_headings(archive: Archive, positions: Sequence[int], goes: Callable[[str, str], bool]) -> None:
    """Passages carry copies of the headings above them. `goes` is given a source and a heading."""
    goes = cache(goes)

    def kept(passage: Passage) -> Headings:
        return tuple(heading for heading in passage.headings if not goes(passage.source, heading))

    if archive.had_structure:
        entries = zip(positions, archive.index.entries(positions), strict=True)
        changed = [position for position, (passage, _) in entries if kept(passage) != passage.headings]
        archive.change(changed, lambda _, old: [(old[0]._replace(headings=kept(old[0])), old[1])])


def _chosen_stretches(text: str, passage_edges: list[int], choose: Choice) -> list[tuple[int, int]]:
    """The start and the end of each stretch of chosen sentences."""
    edges = [0]
    for end in sentence_ends(text):
        if end - edges[-1] > _LONGEST_SENTENCE:
            edges += passage_edges[bisect_right(passage_edges, edges[-1]) : bisect_left(passage_edges, end)]
        edges.append(end)
    chosen = set(choose([text[start:end] for start, end in pairwise(edges)]))
    starts = [edges[number] for number in sorted(chosen) if number - 1 not in chosen]
    ends = [edges[number + 1] for number in sorted(chosen) if number + 1 not in chosen]
    stretches = []
    for start, end in zip(starts, ends, strict=True):
        if start and text[start - 1] not in "\r\n":  # the line keeps its start, so it keeps its line break too
            end = start + len(text[start:end].rstrip("\r\n"))
        stretches.append((start, end))
    return stretches


def _with_neighbours(index: Index, positions: list[int]) -> list[int]:
    """Add the passages of the same source into which a sentence at `positions` can reach."""
    by_source, near = defaultdict(list), set()
    for position, (passage, _) in zip(positions, index.entries(positions), strict=True):
        by_source[passage.source].append(position)
    for source, matches in by_source.items():
        own = index.of_source(source)
        for position in matches:
            at = bisect_left(own, position)
            near.update(own[max(at - _REACH, 0) : at + _REACH + 1])
    return sorted(near)


def _runs(index: Index, positions: list[int]) -> Iterator[Run]:
    runs: dict[str, Run] = {}  # the latest of each source
    for position, (passage, _) in zip(positions, index.entries(positions), strict=True):
        run = runs.get(passage.source)
        if run and not run[-1][1].leads_to(passage):
            yield runs.pop(passage.source)
        runs.setdefault(passage.source, []).append((position, passage))
    yield from runs.values()


def _from(passage: Passage, offset: int) -> Passage:
    """The rest of a passage from an offset on, with its own place."""
    return passage._replace(text=passage.text[:offset]).following(passage.text[offset:])


def _normal(text: str) -> str:
    return _SPACE.sub(" ", words.plain(text))
