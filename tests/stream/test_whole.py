"""Requests about a whole text, and requests about none."""

import pytest

from tests.stream.test_asking import TOKENIZER, begin, say, well_read
from tests.stream.vocabularies import PROSE, record
from tests.stream.vocabularies import whole as whole_tokens
from tieredkv import InputError
from tieredkv.archive import query, whole
from tieredkv.archive.archive import Archive

LICENCE = "You may copy this document, or a summary or translation of this document, or write a poem about the sea.\n\n"
FILES = ["docs/CHANGELOG.md", "docs/guide.md", "lease.pdf"]


@pytest.mark.parametrize(
    ("message", "meant"),
    [
        ("Summarise this document.", FILES[2:]),
        ("Can you give me a short overview of the paper in three bullet points?", FILES[2:]),
        ("Translate the text into French", FILES[2:]),
        ("What is this about?", FILES),
        ("tl;dr", FILES),
        ("What are the main points of these documents?", FILES),
        ("Summarize the changelog", FILES[:1]),
        ("Summarise guide.md for a child.", FILES[1:2]),
        ('Sum up "docs/guide.md"', FILES[1:2]),
        ("Give me an overview of docs/", FILES[:2]),
        ("Summarise our conversation so far.", []),
        ("Translate into German: The rent is due.", []),
        ("Proofread this\nThe rnet is due.", []),
        ("Summarize the discussion about the deposit.", None),
        ("Can you summarize how I have managed my work?", None),
        ("What does the lease say about pets?", None),
        ("What is the main entrance's code?", None),
        ("What is the key length?", None),
        ("Who translated the guide?", None),
        ("Explain this document to me", FILES[2:]),
        ("What happens in the story?", FILES[2:]),
        ("Summarise the pdf in 100 words, in German", FILES[2:]),
        ("What is the key lease?", None),
        ("What does simplify do?", None),
        ("How do I make a plot?", None),
        ("What happens to Anna?", None),
        ("What happens when the file is full?", None),
        ("What are the key changes in 2.0?", None),
        ("What are the key events in March?", None),
        ("What is this Friday's meeting about?", None),
        ("Summarise the message from Bob", None),
        ('Summarise "Termination"', None),
    ],
)
def test_a_request_about_the_whole_is_told_from_one_about_a_part(message, meant):
    archive = Archive()
    for name in FILES:
        archive.add("Text.", name, skimmed=True)
    archive.close()
    assert whole.sources_meant(message, archive.index, has_answered=False) == meant


@pytest.mark.parametrize(
    "message",
    [
        "Summarise this document.",
        "Write a poem about the sea.",
        f"Translate this into French:\n\n{PROSE[:700]}\n\n{PROSE[700:1400]}\n\nIs this document signed?",
        f"{PROSE[:700]}\n\n{PROSE[700:1400]}\n\nPlease translate the above into French.",
        f"Make this sound friendlier.\n\n{PROSE[:700]}\n\n{LICENCE * 5}",
    ],
    ids=range(5),
)
def test_it_is_answered_as_with_no_archive(message):
    stream, without = well_read(LICENCE), well_read(LICENCE, archive=None)
    seen, expected = record(stream.model), record(without.model)
    answer = say(stream, message, "Fine.")
    say(without, message, "Fine.")
    assert (answer.passages, answer.cited, seen) == ([], None, expected)


@pytest.mark.parametrize(
    "message",
    ["Give me a story point estimate", "Write a user story for checkout", "Tell me a story from the book"],
)
def test_a_lookup_is_not_taken_for_a_creative_request(message):
    assert not query.is_creative(message) and query.is_creative("Tell me a short story, please.")


def test_a_skimmed_source_is_read_through_once():
    stream, pieces = begin(), []
    stream.feed("The walrus sleeps.", source="other.txt", skim=True)
    stream.feed(LICENCE + PROSE[:2000], source="report.txt", skim=True)
    seen = record(stream.model)
    for _ in range(2):
        answer = stream.ask("Summarise the report.", 1, progress=lambda given: pieces.extend(given) or given)
        list(answer)
        assert not answer.passages
    text = TOKENIZER.decode(seen)
    assert f"[From report.txt]\n{LICENCE}{PROSE[:2000]}\n\nSummarise the report." in text
    assert text.count(LICENCE) == 1 and "walrus" not in text
    assert "".join(each.text for each in pieces) == LICENCE + PROSE[:2000]


def test_a_request_about_the_last_answer_reads_nothing():
    stream = begin()
    stream.feed(PROSE[:2000], source="report.txt", skim=True)
    say(stream, "Hello", "Good day.")
    say(stream, "Translate that into French.", "Bonjour.")
    assert stream.tokens < 300


def test_of_a_large_folder_each_files_start_is_read(monkeypatch):
    monkeypatch.setattr(whole, "MOST_PASSAGES", 20)
    archive = Archive()
    for number in range(4):
        archive.add(PROSE[:5000], f"{number}.txt", skimmed=True)
    archive.close()
    pieces, is_all = whole.unread(archive.index, archive.sources)
    assert not is_all and len(pieces) == 20 and [each.source for each in pieces if not each.start] == archive.sources


def test_the_allowance_grows_with_the_memory_and_can_be_set():
    def shown(stream):
        stream.feed(PROSE, source="manual", skim=True)
        return sum(
            len(whole_tokens(TOKENIZER, each.text)) for each in stream.ask("When is an exception raised?").passages
        )

    small, large, chosen = begin(), begin(), begin()
    large = type(large)(large.model, TOKENIZER, "sink:4,4092", archive="1MiB")
    chosen.passage_tokens = 3000
    assert shown(small) <= 368 < shown(large) <= 1300 < shown(chosen) <= 3000
    chosen.passage_tokens = 0
    with pytest.raises(InputError, match="allowance"):
        chosen.ask("Why?")
