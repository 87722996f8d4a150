import pytest
import torch
import transformers

from tieredkv.stream.logits import PENALTIES, WARPERS

STOCK = {
    "repetition_penalty": (transformers.RepetitionPenaltyLogitsProcessor, [0.5, 1.3]),
    "no_repeat_ngram_size": (transformers.NoRepeatNGramLogitsProcessor, [1, 2, 3, 40, 41]),
    "temperature": (transformers.TemperatureLogitsWarper, [0.1, 2.0]),
    "top_k": (transformers.TopKLogitsWarper, [1, 7, 1000]),
    "top_p": (transformers.TopPLogitsWarper, [0.0, 0.3, 0.95]),
    "min_p": (transformers.MinPLogitsWarper, [0.05, 1.0]),
    "typical_p": (transformers.TypicalLogitsWarper, [0.01, 0.5, 0.99]),
}


@pytest.mark.parametrize("name", PENALTIES | WARPERS)
def test_each_processor_gives_what_transformers_gives(name):
    (stock, values), ours = STOCK[name], (PENALTIES | WARPERS)[name][1]
    generator = torch.Generator().manual_seed(0)
    for length in (0, 1, 2, *[40] * 20):
        scores, ids = 3 * torch.randn(100, generator=generator), torch.randint(5, (length,), generator=generator)
        scores[[3, 50]], scores[60:63] = -torch.inf, scores[63]  # banned tokens, and a tie
        for value in values:
            got = ours(scores, ids, value) if name in PENALTIES else ours(scores, value)
            assert torch.equal(got, stock(value)(ids[None], scores[None].clone())[0])
