"""The start of a text, as tokens."""

import torch
from transformers import PreTrainedTokenizerBase

MARGIN = 64  # tokens near a cut may differ from those of the whole text


def first_tokens(tokenizer: PreTrainedTokenizerBase, text: str, count: int) -> torch.Tensor:
    """At most `count` ids, without tokenising much more of a long text. Names of special tokens stay text."""
    characters = 4 * (count + MARGIN)
    while True:
        ids = tokenizer(text[:characters], split_special_tokens=True, verbose=False).input_ids
        if len(ids) >= count + MARGIN or characters >= len(text):
            return torch.tensor(ids[:count], dtype=torch.long)
        characters *= 2
