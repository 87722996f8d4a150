"""The measures that `compare` takes only when asked. Each gives plain data for one memory, and a table of it."""

from collections.abc import Callable
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np

from tieredkv.evaluate import papers, recall, story
from tieredkv.evaluate.facts import CUE, KINDS, QUOTED
from tieredkv.evaluate.reader import Model, subject_of
from tieredkv.evaluate.tokens import first_tokens
from tieredkv.runtimes.base import Runtime

Figures = dict[str, Any]
Columns = dict[str, str]


class Extra:
    """Making one refuses a text that is too short, so that no long work is lost."""

    key: str  # in the JSON
    about: str
    steps = 1  # how often `measure` reports progress

    def __init__(self, model: Model, tokenizer: Any, text: str, length: int) -> None:
        self.model, self.trained = model, subject_of(model).trained_length
        self.prepare(tokenizer, lambda count: first_tokens(tokenizer, text, count), length)

    def prepare(self, tokenizer: Any, first: Callable[[int], np.ndarray], length: int) -> None:
        raise NotImplementedError

    def measure(self, spec: str | None, advance: Callable[[], None]) -> Figures:
        raise NotImplementedError

    def columns(self, figures: Figures, full: Figures | None) -> Columns:
        raise NotImplementedError

    def tables(self, figures: Figures, full: Figures | None) -> dict[str, Columns]:
        """One memory's cells in each table, by the table's caption."""
        return {self.about: self.columns(figures, full)}


class Recall(Extra):
    key = "recall"

    def prepare(self, tokenizer: Any, first: Callable[[int], np.ndarray], length: int) -> None:
        ids = first(recall.passages_needed(length) * length)
        self.passages = recall.make_passages(tokenizer, ids, length, self.trained)
        self.steps, self.has_reference = len(self.passages), length <= self.trained
        self.about = (
            f"Recall of {sum(len(passage.facts) for passage in self.passages)} facts, planted in {self.steps} "
            f"passage(s) of {len(self.passages[0].ids):,} tokens and asked for after reading."
        )
        places = sum(len(passage.quotations) for passage in self.passages)
        self.about_quotation = (
            f"Quotation: given {CUE} tokens from one of {places} places in those passages, how many of the next "
            f"{QUOTED} are predicted, of {places * QUOTED} in all."
        )

    def measure(self, spec: str | None, advance: Callable[[], None]) -> Figures:
        result = recall.measure(self.model, self.passages, spec, advance)
        found = [fact for fact, recalled in zip(result.facts, result.recalled, strict=True) if recalled]
        return {
            "facts": len(result.facts),
            "recalled": len(found),
            "by_kind": {kind: sum(fact.kind == kind for fact in found) for kind in KINDS},
            "by_quarter": [sum(int(4 * fact.depth) == quarter for fact in found) for quarter in range(4)],
            "quotable": QUOTED * len(result.quoted),
            "quoted": sum(result.quoted),
        }

    def columns(self, figures: Figures, full: Figures | None) -> Columns:
        return {
            **self._count("recalled", figures, full),
            **{f"{kind}s": str(count) for kind, count in figures["by_kind"].items()},
            "by quarter,\noldest first": " ".join(f"{count:2}" for count in figures["by_quarter"]),
        }

    def tables(self, figures: Figures, full: Figures | None) -> dict[str, Columns]:
        return super().tables(figures, full) | {self.about_quotation: self._count("quoted", figures, full)}

    def _count(self, key: str, figures: Figures, full: Figures | None) -> Columns:
        reference = full[key] if full and self.has_reference else 0
        return {key: str(figures[key]), "of the\nfull's": f"{figures[key] / reference:.0%}" if reference else "-"}


class Questions(Extra):
    key = "questions"

    def __init__(self, runtime: Runtime, text: str, length: int, references: list[story.Reference]) -> None:
        self.model, self.story = runtime, story.prepare(runtime, text, references, length)
        self.about = (
            f"The whole story: cross-entropy of {len(references)} reference answer(s), each to a question asked after "
            f"{len(self.story.ids):,} tokens. The last column is the share that is kept of what the full cache gains "
            "over no text."
        )

    @cached_property
    def without_text(self) -> float:
        return fmean(story.measure(self.model, self.story.without_text(), None)[0])

    def measure(self, spec: str | None, advance: Callable[[], None]) -> Figures:
        losses = story.measure(self.model, self.story, spec)[0]
        advance()
        figures = {"cross_entropy": fmean(losses), "without_text": self.without_text}
        return {key: loss if np.isfinite(loss) else None for key, loss in figures.items()}

    def columns(self, figures: Figures, full: Figures | None) -> Columns:
        loss, without = figures["cross_entropy"], figures["without_text"]
        reference: Any = full and full["cross_entropy"]
        share = None if None in (loss, without, reference) else story.share(loss, without, reference)
        return {
            "cross-\nentropy": "-" if loss is None else f"{loss:.3f}",
            "with\nno text": "-" if without is None else f"{without:.3f}",
            "of the\nfull's gain": "-" if share is None else f"{share:.0%}",
        }


class Probe(Extra):
    key = "probe"
    PASSAGES = 4

    def prepare(self, tokenizer: Any, first: Callable[[int], np.ndarray], length: int) -> None:
        self.fill = max(papers.PROBED, min(length, self.trained) - papers.PROBED)
        self.ids = first(self.PASSAGES * (self.fill + papers.PROBED))
        self.passages = max(1, len(self.ids) // (self.fill + papers.PROBED))
        papers.cut_passages(self.ids, self.passages, self.fill + papers.PROBED)
        self.about = (
            f"Short-range probe: of {papers.PROBED} positions, at how many the likeliest token is that of causal "
            f"attention. A mean over {self.passages} passage(s)."
        )

    def measure(self, spec: str | None, advance: Callable[[], None]) -> Figures:
        probe = papers.short_range_probe(self.model, self.ids, spec, passages=self.passages, fill=self.fill)
        advance()
        return {"empty": probe.empty, "full": probe.full, "fill": probe.fill}

    def columns(self, figures: Figures, full: Figures | None) -> Columns:
        later = f"after\n{self.fill:,} tokens"
        return {"from\nempty": f"{fmean(figures['empty']):.1f}", later: f"{fmean(figures['full']):.1f}"}


class Health(Extra):
    key = "health"
    about = "Stream health: the share of distinct tokens in each window of 256, over 2,048 sampled tokens and 3 seeds."

    def prepare(self, tokenizer: Any, first: Callable[[int], np.ndarray], length: int) -> None:
        self.ids = first(papers.PROMPT)
        papers.require_positions(self.model, papers.PROMPT + papers.STREAM - 1)

    def measure(self, spec: str | None, advance: Callable[[], None]) -> Figures:
        health = papers.stream_health(self.model, self.ids, spec)
        advance()
        return {"ratios": health.ratios, "floors": health.floors}

    def columns(self, figures: Figures, full: Figures | None) -> Columns:
        first, *_, last = (f"{fmean(window):.2f}" for window in zip(*figures["ratios"], strict=True))
        floors = " ".join(f"{floor:.2f}" for floor in figures["floors"])
        return {"first\nwindow": first, "last\nwindow": last, "floor of\neach seed": floors}


class Validation(Extra):
    key = "validation"
    PASSAGES = 2

    def prepare(self, tokenizer: Any, first: Callable[[int], np.ndarray], length: int) -> None:
        papers.require_positions(self.model, 2 * self.trained)
        self.ids = first(self.PASSAGES * (2 * self.trained + 1))
        self.passages = max(1, len(self.ids) // (2 * self.trained + 1))
        papers.cut_passages(self.ids, self.passages, 2 * self.trained + 1)
        self.about = f"Validation: cross-entropy over {self.passages} passage(s) of twice the trained length."

    def measure(self, spec: str | None, advance: Callable[[], None]) -> Figures:
        result = papers.validation_loss(self.model, self.ids, spec, passages=self.passages)
        advance()
        means = np.mean([result.losses, result.past_trained], axis=1)
        whole, late = (mean.item() if np.isfinite(mean) else None for mean in means)
        return {"cross_entropy": whole, "past_trained": late}

    def columns(self, figures: Figures, full: Figures | None) -> Columns:
        whole, late = ("-" if value is None else f"{value:.3f}" for value in figures.values())
        return {"cross-\nentropy": whole, "past the\ntrained length": late}
