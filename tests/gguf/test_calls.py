"""Tool calls and thoughts with what a GGUF file gives: a template or not even that, and no parser."""

from types import SimpleNamespace

import pytest

from tests.gguf import files
from tests.server.harness import in_thread
from tests.server.test_process import TOOLS
from tests.server.test_thinking import FORMS, GPT_OSS, QWEN3_5, asked, calls, parts
from tests.server.test_tool_forms import GEMMA_4, LFM, WRITTEN
from tests.stream.vocabularies import template_of
from tieredkv.runtimes.gguf import metadata
from tieredkv.runtimes.gguf.template import ChatTemplate, stand_in
from tieredkv.runtimes.loading import load_runtime
from tieredkv.session import notations

TYPES = {"text": "string", "digits": "string", "count": "integer", "on": "boolean", "list": "array", "map": "object"}
TYPES |= {"from": "string", "max-age": "string"}
ARGUMENTS = {"text": 'a "b": {c},\nNone </function> 日', "digits": "12", "count": -3, "on": True}
ARGUMENTS |= {"list": [1.5, "x"], "map": {"a b": [False, None]}, "from": "f(a=1)", "max-age": "2"}
CITY = {"city": {"type": "string", "description": "Where", "enum": ["Oslo", "Lima"]}}
CITY |= {"days": {"type": "array", "items": {"type": "integer"}}, "late": {"type": "boolean"}}


def tool(name, properties, **more):
    parameters = {"type": "object", "properties": properties, **more}
    return {"type": "function", "function": {"name": name, "description": "Tells.", "parameters": parameters}}


def turn(name, arguments):
    call = {"id": "1", "type": "function", "function": {"name": name, "arguments": arguments}}
    called = {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [call]}
    return [called, {"role": "tool", "tool_call_id": "1", "content": "Noon"}]


def rendered(source, messages, tools, **variables):
    return ChatTemplate({"tokenizer.chat_template": source}).render(messages, tools, bos_token="<s>", **variables)


@pytest.mark.parametrize(
    ("model", "parse"),
    [
        ("Qwen3.5-4B", notations.in_xml),
        ("google-gemma-4-31B-it", notations.in_gemmas_json),
        ("LFM2.5-8B-A1B", notations.in_python),
    ],
)
def test_a_parser_reads_back_what_the_template_writes_and_no_call_that_is_cut_short(model, parse):
    tools = [tool("my-files.read", {name: {"type": kind} for name, kind in TYPES.items()})]
    chat = rendered(template_of(model), [{"role": "user", "content": "Go!"}, *turn("my-files.read", ARGUMENTS)], tools)
    written = chat.partition("Go!")[2]
    assert parse(written, tools) == [("my-files.read", ARGUMENTS)]
    assert all(parse(written[:end], tools) in ([], parse(written, tools)) for end in range(len(written)))


@pytest.mark.parametrize(
    "call", ["f(1)", "f(a=open('x'))", "f(a={1})", "f(**{})", "f(a=b)", "f()-g()", "1", "[" * 999, "\0"]
)
def test_python_that_is_no_plain_call_is_not_one(call):
    assert notations.in_python(f"<|tool_call_start|>[{call}]<|tool_call_end|>", []) == []


def test_a_string_in_other_quotes_than_the_templates_is_left_as_it_is():
    text, wanted = "None of x,y: f(a=1)", [("f", {"a": "None of x,y: f(a=1)", "b": None})]
    assert notations.in_gemmas_json(f'<|tool_call>call:f{{ "a":"{text}",b:None}}<tool_call|>', []) == wanted
    for quote in ("'", '"', "'''", '"""'):
        call = f"<|tool_call_start|>[f(a={quote}{text}{quote},\n b=None)]<|tool_call_end|>"
        assert notations.in_python(call, []) == wanted


@pytest.mark.parametrize("properties", [["a"], "a", None, {"a": True}])
def test_a_schema_that_tells_no_types_does_not_stop_a_call(properties):
    call = "<function=f><parameter=a>1</parameter></function>"
    assert notations.in_xml(call, [tool("f", properties)]) == [("f", {"a": 1})]


@pytest.mark.parametrize(("family", "model"), [("gemma4", "google-gemma-4-31B-it"), ("gpt-oss", "openai-gpt-oss-120b")])
@pytest.mark.parametrize("variables", [{}, {"enable_thinking": True, "reasoning_effort": "high"}])
def test_our_template_writes_what_the_publishers_does(family, model, variables):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "When?"}]
    chat += [*turn("time", {"city": "Oslo", "days": [1, 2]}), *turn("time", {"city": "Lima", "late": True})]
    chat += [{"role": "assistant", "content": "At noon."}, {"role": "user", "content": "And?"}, *turn("time", {})]
    ours = stand_in({"general.architecture": family})
    for tools in (None, [tool("time", CITY, required=["city"]), tool("stop", {})]):
        for messages in (chat[start:end] for start in (0, 1) for end in (2, 4, 6, 8, 10)):
            theirs = rendered(template_of(model), messages, tools, **variables)
            assert rendered(ours, messages, tools, **variables) == theirs


# Each family's control tokens, and those that llama.cpp's converter leaves as text.
TOKENS = {
    QWEN3_5: ("", "<think> </think> <tool_call> </tool_call>"),
    GEMMA_4: ("<|turn> <turn|> <|tool> <tool|> <|think|>", '<|channel> <channel|> <|tool_call> <tool_call|> <|"|>'),
    GPT_OSS: ("<|start|> <|end|> <|channel|> <|message|> <|constrain|> <|call|> <|return|>", ""),
    LFM: ("<|tool_call_start|> <|tool_call_end|>", "<think> </think>"),
}
FAMILIES = {GEMMA_4: "gemma4", GPT_OSS: "gpt-oss"}


@pytest.mark.parametrize("model", TOKENS)
def test_a_server_reads_the_thoughts_and_calls_of_a_gguf_model(tiny, tmp_path, model):
    path, (controls, others) = tiny("llama").path, map(str.split, TOKENS[model])
    values, count = metadata.read(path).values, len(controls + others)
    added = {"tokens": controls + others, "token_type": [3] * len(controls) + [4] * len(others), "merges": []}
    changes = {f"tokenizer.ggml.{key}": values[f"tokenizer.ggml.{key}"][:-count] + new for key, new in added.items()}
    changes["tokenizer.chat_template"] = stand_in({"general.architecture": FAMILIES.get(model)}) or template_of(model)
    runtime = load_runtime(str(files.edited(path, tmp_path / "file", changes)), trained_length=4096)
    encode = type(runtime.vocabulary).from_str(runtime.vocabulary.to_str()).encode
    tokenizer = SimpleNamespace(encode=lambda text, **options: encode(text, **options).ids)

    opener, closer, before_call = FORMS.get(model, ("<think>", "</think>", "</think>"))
    written = opener + "Hm." + before_call + WRITTEN[model].removeprefix("</think>\n\n")
    with in_thread(spec="exact", runtime=runtime, tokenizer=tokenizer) as server:
        assert parts(asked(server, opener + "Hm." + closer + "Noon.", reasoning_effort="high")) == ("Hm.", "Noon.")
        reply = asked(server, written, tools=TOOLS, reasoning_effort="high", max_tokens=250)
        assert calls(reply) == [("time", {"city": city}) for city in ("Oslo", "Lima") if city in written]
        assert parts(reply) == ("Hm.", None)
        message = reply.choices[0].message
        results = [{"role": "tool", "tool_call_id": call.id, "content": "Noon"} for call in message.tool_calls]
        assert server.chat("Time?", message, *results, tools=TOOLS, max_tokens=1).choices
