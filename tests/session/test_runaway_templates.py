"""A transformers model's template that never ends is refused in one line."""

import pytest

from tests.stream.vocabularies import TEMPLATE, model_for, tokenizer_of
from tieredkv.errors import UnsupportedError
from tieredkv.runtimes.base import runtime_of
from tieredkv.session.template import Template

LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recurses"),
        (LOOPS, "too long"),
        ("{% for m in messages if m.role == 'assistant' %}" + LOOPS + "{% endfor %}", "too long"),
        ("{{ 'a' * 10 ** 10 }}", "memory"),
    ],
)
def test_it_is_stopped(source, words):
    tokenizer = tokenizer_of("bytes", TEMPLATE + source)
    with pytest.raises(UnsupportedError, match=rf"^the model's chat template cannot be used: .*{words}.*$"):
        Template(runtime_of(model_for(tokenizer), tokenizer))
