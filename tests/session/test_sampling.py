import sys

import numpy as np
import pytest
import torch
import transformers

from tieredkv.session.sampling import LLAMA_CPP, Sampler, chat_options, generator

STOCK = {
    "repetition_penalty": (transformers.RepetitionPenaltyLogitsProcessor, [0.5, 1.3]),
    "no_repeat_ngram_size": (transformers.NoRepeatNGramLogitsProcessor, [1, 2, 3, 40, 41]),
    "temperature": (transformers.TemperatureLogitsWarper, [0.1, 2.0]),
    "top_k": (transformers.TopKLogitsWarper, [1, 7, 1000]),
    "top_p": (transformers.TopPLogitsWarper, [0.0, 0.3, 0.95]),
    "min_p": (transformers.MinPLogitsWarper, [0.05, 1.0]),
    "typical_p": (transformers.TypicalLogitsWarper, [0.01, 0.5, 0.99]),
}


@pytest.mark.parametrize("name", STOCK)
def test_each_option_gives_the_distribution_that_transformers_gives(name, monkeypatch):
    drawn_from, (stock, values) = [], STOCK[name]
    monkeypatch.setattr(torch, "multinomial", lambda probabilities, _: drawn_from.append(probabilities) or 0)
    chance = torch.Generator().manual_seed(0)
    for length in (0, 1, 2, *[40] * 20):
        scores, ids = 3 * torch.randn(100, generator=chance), torch.randint(5, (length,), generator=chance)
        scores[[3, 50]], scores[60:63] = -torch.inf, scores[63]  # banned tokens, and a tie
        for value in values:
            sampler = Sampler({}, {"do_sample": True, "top_k": 0} | {name: value})
            sampler.look_back(ids.tolist())
            sampler.draw(scores.numpy())
            expected = stock(value)(ids[None], scores[None].clone())[0].softmax(0)
            # Which of several equal tokens stay is arbitrary.
            torch.testing.assert_close(drawn_from.pop().sort().values, expected.sort().values)


def test_a_seed_draws_in_proportion_and_again_the_same():
    def drawn(seed):
        sampler = Sampler({}, {"do_sample": True, "seed": seed})
        return [sampler.draw(np.log(np.float32([0.1, 0.6, 0.3]))) for _ in range(2000)]

    assert drawn(1) == drawn(1) != drawn(2)
    assert np.bincount(drawn(1)) / 2000 == pytest.approx([0.1, 0.6, 0.3], abs=0.03)


@pytest.mark.parametrize(
    ("recommended", "given", "expected"),
    [
        ({}, {}, LLAMA_CPP),
        ({"do_sample": True, "temperature": None}, {}, LLAMA_CPP),
        ({}, {"temperature": 1.5}, LLAMA_CPP | {"temperature": 1.5}),
        ({"temperature": 0.6, "top_p": 0.9}, {}, {"temperature": 0.6, "top_k": 0, "top_p": 0.9}),
        ({"top_k": 64}, {"top_p": 0.5}, {"temperature": 1, "top_k": 64, "top_p": 0.5}),
        ({"do_sample": False}, {"temperature": 1}, LLAMA_CPP | {"temperature": 1}),
        ({"do_sample": False}, {"top_p": 0.5}, LLAMA_CPP | {"top_p": 0.5}),
    ],
)
def test_a_chat_samples_as_the_user_says_else_as_the_model_says_else_as_llama_cpp(recommended, given, expected):
    assert chat_options(recommended, given) == expected | {"do_sample": True}


def test_a_chat_is_greedy_at_temperature_0_or_if_the_model_says_so():
    assert chat_options({"top_k": 5, "repetition_penalty": 1.1}, {"temperature": 0}) == {"repetition_penalty": 1.1}
    assert chat_options({"do_sample": False}, {}) == {}


def test_without_torch_it_draws_anew_unless_it_is_seeded(monkeypatch):
    monkeypatch.delitem(sys.modules, "torch")

    def drawn(seed):
        sampler = Sampler({}, {"do_sample": True, "seed": seed})
        return [sampler.draw(np.zeros(10, np.float32)) for _ in range(30)]

    def chat(seed):
        shared = generator(seed)
        return drawn(shared), drawn(shared)

    assert drawn(None) != drawn(None)
    first, second = chat(-1)
    assert first != second and chat(-1) == (first, second) != chat(2)
