"""The Messages API, held to the types of the official client."""

import json
from itertools import groupby

import anthropic
import pytest
from anthropic.types import Message, ModelInfo, RawMessageStreamEvent

from tests.server.harness import anthropic_client, conforming, emit, in_thread, say, sent_events, text_of, translated
from tests.stream.vocabularies import record
from tieredkv.server.job import End
from tieredkv.session.calls import ToolCall
from tieredkv.session.thinking import Thought

SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
TOOLS = [{"name": "weather", "description": "In a city.", "input_schema": SCHEMA}]
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
HELLO = {"role": "user", "content": "Hello"}
PREFILL = {"role": "assistant", "content": "It is <|im_end|>"}
CALLS = [ToolCall(number, f"call0000{number}", "weather", '{"city": "Oslo"}') for number in range(2)]
EVERYTHING = [Thought("Let me "), Thought("sée."), "One ", "moment.", *CALLS, End("tool_calls", 30, 10, 20, 4)]
USUAL = {"model": "tiny", "messages": [HELLO], "max_tokens": 60}


@pytest.fixture(scope="module")
def server():
    with in_thread() as running:
        running.anthropic = anthropic_client(running)
        yield running


def post(server, **fields):
    return server.http.post("/v1/messages?beta=true", json=USUAL | {"temperature": 0} | fields)


def create(server, **fields):
    return conforming(Message, post(server, **fields).json())


def test_it_answers_as_a_chat_does(server):
    chat = server.chat({"role": "system", "content": "Be brief."}, "Hello")
    message = create(server, system="Be brief.", max_tokens=8)
    assert message.content[0].text == text_of(chat) != "" and message.stop_reason == "max_tokens"
    assert (message.usage.input_tokens, message.usage.cache_read_input_tokens) == (1, chat.usage.prompt_tokens - 1)
    (model,) = server.http.get("/v1/models", headers={"anthropic-version": "2023-06-01"}).json()["data"]
    assert conforming(ModelInfo, model).id == "tiny"


def test_a_stop_sequence_is_named(server):
    say(server, "One. Two")
    message = create(server, stop_sequences=["x", " T"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("One.", "stop_sequence", " T")


def test_a_prefill_is_continued_as_plain_text():
    with in_thread(kind="marker-first") as server:
        seen = record(server.model)
        say(server, " noon")
        message = create(server, messages=[HELLO, PREFILL])
        assert message.content[0].text == " noon"
        assert server.tokenizer.decode(seen).endswith("assistant\nIt is <|im_end|> noon")
        assert seen.count(server.tokenizer.convert_tokens_to_ids("<|im_end|>")) == 1
        counted = server.http.post("/v1/messages/count_tokens", json={"model": "tiny", "messages": [HELLO, PREFILL]})
        assert counted.json()["input_tokens"] == message.usage.input_tokens


def test_a_stream_opens_with_the_tokens_of_its_prompt(server):
    for is_cached in (False, True):
        start, *_, delta, _ = sent_events(post(server, system="Count.", max_tokens=1, stream=True))
        first, last = start["message"]["usage"], delta["usage"]
        assert first == {name: last[name] for name in first} | {"output_tokens": 0}
        assert (first["input_tokens"] == 1) == is_cached


def test_a_stream_opens_fills_and_closes_each_block_in_turn(server):
    emit(server, *EVERYTHING)
    events = [conforming(RawMessageStreamEvent, event) for event in sent_events(post(server, stream=True))]
    steps = ((x.delta.type if x.type == "content_block_delta" else x.type, getattr(x, "index", None)) for x in events)
    blocks = [["thinking_delta", "signature_delta"], ["text_delta"], ["input_json_delta"], ["input_json_delta"]]
    assert [step for step, _ in groupby(steps)] == [
        ("message_start", None),
        *((x, at) for at, deltas in enumerate(blocks) for x in ("content_block_start", *deltas, "content_block_stop")),
        ("message_delta", None),
        ("message_stop", None),
    ]


@pytest.mark.parametrize(("display", "shown"), [("summarized", "Let me sée."), ("omitted", "")])
def test_blocks_come_the_same_in_a_stream_and_go_back_as_they_came(server, display, shown):
    options = {"tools": TOOLS, "thinking": {"type": "enabled", "budget_tokens": 40, "display": display}}
    emit(server, *EVERYTHING)
    whole = create(server, **options)
    emit(server, *EVERYTHING)
    with server.anthropic.messages.stream(**USUAL, **options) as events:
        assert events.get_final_message().to_dict(exclude_none=True) | {"id": whole.id} == whole.to_dict(
            exclude_none=True
        )
    thought, text, call, _ = whole.content
    assert (thought.thinking, text.text, call.input) == (shown, "One moment.", {"city": "Oslo"})
    assert (whole.stop_reason, whole.usage.output_tokens_details.thinking_tokens) == ("tool_use", 4)

    results = [{"type": "tool_result", "tool_use_id": each.id} for each in CALLS]
    results[0] |= {"content": [{"type": "text", "text": "Down"}], "is_error": True}
    turns = [HELLO, {"role": "assistant", "content": [block.model_dump() for block in whole.content]}]
    turns += [{"role": "user", "content": [*results, {"type": "text", "text": "Well?"}]}, HELLO]
    with translated(server) as seen:
        create(server, messages=turns, max_tokens=1, **options)
    _, answer, *rest = seen[0].messages
    assert (answer.reasoning_content, answer.content) == ("Let me sée.", "One moment.")
    assert [(x.id, json.loads(x.function.arguments)) for x in answer.tool_calls] == [(x.id, call.input) for x in CALLS]
    assert [(x.tool_call_id, x.content) for x in rest] == [
        (CALLS[0].id, "Error: Down"),
        (CALLS[1].id, ""),
        (None, "Well?\nHello"),
    ]
    assert (seen[0].reasoning_effort, seen[0].thinking_budget) == ("medium", 40)


def test_a_failure_in_a_stream_is_raised_by_the_client(server):
    emit(server, "Hel", RuntimeError("secret"))
    with pytest.raises(anthropic.APIStatusError, match="its log says why") as failure:
        list(server.anthropic.messages.create(**USUAL, stream=True))
    assert failure.value.body["error"]["type"] == "api_error"


def test_formats_and_choices_of_tools_are_enforced(server):
    wanted = {"type": "json_schema", "schema": SCHEMA | {"additionalProperties": False}}
    for options in ({"output_config": {"format": wanted}}, {"output_format": wanted}):
        assert json.loads(create(server, **options).content[0].text) in ({"city": "Oslo"}, {"city": "Lima"})
    assert create(server, tools=TOOLS, tool_choice={"type": "any"}).content[0].input["city"] in ("Oslo", "Lima")
    cut = create(server, tools=TOOLS, tool_choice={"type": "any"}, max_tokens=3)
    assert (cut.stop_reason, cut.content[0].input) == ("max_tokens", {})


def test_a_request_in_the_form_of_claude_codes_passes_and_finds_its_prefix(server):
    def ask(number):
        cached = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
        billing = f"x-anthropic-billing-header: cc_version=2.1; cc_entrypoint=cli; cch={number};"
        say(server, "Done.")
        return create(
            server,
            max_tokens=32_000,
            system=[{"type": "text", "text": billing}, {"type": "text", "text": "You write code.", **cached}],
            messages=[
                {"role": "user", "content": [{"type": "text", "text": "Go", **cached}]},
                {"role": "system", "content": "Be careful."},
            ],
            tools=[TOOLS[0] | cached | {"eager_input_streaming": True}],
            metadata={"user_id": "me"},
            thinking={"type": "adaptive"},
            output_config={"effort": "high"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        )

    with translated(server) as seen:
        ask(1)
        assert ask(2).usage.input_tokens == 1
        create(server, max_tokens=1, output_config={"effort": "high"})
    assert seen[0].messages[0].content == "You write code."
    assert [request.reasoning_effort for request in seen] == ["high", "high", "none"]


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "messages[0].content[0]", "image"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages[0].content[0].text", "required"),
        ({"messages": [{"role": "user", "content": [{"type": "thinking"}]}]}, "messages[0]", "assistant"),
        ({"messages": [HELLO, PREFILL], "tools": TOOLS, "tool_choice": {"type": "any"}}, "the request", "prefill"),
        ({"max_tokens": None}, "max_tokens", "required"),
        ({"tools": [SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}, "tool_choice", "not among"),
        ({"tools": [{"name": "a b", "input_schema": {}}]}, "tools[0].name", "pattern"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice", "name"),
        ({"stop_sequences": ["a"] * 17}, "stop_sequences", "16"),
        ({"thinking": {"type": "enabled", "budget_tokens": -1}}, "thinking.budget_tokens", "0"),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"type": 1}}}}, "output_config.format", "enf"),
    ],
)
def test_a_refusal_names_the_field_as_the_client_does(server, fields, param, words):
    message = (reply := post(server, **fields)).json()["error"]["message"]
    assert reply.status_code == 400 and message.startswith((f"{param}:", f"{param} ")) and words in message
