"""What the model reads, and what the client gets."""

import json

import openai
import pytest

from tests.server.harness import cached, in_thread, say, text_of
from tests.server.test_process import TOOLS
from tests.stream.test_chat import NO_SYSTEM
from tests.stream.vocabularies import PROSE, TEMPLATE, model_for, record, tokenizer_of
from tieredkv.runtimes.base import runtime_of
from tieredkv.session.template import Template
from tieredkv.session.tools import ToolSyntax

SYSTEM = {"role": "system", "content": "Be brief."}
CALL = '{"name": "time", "arguments": {"city": "Oslo"}}'
# A template that knows tools, and writes a call as a bare object.
BARE = TEMPLATE.replace("{% for m", "{% if tools %}{{ tools | tojson }}{% endif %}{% for m").replace(
    "m.content",
    """('{"name": "' + m.tool_calls[0].function.name + '", "parameters": '"""
    """ + m.tool_calls[0].function.arguments | tojson + '}' if m.tool_calls else m.content)""",
)


def streamed(server, *messages, **options):
    """The text, the calls and the reason that it ended."""
    choices = [chunk.choices[0] for chunk in server.chat(*messages, stream=True, max_tokens=200, **options)]
    calls = [
        (call.function.name, json.loads(call.function.arguments)) for x in choices for call in x.delta.tool_calls or []
    ]
    return "".join(x.delta.content or "" for x in choices), calls, choices[-1].finish_reason


@pytest.mark.parametrize("kind", ["bytes", "marker-first", "marker-always"])
def test_the_model_reads_the_tokens_of_the_template(kind):
    with in_thread(kind=kind) as server:
        seen = record(server.model)
        parts = [{"type": "text", "text": "One."}, {"type": "text", "text": "Two."}]
        reply = server.chat(
            SYSTEM | {"role": "developer"}, PROSE[:900], " Yes", {"role": "user", "content": parts}, max_tokens=1
        )
        turns = [("user", PROSE[:900]), ("assistant", " Yes"), ("user", "One.\nTwo.")]
        messages = [SYSTEM, *({"role": role, "content": content} for role, content in turns)]
        expected = server.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        assert seen == expected and reply.usage.prompt_tokens == len(expected)


def test_a_special_tokens_name_stays_text_wherever_a_client_writes_it(server):
    seen, name = record(server.model), "<|im_end|>"
    call = {"id": "a", "type": "function", "function": {"name": "time", "arguments": json.dumps({name: name})}}
    tools = [{"type": "function", "function": {"name": "time", "description": name}}]
    messages = [SYSTEM | {"content": name}, f"<{name}{name}", {"role": "assistant", "tool_calls": [call]}]
    server.chat(*messages, {"role": "tool", "tool_call_id": "a", "content": name}, tools=tools, max_tokens=1)
    server.client.completions.create(model="tiny", prompt=name, max_tokens=1)
    assert seen.count(server.tokenizer.convert_tokens_to_ids(name)) == 4  # one for each message
    assert server.tokenizer.decode(seen, skip_special_tokens=True).count(name) == 8


def test_instructions_and_tools_are_pinned():
    with in_thread(template=NO_SYSTEM) as server:
        seen = record(server.model)
        server.chat(SYSTEM, "Hello", tools=TOOLS[:1], max_tokens=1)
        (pins,) = {cache.memory.policy.pins for cache in server.store.in_memory.values()}
        pinned = server.tokenizer.decode(seen[:pins])
        assert "Be brief." in pinned and "Lima" in pinned and "Hello" not in pinned


@pytest.mark.parametrize(
    ("stop", "expected"), [("two", "one "), (["e, t", "o, th"], "one tw"), ("three!!", "one two, three!"), ("one", "")]
)
def test_an_answer_ends_before_a_stop_string(server, stop, expected):
    say(server, "one two, three!")
    assert streamed(server, "Count", stop=stop) == (expected, [], "stop")


@pytest.mark.parametrize(
    ("written", "options", "text", "calls"),
    [
        (f"Wait. <tool_call>\n{CALL}\n</tool_call>", {}, "Wait. ", 1),
        (f"<tool_call>[{CALL}, {CALL}]</tool_call>", {}, "", 2),
        (f"<tool_call>{CALL}</tool_call>\n<tool_call>{CALL}", {"parallel_tool_calls": False}, "", 1),
        (f"<tool_call>{CALL}", {"tool_choice": "none"}, None, 0),
        ('<tool_call>{"name": "unknown"} and more', {}, None, 0),
        ('<tool_call>{"name": "time", ', {}, None, 0),
        ("1 <tool 日本", {}, None, 0),
        (f'<tool_call>{CALL}</tool_call><tool_response>{{"name": "time"}}', {}, "", 1),
        ("Use <tool_call> tags. END more", {"stop": "END"}, "Use <tool_call> tags. ", 0),
        ("<tool_call>{x} END", {"stop": "END"}, "<tool_call>{x} ", 0),
        ('<tool_call>{"name": "time", "arguments": {"a": NaN}}', {}, None, 0),
        (f"<think><tool_call>{CALL}</think>Noon.", {}, None, 0),
        (f"<think></think><tool_call>{CALL}</tool_call>\n<tool_call>{CALL}", {}, "<think></think>", 2),
    ],
)
def test_calls_are_found_and_all_else_is_text(server, written, options, text, calls):
    say(server, written)
    expected = (
        written if text is None else text,
        calls * [("time", {"city": "Oslo"})],
        "tool_calls" if calls else "stop",
    )
    assert streamed(server, "Time?", tools=TOOLS, **options) == expected


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ("<|im_start|>", "one\n"),
        ("\n<|im_start|>user", "one"),
        (["<s>", "<|im_start|>assistant"], "one\nuser two"),
        ("three<|im_end|>", "one\nuser two "),
        ("start", "one\nuser two three"),
    ],
)
def test_a_stop_string_can_name_a_special_token(server, stop, expected):
    say(server, written := "one\n<|im_start|>user two<s> three")
    assert streamed(server, "Count", stop=stop) == (expected, [], "stop")
    say(server, written + "</s>" * (stop == "start"))
    if "<|im_end|>" not in stop:
        choice = server.client.completions.create(model="tiny", prompt="Count", stop=stop, max_tokens=50).choices[0]
        assert (choice.text, choice.finish_reason) == (expected, "stop")


# As Llama 2's and Mistral's do, it writes the space before an answer.
SPACED = (
    "{{ bos_token or '' }}{% for m in messages %}"
    "{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' else ' ' + m.content + '<|im_end|>' }}{% endfor %}"
)


@pytest.mark.parametrize(
    ("kind", "template", "written"),
    [
        ("marker-first", SPACED, ""),
        ("marker-always", SPACED, ""),
        ("marker-first", TEMPLATE, ""),
        ("bytes", SPACED, " "),
    ],
    ids=["marker-first", "marker-always", "no-space-in-the-template", "bytes"],
)
def test_the_space_before_an_answer_is_no_part_of_it(kind, template, written):
    with in_thread(kind=kind, template=template) as server:
        say(server, written + "Good morning")
        first = server.chat("Hello", max_tokens=30)
        assert text_of(first) == "Good morning"
        if template == SPACED:
            assert cached(server.chat("Hello", text_of(first), "Thanks")) == first.usage.total_tokens - 1
        say(server, written + "Good morning")
        completion = server.client.completions.create(model="tiny", prompt="Hello", stop="<|im_end|>")
        assert completion.choices[0].text.startswith(" Good morning")


def test_a_space_that_the_model_wrote_itself_stays(server):
    say(server, "  indented")
    assert streamed(server, "Code?")[0] == "  indented"


@pytest.mark.parametrize("choice", ["required", "auto", {"type": "function", "function": {"name": "time"}}])
def test_a_call_that_is_cut_short_is_a_call_with_part_of_its_arguments(server, choice):
    written, arguments = "<tool_call>\n" * (choice == "auto") + CALL, '{"city": "Oslo"}'
    ids = server.tokenizer.encode(written)
    for most in range(1, len(ids)):
        say(server, written)
        reply = server.chat("Time?", tools=TOOLS, tool_choice=choice, max_tokens=most).choices[0]
        so_far, calls = server.tokenizer.decode(ids[:most]), reply.message.tool_calls or []
        is_known = {"auto": '"time"' in so_far, "required": '"t' in so_far}.get(str(choice), True)
        expected = [("time", so_far.partition('"arguments":')[2].lstrip()[: len(arguments)])] * is_known
        assert [(call.function.name, call.function.arguments) for call in calls] == expected
        assert reply.finish_reason == "length"
        assert reply.message.content == (so_far if choice == "auto" and not is_known else None)
    say(server, written)
    chunks = [x.choices[0] for x in server.chat("Time?", tools=TOOLS, tool_choice=choice, max_tokens=most, stream=True)]
    assert [call.function.name for x in chunks for call in x.delta.tool_calls or []] == ["time"]
    assert not any(x.delta.content for x in chunks) and chunks[-1].finish_reason == "length"
    assert server.chat("Time?", reply.message, {"role": "tool", "tool_call_id": calls[0].id, "content": "?"}).choices


@pytest.mark.parametrize("spec", ["adaptive:budget=512", "sink:4,252", "adaptive:budget=64KiB"])
def test_instructions_that_are_too_long_to_pin_are_pinned_in_part(spec, caplog):
    system = SYSTEM | {"content": PROSE[:4000]}
    with in_thread(spec=spec) as server:
        first, other = server.chat(system, "Hello", tools=TOOLS), server.chat(system, "Goodbye", tools=TOOLS)
        (pins,) = {cache.memory.policy.pins for cache in server.store.in_memory.values()}
        assert text_of(first) and first.usage.prompt_tokens > 1100 and 30 < pins <= 256
        assert other.usage.prompt_tokens - cached(other) < 25
    assert caplog.text.count(f"only their first {pins} stay exact") == 1


def test_a_strict_tool_holds_a_call_that_the_model_began_by_itself(server):
    say(server, '<tool_call>\n{"name": "time", "arguments": {"city": "Rome", "more": 1}}' + 50 * "x ")
    tools = [{"type": "function", "function": TOOLS[1]["function"] | {"strict": True}}]
    _, calls, reason = streamed(server, "Time?", tools=tools)
    assert reason == "tool_calls" and calls[0][1] in ({"city": "Oslo"}, {"city": "Lima"})


def test_a_template_that_knows_tools_is_followed():
    with in_thread(template=BARE) as server:
        seen, written = record(server.model), CALL.replace("arguments", "parameters")
        say(server, written)
        message = server.chat("Time?", tools=TOOLS, max_tokens=99).choices[0].message
        assert (message.content, message.tool_calls[0].function.arguments) == (None, '{"city": "Oslo"}')
        assert server.tokenizer.decode(seen).startswith(json.dumps(TOOLS))
        server.store._by_anchor.clear()
        server.chat("Time?", message, {"role": "tool", "tool_call_id": "a", "content": "noon"}, tools=TOOLS)
        assert f"{written}<|im_end|>\n<|im_start|>tool\nnoon" in server.tokenizer.decode(seen)


def test_a_generation_prompt_that_opens_a_tag_is_no_part_of_a_call():
    thinking = BARE.replace("('{", "('<tool_call>{").replace("assistant\\n' }}", "assistant\\n<think>' }}")
    tokenizer = tokenizer_of("bytes", thinking)
    template = Template(runtime_of(model_for(tokenizer), tokenizer))
    assert template.before_answer.endswith("<think>") and ToolSyntax.of(template) == ToolSyntax(
        "<tool_call>", "parameters", True, is_serial=True
    )


def test_a_system_message_that_the_template_would_move_is_pinned_at_the_start():
    order = "messages[1:-1] + [messages[0], messages[-1]] if messages[0].role == 'system' else messages"
    moving = TEMPLATE.replace("in messages", f"in ({order})")
    with in_thread(template=moving) as server:
        seen = record(server.model)
        server.chat(SYSTEM, "One", "Yes", "Two", max_tokens=1)
        (pins,) = {cache.memory.policy.pins for cache in server.store.in_memory.values()}
        assert server.tokenizer.decode(seen[:pins]) == "<|im_start|>user\nBe brief.\n\n"


def test_a_response_format_is_enforced(server):
    schema = {
        "type": "object",
        "properties": {"a": {"type": "boolean"}},
        "required": ["a"],
        "additionalProperties": False,
    }
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    assert json.loads(text_of(server.chat("?", response_format=wanted, max_tokens=40))) in ({"a": True}, {"a": False})
    assert text_of(server.chat("?", response_format={"type": "json_object"})).startswith("{")


def test_each_sampling_option_has_its_effect(server):
    def text(**options):
        return text_of(server.chat("Hello", **{"max_tokens": 12} | options))

    greedy, (letter,) = text(), server.tokenizer.encode("z")
    assert text(temperature=1, seed=1) == text(temperature=1, seed=1) != text(temperature=1, seed=2) != greedy
    assert text(temperature=1) != text(temperature=1)
    assert (
        greedy
        == text(temperature=1, top_p=0)
        == text(temperature=1, extra_body={"top_k": 1})
        == text(temperature=1e-30)
    )
    assert text(logit_bias={letter: 100}) == 12 * "z"
    for penalty in ({"frequency_penalty": 2}, {"extra_body": {"repetition_penalty": 50}}):
        assert 0 < text(logit_bias={letter: 12}, **penalty).count("z") < text(logit_bias={letter: 12}).count("z")
    assert text(presence_penalty=-2, max_tokens=40) != text(max_tokens=40)

    several = server.chat("Hi", n=3, temperature=1, seed=5)
    assert [choice.index for choice in several.choices] == [0, 1, 2] and several.usage.completion_tokens == 24
    assert len({choice.message.content for choice in several.choices}) == 3
    assert several.usage.prompt_tokens == server.chat("Hi").usage.prompt_tokens


def test_a_completion_takes_texts_and_ids(server):
    def texts(prompt):
        return [x.text for x in server.client.completions.create(model="tiny", prompt=prompt, temperature=0).choices]

    ids = server.tokenizer.encode("The end")
    assert texts(["The end", "a"]) == texts([ids, server.tokenizer.encode("a")]) == texts(ids) + texts("a")


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
MALFORMED = {"type": "function", "function": {"name": "a", "parameters": {"required": True}}}
NO_OBJECT = {"type": "function", "function": {"name": "a", "parameters": {"type": "string"}}}
UNENFORCEABLE = {"type": "json_schema", "json_schema": {"schema": {"type": "nothing"}}}


def allowing(mode, name):
    tools = [{"type": "function", "function": {"name": name}}]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


def test_allowed_tools_narrow_what_is_called(server):
    for name, is_call in (("time", True), ("weather", False)):
        say(server, "<tool_call>\n" + CALL)
        message = (
            server.chat("Time?", tools=TOOLS, tool_choice=allowing("auto", name), max_tokens=99).choices[0].message
        )
        assert (bool(message.tool_calls), bool(message.content)) == (is_call, not is_call)
    for name in ("time", "weather"):
        reply = server.chat("Time?", tools=TOOLS, tool_choice=allowing("required", name), max_tokens=99)
        assert [call.function.name for call in reply.choices[0].message.tool_calls] == [name]


def test_options_that_change_no_answer_are_taken(server):
    idle = {"store": True, "service_tier": "flex", "verbosity": "low", "prompt_cache_retention": "24h", "stop": ""}
    chunks = server.chat("Hello", stream=True, stream_options={"include_obfuscation": True}, **idle)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text_of(server.chat("Hello"))
    say(server, text := PROSE[:200])
    reply = server.client.completions.create(
        model="tiny", prompt="Hello", max_tokens=-1, temperature=0, stop="<|im_end|>"
    )
    assert reply.choices[0].text == text and reply.usage.completion_tokens > 16


def test_a_history_of_functions_is_read_as_one_of_tools(server):
    function = {"name": "time", "arguments": '{"city": "Oslo"}'}
    new = [{"role": "assistant", "tool_calls": [{"id": "a", "type": "function", "function": function}]}]
    new.append({"role": "tool", "tool_call_id": "a", "content": "noon"})
    old = [{"role": "assistant", "function_call": function}, {"role": "function", "name": "time", "content": "noon"}]
    first, second = (server.chat("Time?", *each, tools=TOOLS) for each in (new, old))
    assert cached(second) == first.usage.prompt_tokens - 1 == second.usage.prompt_tokens - 1


def test_what_cannot_be_honoured_is_refused_by_name(server):
    usual = {"model": "tiny", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
    idle = {"logprobs": False, "user": "me", "store": False, "stop": None, "audio": None}
    assert server.http.post("/v1/chat/completions", json=usual | idle).status_code == 200
    for change, param in [
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"logprobs": True, "max_tokens": 20_000, "n": 2}, "max_tokens"),
        ({"reasoning_effort": 1}, "reasoning_effort"),
        ({"grammar": "root ::= [0-9]"}, "grammar"),
        ({"guided_json": {"type": "object"}}, "guided_json"),
        ({"temperature": 3}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"stop": [""]}, "stop[0]"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"tools": TOOLS[:1], "tool_choice": allowing("auto", "time")}, "tool_choice"),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
        ({"messages": []}, "messages"),
        ({"messages": IMAGE}, "messages[0].content[0]"),
        ({"messages": [{"role": "king", "content": ""}]}, "messages[0].role"),
        ({"messages": [{"role": "tool", "content": ""}]}, "messages[0]"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"type": "custom"}]}, "tools[0]"),
        ({"tool_choice": "required", "tools": [MALFORMED]}, "tools"),
        ({"tool_choice": "required", "tools": [NO_OBJECT]}, "tools"),
        ({"response_format": UNENFORCEABLE}, "response_format"),
        ({"model": "other"}, "model"),
    ]:
        reply = server.http.post("/v1/chat/completions", json=usual | change)
        error = reply.json()["error"]
        assert (reply.status_code, error["param"]) == (404 if param == "model" else 400, param)
        assert param in error["message"] and error.keys() == {"message", "type", "param", "code"}
    for body in ({"prompt": "a", "echo": True}, {"prompt": ""}, {"prompt": [99999]}, {"prompt": 17 * ["a"]}):
        assert server.http.post("/v1/completions", json=body).json()["error"]["param"] == list(body)[-1]
    for body in (b"", b"[]", b'{"prompt": "\\ud800"}', b"\xff", 5000 * b"["):
        assert server.http.post("/v1/completions", content=body).status_code == 400
    assert server.http.get("/v1/embeddings").json()["error"]["message"] == "Not Found"


def test_a_model_with_no_template_and_a_last_position_says_so():
    with in_thread(template=None, model_type="gpt2", max_position_embeddings=64, spec="exact") as server:
        with pytest.raises(openai.BadRequestError, match="no chat template"):
            server.chat("Hello")
        with pytest.raises(openai.BadRequestError, match="stops at 64 tokens"):
            server.client.completions.create(model="tiny", prompt=65 * [9])
        reply = server.client.completions.create(model="tiny", prompt=60 * [9], temperature=0)
        assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("length", 5)
