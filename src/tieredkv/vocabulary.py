"""A model's vocabulary, free of the settings that it came with."""

from copy import copy

from tokenizers import Tokenizer


def without_limits(vocabulary: Tokenizer) -> Tokenizer:
    """A copy that neither pads nor truncates, whatever its file says or its last user asked for."""
    plain = copy(vocabulary)
    plain.no_padding()
    plain.no_truncation()
    return plain
