"""The start of a text, as tokens."""

import torch
from transformers import PreTrainedTokenizerBase

from tieredkv.stream.encoder import Encoder


def first_tokens(tokenizer: PreTrainedTokenizerBase, text: str, count: int) -> torch.Tensor:
    """The first `count` ids that a Stream would read, or all if there are fewer. The rest is never tokenised."""
    encoder = Encoder(tokenizer)
    ids = list(encoder.first_tokens)
    for settled in encoder.push(text):
        ids += settled
        if len(ids) >= count:
            break
    return torch.tensor((ids + encoder.finish())[:count], dtype=torch.long)
