"""Text as tokens, by a tokenizer of transformers or a bare one."""

from typing import Any

import numpy as np
from tokenizers import Tokenizer

from tieredkv.session.tokenizer import Encoder, first_ids


def first_tokens(tokenizer: Any, text: str, count: int) -> np.ndarray:
    """`first_ids`, as the measures take them."""
    return np.array(first_ids(tokenizer, text, count), np.int64)


def plain_tokens(tokenizer: Any, text: str) -> list[int]:
    """With no token put before them."""
    if isinstance(tokenizer, Tokenizer):
        return tokenizer.encode(text, add_special_tokens=False).ids
    return tokenizer(text, add_special_tokens=False).input_ids


def opens_texts(tokenizer: Any, token: int) -> bool:
    if isinstance(tokenizer, Tokenizer):
        return token in Encoder(tokenizer).first_tokens
    return token == tokenizer.bos_token_id
