import pytest

from tests.stream.vocabularies import PROSE, tokenizer_of, whole
from tieredkv.evaluate.tokens import first_tokens


@pytest.mark.parametrize("kind", ["bytes", "marker-first"])
@pytest.mark.parametrize("count", [1, 700, 10**6])
def test_they_are_the_start_of_the_whole_text_with_special_names_as_text(kind, count):
    tokenizer, text = tokenizer_of(kind), "an </s> in the text " + PROSE[:9000]
    assert first_tokens(tokenizer, text, count).tolist() == whole(tokenizer, text)[:count]
