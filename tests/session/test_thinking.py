"""Thoughts in a stream and at the command line."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.server.test_thinking import FORMS, GPT_OSS, QWEN3, QWEN3_5, THOUGHT
from tests.state.fuzzing import fuzzed
from tests.stream.vocabularies import model_for, record, script, template_of, tokenizer_of
from tieredkv import Stream
from tieredkv.cli.job import Job
from tieredkv.session.thinking import KNOWN, Splitter, start_of_unfinished


@fuzzed(100)
@given(st.sampled_from(KNOWN), st.sets(st.integers(1, 150)))
def test_where_a_reply_is_cut_changes_nothing(thinking, cuts):
    text = f"\n{thinking.opener}\n a \n b <\n{thinking.closer}{''.join(thinking.headers[:1])}\n\nc {thinking.closer} "
    splitter, edges = Splitter(thinking), [0, *sorted(cuts), 999]
    found = [splitter.push(text[start:stop], stop == 999) for start, stop in zip(edges, edges[1:], strict=False)]
    assert [*map("".join, zip(*found, strict=True))] == ["a \n b <", f"c {thinking.closer} "]


def test_only_the_end_of_a_text_is_searched_for_an_unfinished_sign():
    """A thought's blanks are held, and searched again for each token."""

    class Text(str):
        def __getitem__(self, part):
            starts.append(part.start)
            return super().__getitem__(part)

    starts = []
    assert start_of_unfinished(Text(" " * 1000 + "</th"), ["</think>"]) == 1000 and len(starts) <= len("</think>")


def stream_that_says(model, text):
    tokenizer = tokenizer_of("bytes-controlled", template_of(model))
    stream = Stream(model_for(tokenizer), tokenizer, "exact", archive="1MiB")
    script(stream.model, tokenizer.encode(text + "</s>"))
    return stream


@pytest.mark.parametrize("leave_open", [False, True])
@pytest.mark.parametrize("model", [QWEN3, QWEN3_5, GPT_OSS])
def test_thoughts_reach_neither_the_answer_nor_the_memory_nor_the_archive(model, leave_open):
    opener, closer, _ = FORMS[model]
    stream = stream_that_says(model, f"{opener}{THOUGHT} zebra{closer}An okapi.")
    answer = stream.ask("Which?", leave_open=leave_open)
    assert ("".join(answer), answer.thoughts) == ("An okapi.", THOUGHT + " zebra")
    assert "okapi" in stream.transcript.recent_text and "zebra" not in stream.transcript.recent_text
    assert stream.search("okapi") and not stream.search("zebra")


@pytest.mark.parametrize(
    ("model", "ending"), [(QWEN3, "<think>\n\n</think>\n\n"), ("MiniMax-M2", "<think>\n\n</think>\n\n")]
)
def test_thinking_can_be_switched_off(model, ending):
    stream = stream_that_says(model, "An okapi.")
    stream.think, seen = False, record(stream.model)
    assert "".join(stream.ask("Which?")) == "An okapi." and ending + "An okapi." in stream.tokenizer.decode(seen)


def test_an_answer_that_is_cut_within_its_thoughts_goes_on_after_them():
    stream = stream_that_says(QWEN3_5, "A zebra, perhaps, or else")
    answer = stream.ask("Which?", 4, leave_open=True)
    assert (
        not list(answer)
        and answer.thoughts
        and stream.transcript.recent_text.endswith("assistant\n<think>\n\n</think>\n\n")
    )


def test_a_cut_answer_is_given_no_thought_that_the_model_did_not_have():
    stream = stream_that_says(QWEN3, "A zebra, perhaps, or else")
    said = "".join(stream.ask("Which?", 4, leave_open=True))
    assert said and stream.transcript.recent_text.endswith("assistant\n" + said)


def test_the_command_prints_the_answer_alone_and_tells_the_thoughts(capsys):
    Job(stream_that_says(QWEN3, "<think>\nA zebra?\n</think>\n\nAn okapi."), {}).write("Which?", 99, {})
    assert capsys.readouterr() == ("An okapi.\n", "tieredkv: the model thinks:\nA zebra?\n\n")


def test_a_long_run_of_empty_thoughts_is_passed_without_copying_the_rest_each_time():
    class Text(str):
        def __radd__(self, other):
            return self

        def __getitem__(self, part):
            copied.append(len(found := super().__getitem__(part)))
            return found

    copied, text = [], Text(5000 * "<think></think>" + "Yes.")
    assert Splitter(KNOWN[0]).push(text, is_last=True) == ("", "Yes.") and 0 < sum(copied) <= len(text)
