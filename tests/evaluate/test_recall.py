from collections import Counter
from copy import copy, deepcopy
from types import SimpleNamespace

import pytest
import torch

from tests.models import random_ids, tiny_model
from tests.stream.vocabularies import PROSE, model_for, tokenizer_of
from tieredkv import InputError
from tieredkv.evaluate import asking, recall
from tieredkv.evaluate.facts import KINDS, Fact, Passage, Quotation
from tieredkv.evaluate.reader import Reader
from tieredkv.evaluate.tokens import first_tokens
from tieredkv.runtimes.transformers import cache_argument


@pytest.fixture(scope="module")
def tokenizer():
    return tokenizer_of()


@pytest.mark.parametrize("length", [512, 4096])
def test_facts_of_every_kind_stand_at_all_depths_of_the_text(tokenizer, length):
    passages = recall.make_passages(tokenizer, first_tokens(tokenizer, PROSE, 10_000), length, 8192)
    facts = [fact for passage in passages for fact in passage.facts]
    assert len(facts) >= 100 and {len(passage.ids) for passage in passages} == {length}
    assert min(Counter(fact.kind for fact in facts)[kind] for kind in KINDS) > 25
    assert min(Counter(int(4 * fact.depth) for fact in facts)[quarter] for quarter in range(4)) > 15
    verbatim = 0
    for passage in passages:
        text = tokenizer.decode(passage.ids)
        assert len({tuple(fact.question) for fact in passage.facts}) == len(passage.facts)
        assert all(f"{tokenizer.decode(fact.answer)}." in text for fact in passage.facts)
        verbatim += sum(tokenizer.decode(fact.question + fact.answer).strip() in text for fact in passage.facts)
    assert verbatim == pytest.approx(0.75 * len(facts), abs=2)


def test_questions_about_a_passage_within_the_trained_length_are_within_it_too(tokenizer):
    ids = first_tokens(tokenizer, PROSE, 10_000)
    ends = [len(p.ids + f.question + f.answer) for p in recall.make_passages(tokenizer, ids, 512, 512) for f in p.facts]
    assert len(ends) == 108 and max(ends) == 512
    assert len(recall.make_passages(tokenizer, ids, 513, 512)[0].ids) == 513


def test_a_text_too_short_for_facts_is_refused(tokenizer):
    with pytest.raises(InputError, match="at least 226 tokens"):
        recall.make_passages(tokenizer, torch.arange(100), 100, 512)


def test_a_tokenizer_whose_facts_leave_no_room_is_refused():
    class Letters(SimpleNamespace):
        def __call__(self, text, add_special_tokens):
            return SimpleNamespace(input_ids=3 * list(text.encode()))

    with pytest.raises(InputError, match="no room"):
        recall.make_passages(Letters(bos_token_id=None), torch.arange(300), 300, 512)


@pytest.mark.parametrize("spec", [None, "exact"])
def test_a_fact_counts_only_if_greedy_decoding_gives_all_of_it(tokenizer, spec):
    model, ids, question = model_for(tokenizer), list(range(20, 120)), [7, 8, 9]
    out = model.generate(
        torch.tensor([ids + question]), min_new_tokens=3, max_new_tokens=3, **cache_argument(model, None)
    )
    right = out[0, -3:].tolist()
    answers = [right, [*right[:2], right[2] ^ 1], [right[0] ^ 1, *right[1:]], right]
    passage = Passage(ids, [Fact("word", 0, question, answer) for answer in answers])
    passage.quotations.extend(Quotation(0, question, answer) for answer in answers[:2])
    result = recall.measure(model, [passage], spec)
    assert (result.recalled, result.quoted) == ([True, False, False, True], [3, 2])


def test_quotations_come_from_all_depths_and_never_from_a_fact(tokenizer):
    passages = recall.make_passages(tokenizer, first_tokens(tokenizer, PROSE, 10_000), 2048, 8192)
    depths = Counter(int(4 * each.depth) for passage in passages for each in passage.quotations)
    assert depths.total() >= 60 and min(depths[quarter] for quarter in range(4)) >= 10
    for passage in passages:
        for each in passage.quotations:
            at = round(each.depth * len(passage.ids))
            assert each.question[-8:] + each.answer == passage.ids[at : at + 16]
            assert tokenizer.decode(each.question[:-8]) == "\n\n"
            assert not any(at <= round(fact.depth * len(passage.ids)) < at + 16 for fact in passage.facts)


@pytest.mark.parametrize(
    ("model_type", "options", "spec"),
    [
        ("llama", {}, None),
        ("gpt2", {}, None),
        ("mistral", {"sliding_window": 24}, None),
        ("llama", {}, "sink:4,28"),
        ("llama", {}, "adaptive:budget=128,heads=uniform"),
        ("gpt_neox", {}, "tiered:m=8"),
    ],
)
def test_questions_asked_together_are_answered_as_if_alone(monkeypatch, model_type, options, spec):
    monkeypatch.setattr(asking, "PASS_TOKENS", 70)
    reader, ids, questions = Reader(tiny_model(model_type, **options), spec), random_ids(300)[0], []
    reader.read(ids)
    for length in (3, 17, 9, 1, 12):
        question, answer = ids[length : 2 * length].tolist(), []
        for _ in range(4):
            alone = copy(reader)
            alone.cache = deepcopy(reader.cache)
            answer.append(int(alone.read(torch.tensor(question + answer))[-1].argmax()))
        questions.append(Quotation(0, question, answer))
    assert asking.ask(reader, questions) == [[True] * 4] * 5 and reader.cache.get_seq_length() == 300
