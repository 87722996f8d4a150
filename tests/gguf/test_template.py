from types import MappingProxyType

import pytest
from jinja2 import TemplateError
from jinja2.sandbox import SecurityError
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from scripts.convert import LLAMA_CPP
from tieredkv import UnsupportedError
from tieredkv.runtimes.gguf.template import ChatTemplate

REAL = [
    "meta-llama-Llama-3.2-3B-Instruct",
    "Qwen-Qwen3-0.6B",
    "HuggingFaceTB-SmolLM3-3B",
    "google-gemma-2-2b-it",
    "microsoft-Phi-3.5-mini-instruct",
    "mistralai-Mistral-Nemo-Instruct-2407",
    "ibm-granite-granite-3.3-2B-Instruct",
    "openai-gpt-oss-120b",
]
TOKENS = ["<unk>", "<bos>", "<eos>"]
USER = {"role": "user", "content": "Is 1 < 2, à Paris?\n"}
CALL = {"id": "123456789", "type": "function", "function": {"name": "weather", "arguments": {"city": "Orléans <b>"}}}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "é"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "<Rain>", "parameters": PARAMETERS}}]
CALLED = {"role": "assistant", "content": "", "tool_calls": [CALL], "reasoning": "I should look."}
RESULT = {"role": "tool", "tool_call_id": CALL["id"], "name": "weather", "content": "dry"}
CHATS = [
    ([USER], None),
    ([{"role": "system", "content": "Be brief."}, USER], []),
    ([USER, {"role": "assistant", "content": "Yes.", "tool_calls": None}, USER], None),
    ([USER], TOOLS),
    ([USER, CALLED, RESULT], TOOLS),
]


def template_of(source, **variants):
    named = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "tokens": TOKENS}
    values = {f"tokenizer.ggml.{key}": value for key, value in named.items()}
    values |= {f"tokenizer.chat_template.{name}": text for name, text in variants.items()}
    return ChatTemplate(values | {"tokenizer.chat_template": source})


def outcome(render, *arguments, **options):
    try:
        return render(*arguments, **options)
    except Exception as error:
        return type(error), str(error)


def outcomes(source, **variants):
    """For each chat, ours and transformers'."""
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(TOKENS)}, []))
    theirs = PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", bos_token="<bos>", eos_token="<eos>")
    theirs.chat_template = {"default": source, **variants}
    ours = template_of(source, **variants)
    return (
        [outcome(ours.render, *chat) for chat in CHATS],
        [outcome(theirs.apply_chat_template, *chat, tokenize=False, add_generation_prompt=True) for chat in CHATS],
    )


@pytest.mark.parametrize("name", REAL)
def test_a_real_template_gives_the_text_of_transformers(name):
    ours, theirs = outcomes((LLAMA_CPP / f"models/templates/{name}.jinja").read_text())
    assert ours == theirs and "à Paris?" in ours[0]


@pytest.mark.parametrize(
    "source",
    [
        "{{ bos_token }}{{ eos_token }}{{ unk_token }}{{ pad_token is defined }}{{ documents }}{{ tools }}\n",
        "{{ messages | tojson }}{{ tools | tojson(indent=1, sort_keys=true) }}{{ messages | tojson(true) }}",
        "  {% for m in messages %}\n  {% if loop.index == 2 %}{% break %}{% endif %}\n{{ m.role }}\n{% endfor %}",
        "{% set a = 1 %}{% generation %}{% set a = 2 %}{{ a }}{% endgeneration %}{{ a }}",
        "{{ strftime_now('%Y') }}{{ dict.fromkeys(['a']) }}{{ namespace(a=1).a }}",
    ],
)
def test_the_language_is_that_of_transformers(source):
    ours, theirs = outcomes(source)
    assert ours == theirs and all(isinstance(text, str) for text in ours)


def test_tools_choose_their_own_template():
    ours, theirs = outcomes("plain", tool_use="tools", rag="documents")
    assert ours == theirs == ["plain", "tools", "plain", "tools", "tools"]


def test_a_template_can_refuse_a_chat():
    with pytest.raises(TemplateError, match="roles must alternate"):
        template_of("{{ raise_exception('roles must alternate') }}").render([USER], None)


@pytest.mark.parametrize("source", ["{{ messages.append(1) }}", "{{ raise_exception.__globals__.keys() }}"])
def test_a_template_is_sandboxed(source):
    with pytest.raises(SecurityError):
        template_of(source).render([USER], None)


def test_a_template_sees_only_plain_data(tmp_path):
    template = template_of("{{ messages[0].content }}")
    assert template.render([MappingProxyType({"content": MappingProxyType({"a": 1})})], None) == "{'a': 1}"
    with pytest.raises(TypeError):
        template.render([{"content": tmp_path}], None)


def test_a_file_may_have_no_template():
    assert template_of("text") and not ChatTemplate({})
    with pytest.raises(UnsupportedError, match="no chat template"):
        ChatTemplate({}).render([USER], None)


DOUBLING = "{% set n = namespace(a=SEED) %}{% for i in range(99) %}{% set n.a = STEP %}{% endfor %}{{ n.a }}"
RUNAWAYS = {
    "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}": "recurses",
    "{% for a in [1] recursive %}{{ loop([1]) }}{% endfor %}": "recurses",
    "{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}": "nested too deeply",
    "{% for a in [1] %}" * 30 + "{% endfor %}" * 30: "cannot be compiled",
    "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}": "too long",
    "{% for a in range(99999) %}{% for b in range(99999) if false %}{% endfor %}{% endfor %}": "too long",
    "{% for a in range(99999) recursive %}{{ loop(range(99999)) if loop.depth < 2 }}{% endfor %}": "too long",
    "{% set a = 'a' * 99999 %}{% for i in range(99999) %}{{ a }}{% endfor %}": "memory",
    "{{ 'a' * 10 ** 10 }}": "memory",
    "{{ ['a' * 99999] * 99999 }}": "memory",
    "{{ 9 ** (9 ** 9) }}": "number",
    "{{ 'a' | center(10 ** 10) }}": "memory",
    "{{ 'a'.ljust(10 ** 10) }}": "memory",
    "{{ '%9999999999s' % 1 }}": "memory",
    "{{ '{:>9999999999}'.format(1) }}": "memory",
    "{{ ('a' * 99999).replace('a', 'a' * 99999) }}": "memory",
    "{{ range(99999) | map('string') | join('a' * 99999) }}": "memory",
    DOUBLING.replace("SEED", "'a'").replace("STEP", "n.a ~ n.a"): "memory",
    DOUBLING.replace("SEED", "'a'").replace("STEP", "n.a + n.a"): "memory",
    DOUBLING.replace("SEED", "'a' * 99").replace("STEP", "[n.a, n.a]"): "memory",
    DOUBLING.replace("SEED", "3").replace("STEP", "n.a * n.a"): "number",
}


@pytest.mark.parametrize("source", RUNAWAYS, ids=range(len(RUNAWAYS)))
def test_a_template_that_runs_away_is_stopped_with_one_line(source):
    with pytest.raises(TemplateError, match=RUNAWAYS[source]) as caught:
        template_of(source).render([USER], None)
    assert "\n" not in str(caught.value) and caught.value.__cause__ is None


def test_the_limits_grow_with_the_chat():
    pairs = "{% for a in messages %}{% for b in messages %}{% endfor %}{{ a.content + '.' }}{% endfor %}"
    assert template_of(pairs).render([{"role": "user", "content": "a"}] * 600, None) == "a." * 600
    assert len(template_of(pairs).render([{"role": "user", "content": "a" * 9_000_000}], None)) == 9_000_001
