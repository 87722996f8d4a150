"""Text as tokens, by a tokenizer of transformers or a bare one."""

from typing import Any

import torch
from tokenizers import Tokenizer

from tieredkv.session.tokenizer import Encoder


def first_tokens(tokenizer: Any, text: str, count: int) -> torch.Tensor:
    """The first `count` ids that a Stream would read, or all if there are fewer. The rest is never tokenised."""
    encoder = Encoder(tokenizer)
    ids = list(encoder.first_tokens)
    for settled in encoder.push(text):
        ids += settled
        if len(ids) >= count:
            break
    return torch.tensor((ids + encoder.finish())[:count], dtype=torch.long)


def plain_tokens(tokenizer: Any, text: str) -> list[int]:
    """With no token put before them."""
    if isinstance(tokenizer, Tokenizer):
        return tokenizer.encode(text, add_special_tokens=False).ids
    return tokenizer(text, add_special_tokens=False).input_ids


def opens_texts(tokenizer: Any, token: int) -> bool:
    if isinstance(tokenizer, Tokenizer):
        return token in Encoder(tokenizer).first_tokens
    return token == tokenizer.bos_token_id
