"""Whether an answer rests on its passages."""

import pytest

from tests.archive.test_search import talk
from tests.stream.test_asking import FACT, QUESTION, begin, say, well_read
from tests.stream.vocabularies import PROSE
from tieredkv.archive import semantic
from tieredkv.archive.archive import Archive
from tieredkv.session.retrieval import Question, retrieve
from tieredkv.session.support import quotes

DOCUMENTS = {
    "heron.md": "# Heron\n\nThe Heron pump weighs 4,120 kilograms. It is blue.\n\nIts warranty lasts two years.\n",
    "egret.md": "# Egret\n\nThe Egret pump was designed by Odalys Ferreira, and set by `max_flow`.\n",
    "parts.csv": "part,weight\nK-1077,4.6\nK-1078,6.4\n",
    "kettle.md": "The kettle was sold on 2021-03-05 for $1,299.50. It holds 1.5 litres, and lasts 24 months.\n",
    "茶.txt": "茶壶的设计师是王明，价格是三千元。",
    "manual": PROSE,
}
WEIGHT, DESIGN = "How much does the Heron pump weigh?", "Who designed the Egret pump?"


def count_tokens(text):
    """As a vocabulary in which only common words are whole."""
    return 1 if text in (" use", " pump") else 2 + len(text) // 4


def cited(question, answer, archive=None):
    if not archive:
        archive = Archive()
        for name, text in DOCUMENTS.items():
            archive.add(text, name, skimmed=True)
    return retrieve(Question(question), archive, 1300, count_tokens).cited(answer)


@pytest.mark.parametrize(
    ("question", "answer", "source"),
    [
        (WEIGHT, "It weighs 4120 kilograms.", "heron.md"),
        (WEIGHT, "Based on the document:\n\n1. 4,120 kg\n2. That is heavy to lift by hand.", "heron.md"),
        ("How long does the Heron's warranty last?", "2 years", "heron.md"),
        ("Is the Heron pump blue?", "Yes.", "heron.md"),
        (DESIGN, "Odalys Ferreira", "egret.md"),
        ("How is the Egret pump set?", "Use `max_flow`.", "egret.md"),
        ("What is the weight of part K-1077?", "4.6", "parts.csv"),
        ("When was the kettle sold?", "On March 5, 2021.", "kettle.md"),
        ("How long does the kettle last?", "Twenty-four months.", "kettle.md"),
        ("What does the kettle hold?", "1,5 litres", "kettle.md"),
        ("What was the kettle sold for?", "$1,299.5", "kettle.md"),
        ("茶壶的设计师是谁？", "王明", "茶.txt"),
    ],
)
def test_an_answer_cites_only_the_passage_that_gives_it(question, answer, source):
    assert [each.source for each in cited(question, answer)] == [source]


@pytest.mark.parametrize(
    ("question", "answer"),
    [
        (WEIGHT, "It weighs 4,210 kilograms."),
        (WEIGHT, "It weighs 4,120 kilograms, or about 9,083 pounds."),
        (WEIGHT, "I don’t know whether it is blue or weighs 4,120 kilograms."),
        (WEIGHT, "The documents do not say how many kilograms it is."),
        (WEIGHT, WEIGHT),
        (WEIGHT, "Rather a lot, people believe."),
        (WEIGHT, ""),
        (DESIGN, "It was designed by Odalys Okafor."),
        (DESIGN, "Okafor designed it with Ferreira."),
        ("How is the Egret pump set?", "By `min_flow`."),
        ("How is the Egret pump set?", "By max_flow, in pump.ini"),
        ("What is the weight of part K-1077?", "6.4"),
        ("What is the weight of part K-2077?", "4.6"),
        ("How loud is the Egret's motor at night?", "It was designed by Odalys Ferreira."),
        ("Who won the World Cup?", "France."),
        ("When was the kettle sold?", "2021-05-03"),
        ("茶壶的设计师是谁？", "李明"),
        ("茶壶的价格是多少？", "价格是五千元。"),
    ]
    + [
        ("How long does the kettle last?", f"It lasts {time}.")
        for time in (
            "thirty months",
            "one month",
            "a hundred months",
            "24 million months",
            "24 years",
            "24 months from May",
        )
    ]
    + [
        ("How long does the kettle last?", each)
        for each in ("36. months", "Fred says 24 months.", "24 months in the US.")
    ],
)
def test_an_invention_a_refusal_and_a_near_miss_cite_nothing(question, answer):
    assert cited(question, answer) == []


def test_the_extra_tells_another_products_warranty_from_this_ones(monkeypatch):
    monkeypatch.delenv(semantic.SWITCH)
    assert cited("How long is the warranty on the Heron?", "Two years.")
    assert cited("How long is the warranty on the Egret?", "Two years.") == []


def test_the_models_own_invention_does_not_become_a_source():
    archive = Archive()
    archive.add(DOCUMENTS["egret.md"], "egret.md")
    talk(archive, "Tell me of its maker and its price.", "The Egret pump costs 900 euros.")
    assert cited("What does the Egret pump cost?", "900 euros.", archive) == []
    assert cited("What did you say that the Egret pump costs?", "900 euros.", archive)


def test_the_quoted_lines_are_those_that_the_answer_uses():
    (line,) = quotes("Two years.", cited("How long does the Heron's warranty last?", "Two years."))
    assert (line.text.strip(), line.place) == ("Its warranty lasts two years.", "heron.md, line 5")


@pytest.mark.parametrize("is_exact", [False, True])
def test_a_stream_tells_whether_its_answer_is_supported(is_exact):
    stream = begin() if is_exact else well_read()
    if is_exact:
        assert say(stream.fork(), QUESTION, "Odalys Ferreira").cited is None
        stream.feed(FACT, source="lease.txt")
    right, wrong = say(stream.fork(), QUESTION, "Odalys Ferreira"), say(stream.fork(), QUESTION, "Bram Okafor")
    assert (right.supported, [each.place for each in right.cited]) == (True, ["lease.txt, line 1"])
    assert (wrong.supported, wrong.cited, wrong.passages) == (False, [], right.passages)
    assert bool(right.passages) != is_exact
