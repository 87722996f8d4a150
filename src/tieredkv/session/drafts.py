"""Guesses the next tokens of a reply from text that it may be quoting, so that one pass can check several.

A draft is what followed the longest earlier match of the reply's last tokens. Its length is the one that should give
the most tokens a second, by how often such matches have been right and by what longer passes cost.
"""

from array import array
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from statistics import median_low

import numpy as np

LONGEST = 15  # drafted tokens in one pass, over all its rows
WINDOW = 8192  # the last tokens, in which matches are looked for
# For a match of 1 token, of 2 and so on: the chance that the token after it is right, before the reply has shown it.
CHANCES = (0.2, 0.35, 0.5, 0.6, 0.7, 0.75, 0.8, 0.8, 0.85, 0.85, 0.9, 0.93)
LEARNING_RATE = 0.12  # of those chances
TOKEN_COST = 0.25  # of each further token in a pass, as a share of a pass of one, unless it has been measured
UNCOMPILED_COST = 1  # in the same unit, of leaving a compiled step, which takes only one token a row
SAMPLES = 7  # of each kind of pass
SAMPLE_LIFE = 200  # passes after which the oldest sample is dropped, so that an unlucky length is tried again
PHRASE = 16  # tokens by which the archive is searched...
WEAK_MATCH = 3  # ...when no match is longer than this
LONGEST_WAIT = 8  # tokens between two searches that find nothing
_BORDER = -1  # after each text from the archive

Quotes = Callable[[Sequence[int]], Sequence[int]]  # from a reply's last tokens to those of a text that has them


class PassCosts:
    """A fixed estimate of what a pass with drafts costs, as a multiple of a pass of the same rows without any."""

    def __init__(self, surcharge: float = 0) -> None:
        self._surcharge = surcharge  # for any draft at all

    def of(self, rows: int, drafted: int) -> float:
        return 1 + (self._surcharge * bool(drafted) + TOKEN_COST * drafted) / (1 + TOKEN_COST * (rows - 1))

    def note(self, rows: int, drafted: int, seconds: float) -> None:
        """It goes by no clock, so its drafts are the same in every run."""


class TimedCosts(PassCosts):
    """Corrects that estimate by what passes have taken on this machine."""

    def __init__(self) -> None:
        super().__init__()
        self._plain: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=SAMPLES))  # seconds, by rows
        self._ratios: dict[tuple[int, int], deque[float]] = defaultdict(lambda: deque(maxlen=SAMPLES))
        self._passes = 0

    def of(self, rows: int, drafted: int) -> float:
        return median_low([super().of(rows, drafted), *self._ratios.get((rows, drafted), ())])

    def note(self, rows: int, drafted: int, seconds: float) -> None:
        if not drafted:
            self._plain[rows].append(seconds)
        elif self._plain[rows]:
            self._ratios[rows, drafted].append(max(1, seconds / median_low(self._plain[rows])))
        self._passes += 1
        if self._passes % SAMPLE_LIFE == 0:
            for samples in filter(None, list(self._ratios.values())):
                samples.popleft()


class Drafter:
    """Drafts for one reply, which follows `text`."""

    def __init__(self, text: Iterable[int], costs: PassCosts | None = None, quotes: Quotes | None = None) -> None:
        self.costs, self._quotes = costs or PassCosts(), quotes
        self._text, self._quoted = array("q", deque(text, WINDOW)), array("q")
        self._chances = list(CHANCES)
        self._written = self._next_search = self._wait = 0  # in tokens of the reply
        self._source = 0  # the place after the last strong match, counted from the start of `_text`
        self._matched, self._guess = 0, list[int]()
        self._match()

    def add(self, token: int) -> None:
        """Takes the reply's next token. It learns from its guess whether or not that was drafted."""
        if self._guess:
            at = self._matched - 1
            self._chances[at] += LEARNING_RATE * ((token == self._guess[0]) - self._chances[at])
        self._text.append(token)
        self._written += 1
        if len(self._text) > WINDOW:
            del self._text[0]
            self._source -= 1
        self._match()
        if self._matched <= WEAK_MATCH and self._written >= self._next_search:
            self._search()

    def draft(self, most: int, rows: int, drafted: int, expected: float) -> tuple[list[int], float]:
        """A draft for a pass of `rows`, which has `drafted` tokens so far and is `expected` to give so many.

        Also returns what the pass is then expected to give.
        """
        costs, chance = self.costs, 1.0
        best = expected / costs.of(rows, drafted), 0, expected
        for length in range(1, min(most, LONGEST - drafted, len(self._guess)) + 1):
            chance *= self._chances[min(self._matched + length - 1, len(CHANCES)) - 1]
            expected += chance
            best = max(best, (expected / costs.of(rows, drafted + length), length, expected))
        return self._guess[: best[1]], best[2]

    def _match(self) -> None:
        """Among matches of the same length it takes the next after the last, as an edit goes on where it left off."""
        ids, before = np.frombuffer(self._quoted + self._text, np.int64), len(self._quoted)
        ends, self._matched = np.flatnonzero(ids[:-1] == ids[-1:]), 1
        while self._matched < min(len(CHANCES), len(ids)) and len(ends):
            longer = ends[(ends >= self._matched) & (ids[ends - self._matched] == ids[-1 - self._matched])]
            if not len(longer):
                break
            ends, self._matched = longer, self._matched + 1
        self._guess = []
        if len(ends):
            onward = ends[ends >= before + self._source] if self._source else ends[:0]
            start = 1 + int(onward[0] if len(onward) else ends[-1])
            self._guess = ids[start : start + LONGEST].tolist()
            if self._matched > WEAK_MATCH:
                self._source = start - before
            if _BORDER in self._guess:
                del self._guess[self._guess.index(_BORDER) :]
        if not self._guess:
            self._matched = 0

    def _search(self) -> None:
        """Searches less often while that is of no use, as in free prose."""
        if self._quotes and (found := self._quotes(self._text[-min(PHRASE, self._written) :])):
            self._quoted = (self._quoted + array("q", [*found, _BORDER]))[-WINDOW:]
            self._match()
        self._wait = 1 if self._matched > WEAK_MATCH else min(self._wait + 1, LONGEST_WAIT)
        self._next_search = self._written + self._wait
