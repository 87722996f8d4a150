"""Drafts save passes, and change neither the reply nor the memory."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.layers import stored
from tests.server.harness import in_thread, say, text_of
from tests.stream.vocabularies import PROSE, TEMPLATE, model_for, save_model, script, tokenizer_of, whole
from tieredkv import Stream
from tieredkv.archive import archive as archives
from tieredkv.memory.row import Row
from tieredkv.session import drafts
from tieredkv.session.drafts import LONGEST, WINDOW, Drafter, PassCosts, TimedCosts
from tieredkv.session.reply import Reply
from tieredkv.session.sampling import Sampler

TOKENIZER = tokenizer_of("bytes", TEMPLATE)
SPEC = "adaptive:budget=128,bits=16"  # rounding could move a quantised number by a whole step
QUOTE = "The heron of Zanzibar counted seventeen purple lanterns before the ferry left the old harbour at dawn."


@pytest.fixture
def passes(monkeypatch):
    """For each pass with a draft, the tokens that it kept and those that it took back."""
    found, usual = [], Row.take_back

    def take_back(row, columns):
        found.append((len(row.mark.ids) - columns, columns))
        usual(row, columns)

    monkeypatch.setattr(Row, "take_back", take_back)
    return found


def assert_same_state(stream, other):
    (row,), (twin,) = stream.cache.memory.rows, other.cache.memory.rows
    ours, theirs = stream.transcript.context, other.transcript.context
    assert (row.history, row.mark, ours.pending, ours.recent) == (twin.history, None, theirs.pending, theirs.recent)
    assert stream.cache.counts == other.cache.counts and stream.cache.nbytes == other.cache.nbytes
    torch.testing.assert_close(stored(stream.cache.memory), stored(other.cache.memory), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("sampling", [{}, {"do_sample": True, "seed": 1}], ids=["greedy", "sampled"])
def test_the_tokens_and_the_state_are_the_same_across_folds_and_the_repack(passes, sampling, monkeypatch):
    """The drafts are given, since a text that repeats itself has ties between merges, which any rounding breaks."""
    drafted, chance = Stream(model_for(TOKENIZER), TOKENIZER, SPEC), random.Random(0)
    drafted.feed(TOKENIZER.decode(whole(TOKENIZER, PROSE[:1000])[:40]))
    plain, repack_at = drafted.fork(), drafted.cache.memory.plans[0][0].repack_at
    # At the end of a block. Within one, a count that is never read depends on where steps end.
    count, options = 193 - drafted.tokens, sampling | {"no_repeat_ngram_size": 1}
    expected = "".join(plain.generate(count, draft=False, **options))
    assert not passes and 40 < repack_at < plain.tokens - 64 and plain.cache.counts["merges"]
    ids = [*plain.transcript.context.recent, plain.last_token][-count:]

    def draft(drafter, most, *_):
        right = ids[drafter._written :][: max(0, min(most, chance.randint(1, LONGEST)))]
        return [token if chance.random() < 0.85 else 9 for token in right], 1

    monkeypatch.setattr(Drafter, "draft", draft)
    assert "".join(drafted.generate(count, **options)) == expected
    assert sum(kept > 1 for kept, _ in passes) > 5 < sum(back > 0 for _, back in passes)
    assert_same_state(drafted, plain)


def quoting(text, **options):
    """A stream that has read `text`, and whose model will say QUOTE."""
    stream = Stream(model := model_for(TOKENIZER), TOKENIZER, SPEC, **options)
    stream.feed(text, skim=bool(options))
    stream.feed("Again:")
    script(model, whole(TOKENIZER, QUOTE))
    return stream, len(whole(TOKENIZER, QUOTE))


def test_a_reply_that_is_dropped_leaves_just_what_it_gave(passes):
    stream, count = quoting(QUOTE + "\n")
    pieces, given = stream.generate(count), ""
    while not passes:
        given += next(pieces)
    assert passes[0][0] > 1 and stream.transcript.recent_text == f"{QUOTE}\nAgain:{given}"


def test_ctrl_c_within_a_draft_leaves_what_was_written(passes, monkeypatch):
    (stream, count), usual = quoting(QUOTE + "\n"), Reply.advance

    def advance(reply, logits):
        mark = stream.cache.memory.rows[0].mark
        if mark and len(mark.ids) > 3 and stream.cache.tokens_seen - len(mark.ids) == before + len(reply.ids) - 3:
            raise KeyboardInterrupt
        return usual(reply, logits)

    monkeypatch.setattr(Reply, "advance", advance)
    before = stream.tokens
    with pytest.raises(KeyboardInterrupt):
        list(stream.generate(count))
    written = TOKENIZER.decode(whole(TOKENIZER, QUOTE)[: stream.tokens - before])
    assert passes[-1][0] == 2 and stream.transcript.recent_text == f"{QUOTE}\nAgain:{written}"
    assert stream.cache.tokens_seen == stream.tokens - 1


def test_text_that_only_the_archive_holds_is_drafted_if_it_is_among_the_newest(passes, monkeypatch):
    text = f"{PROSE[:3000]}\n\n{QUOTE}\n\n{PROSE[3000:6000]}"
    stream, count = quoting(text, archive="unlimited")
    archive = stream.archive.fork()  # without the reply
    archive.close()
    assert "".join(stream.generate(count)) == QUOTE and sum(kept - 1 for kept, _ in passes) > count / 3
    assert "lanterns" in archive.around("ron of Zanzibar counted sev")
    monkeypatch.setattr(archives, "SEARCHED_PASSAGES", 3)
    assert not archive.around("ron of Zanzibar counted sev")


def test_the_servers_rows_draft_together_and_keep_their_stops_and_logprobs(passes):
    def answers():
        say(server, QUOTE)
        options = {"n": 2, "max_tokens": 200, "stop": ["ferry"], "logprobs": True}
        reply = server.chat(f"Repeat this: {QUOTE}", **options)
        assert [each.message.content for each in reply.choices] == [QUOTE.partition("ferry")[0]] * 2
        with ThreadPoolExecutor(3) as pool:
            bias = {"max_tokens": 60, "logit_bias": dict.fromkeys(range(60, 65), 100)}
            texts = list(pool.map(lambda start: text_of(server.chat(PROSE[start : start + 99], **bias)), (0, 50, 99)))
        return reply.usage.completion_tokens, [each.token for each in reply.choices[1].logprobs.content], texts

    with in_thread() as server:
        server.service.drafts = False
        expected, steps = answers(), server.metric("decode_steps_total")
        server.service.drafts = not passes
        assert answers() == expected and any(back for _, back in passes)
        assert server.metric("decode_steps_total") - steps < steps


@pytest.mark.parametrize("how", [["run", "--prompt", QUOTE], ["chat", "--temperature", 0]], ids=["run", "chat"])
def test_the_commands_draft_unless_told_not_to(command, passes, monkeypatch, tmp_path, how):
    monkeypatch.setattr(drafts, "TOKEN_COST", 0.01)
    options = [*how, "--model", save_model(tmp_path / "model", TEMPLATE), "--memory", 256, "--max-new-tokens", 40]
    plain = command(*options, "--no-draft", stdin=QUOTE.encode())
    assert plain.code == 0 and not passes
    assert command(*options, stdin=QUOTE.encode()).out == plain.out and passes


def drafted_by(drafter):
    return drafter.draft(LONGEST, 1, 0, 1)[0]


def test_a_draft_follows_the_longest_match_and_an_edit_goes_on_where_it_left_off():
    assert drafted_by(Drafter([1, 2, 3, 4, 5, 9, 3, 6, 1, 2, 3]))[:2] == [4, 5]
    drafter = Drafter([*range(10, 20), 7, 8, *range(20, 30), 7, 8, *range(30, 40)])
    for token in [*range(10, 19), 99, 7, 8]:
        drafter.add(token)
    assert drafted_by(drafter)[0] == 20


def test_a_draft_is_as_long_as_pays():
    def length(cost_of):
        costs = TimedCosts()
        for drafted in [*range(LONGEST + 1)] * 3:
            costs.note(1, drafted, cost_of(drafted))
        return len(drafted_by(Drafter([*range(50), *range(20)], costs)))

    assert length(lambda drafted: 1) == LONGEST
    assert length(lambda drafted: 1 + drafted) == 0
    assert length(lambda drafted: 1 if drafted < 4 else 9) == 3


@pytest.mark.parametrize(
    ("options", "has_torch", "is_timed"),
    [
        ({}, False, False),
        ({"do_sample": True, "seed": 1}, False, False),
        ({"do_sample": True}, True, False),
        ({"do_sample": True}, False, True),
    ],
    ids=["greedy", "seed", "torch's seed", "no seed"],
)
def test_only_a_reply_that_cannot_be_repeated_goes_by_the_clock(monkeypatch, options, has_torch, is_timed):
    model = Stream(model_for(TOKENIZER), TOKENIZER, SPEC).transcript.model
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch", torch if has_torch else None)
        sampler = Sampler({}, options)
    drafter = model.drafter(model.continuation(sampler, 9), [*range(50), *range(20)])
    before = drafted_by(drafter)
    for drafted in [*range(LONGEST + 1)] * 3:
        drafter.costs.note(1, drafted, 1 + drafted)
    assert before and drafted_by(drafter) == ([] if is_timed else before)


def test_only_a_strong_match_is_worth_leaving_a_compiled_step():
    model = Stream(model_for(TOKENIZER), TOKENIZER, SPEC).transcript.model

    def drafts_after(matched):
        return drafted_by(model.drafter(model.continuation(Sampler({}, {}), 9), [*range(50), *range(matched)]))

    assert drafts_after(2)
    model.runtime.compiles = True
    assert drafts_after(20) and not drafts_after(2)


def test_a_length_that_was_slow_is_tried_again_in_time():
    costs = TimedCosts()
    for drafted in (0, 3, 3, 3):
        costs.note(1, drafted, 1 + drafted)
    assert costs.of(1, 3) == 4
    for _ in range(2 * drafts.SAMPLE_LIFE):
        costs.note(1, 0, 1)
    assert costs.of(1, 3) == PassCosts().of(1, 3)


def test_text_that_quotes_nothing_gets_few_drafts_and_few_searches_in_bounded_memory():
    searches, chance = [], random.Random(0)
    drafter = Drafter(range(10**5), None, lambda ids: searches.append(ids) or range(10**6, 10**6 + 200))
    lengths = []
    for _ in range(1000):
        lengths.append(len(drafted_by(drafter)))
        drafter.add(chance.randrange(100))
    assert sum(lengths) < 30 and 0 < len(searches) < 150
    assert len(drafter._text) == len(drafter._quoted) == WINDOW
