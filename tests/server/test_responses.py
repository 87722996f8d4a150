"""The Responses API, held to the types of the official client."""

import json
from itertools import groupby

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types.responses import Response, ResponseStreamEvent

from tests.server.harness import conforming, emit, in_thread, say, sent_events, text_of, translated
from tests.state.fuzzing import fuzzed
from tests.stream.vocabularies import PROSE
from tieredkv.server.job import End
from tieredkv.server.protocols.responses.history import OVERHEAD, History, Turn, conversation
from tieredkv.session.calls import ToolCall
from tieredkv.session.thinking import Thought

SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "name": name, "parameters": SCHEMA, "strict": None} for name in ("weather", "time")]
CALLS = [ToolCall(number, f"call0000{number}", "weather", '{"city": "Oslo"}') for number in range(2)]
EVERYTHING = [Thought("Let me "), Thought("see."), "One ", "moment.", *CALLS, End("tool_calls", 30, 10, 20, 4)]
UNTYPED = ["store", "name", "bytes"]  # in a response, the event that ends a call, and the logprobs of an event


@pytest.fixture(scope="module")
def server():
    with in_thread() as running:
        yield running


def post(server, **fields):
    return server.http.post(
        "/v1/responses", json={"input": "Hello", "temperature": 0, "max_output_tokens": 60} | fields
    )


def create(server, **fields):
    return conforming(Response, post(server, **fields).json(), UNTYPED)


def streamed(server, **fields):
    events = [conforming(ResponseStreamEvent, x, UNTYPED) for x in sent_events(post(server, stream=True, **fields))]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


def test_it_answers_as_a_chat_does(server):
    chat = server.chat({"role": "system", "content": "Be brief."}, "Hello", logprobs=True, top_logprobs=2)
    options = {"instructions": "Be brief.", "max_output_tokens": 8, "top_logprobs": 2, "metadata": {"a": "b"}}
    response, events = create(server, **options), streamed(server, **options)
    assert response.output_text == text_of(chat) != "" and response.metadata == {"a": "b"}
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.usage.input_tokens, response.usage.output_tokens) == (chat.usage.prompt_tokens, 8)
    tokens = [(each.token, len(each.top_logprobs)) for each in chat.choices[0].logprobs.content]
    assert [(x.token, len(x.top_logprobs)) for x in response.output[0].content[0].logprobs] == tokens != []
    assert events[-1].type == "response.incomplete" and events[-1].response.output_text == response.output_text


def test_tokens_are_counted_with_the_conversation_before_them(server):
    asked = {"input": "And?", "tools": TOOLS, "previous_response_id": create(server, max_output_tokens=2).id}
    counted = server.client.responses.input_tokens.count(**asked)
    assert counted.input_tokens == create(server, max_output_tokens=1, **asked).usage.input_tokens


def test_a_stream_opens_fills_and_closes_each_item_in_turn(server):
    emit(server, *EVERYTHING)
    events = streamed(server, tools=TOOLS)

    def item(*steps):
        return ["output_item.added", *steps, "output_item.done"]

    def text(kind):
        return item("content_part.added", f"{kind}.delta", f"{kind}.done", "content_part.done")

    call = item("function_call_arguments.delta", "function_call_arguments.done")
    expected = ["created", "in_progress", *text("reasoning_text"), *text("output_text"), *call, *call, "completed"]
    assert [kind.removeprefix("response.") for kind, _ in groupby(event.type for event in events)] == expected
    response = events[-1].response
    assert not events[0].response.output and response.usage.output_tokens_details.reasoning_tokens == 4
    assert [x.item for x in events if x.type == "response.output_item.done"] == response.output
    assert all(x.item.status == "in_progress" for x in events if x.type == "response.output_item.added")
    written = ["", "", "", ""]
    for event in (x for x in events if x.type.endswith(".delta")):
        assert event.item_id == response.output[event.output_index].id
        written[event.output_index] += event.delta
    assert written == ["Let me see.", "One moment.", CALLS[0].arguments, CALLS[1].arguments]
    assert [response.output[0].content[0].text, response.output_text] == written[:2]
    assert conforming(Response, server.http.get(f"/v1/responses/{response.id}").json(), UNTYPED) == response


def test_a_failure_ends_a_stream_and_nothing_is_kept(server):
    emit(server, "Hel", RuntimeError("secret"))
    *_, error, failed = streamed(server)
    assert (error.type, error.code, failed.response.status) == ("error", "server_error", "failed")
    assert failed.response.output_text == "Hel" and "secret" not in failed.response.error.message
    assert server.http.get(f"/v1/responses/{failed.response.id}").status_code == 404


def test_a_history_is_the_same_whether_it_is_kept_sent_or_referred_to(server):
    emit(server, *EVERYTHING)
    first = create(server, instructions="Dropped.", tools=TOOLS)
    results = [{"type": "function_call_output", "call_id": call.id, "output": "12"} for call in CALLS]
    results[1]["output"] = [{"type": "input_text", "text": "13"}]
    hello, options = {"role": "user", "content": "Hello"}, {"tools": TOOLS, "max_output_tokens": 1}
    with translated(server) as seen:
        create(server, input=results, previous_response_id=first.id, **options)
        create(server, input=[hello, *(item.model_dump() for item in first.output), *results], **options)
        create(server, input=[hello, *({"id": item.id} for item in first.output), *results], **options)
    assert seen[0] == seen[1] == seen[2]
    asked, answer, *rest = seen[0].messages
    assert (asked.content, answer.reasoning_content, answer.content) == ("Hello", "Let me see.", "One moment.")
    assert [call.id for call in answer.tool_calls] == [each.tool_call_id for each in rest] == [x.id for x in CALLS]
    assert [each.content for each in rest] == ["12", "13"]


def test_a_chain_resumes_its_state_and_can_branch(server):
    say(server, "Yes.")
    first = create(server, input=PROSE[:3000])
    for question in ("And?", "Why?"):
        second = create(server, input=question, previous_response_id=first.id, max_output_tokens=8)
        assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1
        assert second.output_text == text_of(server.chat(PROSE[:3000], "Yes.", question))


def test_what_is_not_kept_is_not_found(server):
    say(server, "")
    first = create(server)
    assert (first.status, first.output[0].content[0].text) == ("completed", "")
    second, unkept = create(server, previous_response_id=first.id), create(server, store=False)
    assert server.client.responses.retrieve(first.id).id == first.id
    assert "stream" in server.http.get(f"/v1/responses/{first.id}?stream=true").json()["error"]["message"]
    server.client.responses.delete(first.id)
    for response in (first, unkept):
        for call in (server.client.responses.retrieve, server.client.responses.delete):
            with pytest.raises(openai.NotFoundError):
                call(response.id)
        with pytest.raises(openai.BadRequestError) as refusal:
            server.client.responses.create(input="Hello", previous_response_id=response.id)
        assert (refusal.value.code, refusal.value.param) == ("previous_response_not_found", "previous_response_id")
        assert post(server, input=[{"type": "item_reference", "id": response.output[0].id}]).status_code == 404
    with translated(server) as seen:
        create(server, previous_response_id=second.id, max_output_tokens=1)
    assert len(seen[0].messages) == 5


def test_a_conversation_is_no_longer_than_a_request_could_be(server):
    emit(server, "word " * 12_000, End("stop", 1, 0, 1))
    first = create(server)
    twice = {"input": [{"id": first.output[0].id}] * 2}
    for fields in (twice, {"input": "word " * 12_000, "previous_response_id": first.id}):
        error = post(server, **fields).json()["error"]
        assert error["code"] == "context_length_exceeded" and "100,000 bytes" in error["message"]


def test_formats_and_choices_of_tools_are_enforced(server):
    wanted = {"format": {"type": "json_schema", "name": "place", "schema": SCHEMA | {"additionalProperties": False}}}
    assert json.loads(create(server, text=wanted).output_text) in ({"city": "Oslo"}, {"city": "Lima"})
    named = {"type": "function", "name": "time"}
    for choice in (named, {"type": "allowed_tools", "mode": "required", "tools": [named]}):
        response = create(server, tools=TOOLS, tool_choice=choice, max_output_tokens=80)
        assert [(x.name, x.status) for x in response.output] == [("time", "completed")]
        assert response.tool_choice.model_dump() == choice
    cut = create(server, tools=TOOLS, tool_choice=named, max_output_tokens=3)
    assert [cut.status, cut.output[0].status] == ["incomplete"] * 2


def test_options_are_passed_on_or_taken(server):
    idle = {"truncation": "auto", "background": False, "include": ["reasoning.encrypted_content"], "user": "me"}
    idle |= {"prompt_cache_key": "a", "prompt_cache_options": {"ttl": "30m"}, "text": {"verbosity": "low"}}
    with translated(server) as seen:
        reasoning = {"effort": "low", "summary": "auto"}
        create(server, reasoning=reasoning, top_p=0.5, parallel_tool_calls=False, max_output_tokens=1, **idle)
    assert (seen[0].reasoning_effort, seen[0].top_p, seen[0].parallel_tool_calls) == ("low", 0.5, False)
    huge = b'{"input": "a", "tools": [{"type": "function", "name": "a", "parameters": {"maximum": 1e999}}], '
    assert server.http.post("/v1/responses", content=huge + b'"max_output_tokens": 1}').status_code == 200


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0]", "input_image"),
        ({"input": [{"type": "function_call", "call_id": "a", "name": "b"}]}, "input[0].arguments", "required"),
        ({"input": [{"type": "function_call_output", "call_id": "a", "output": ""}]}, "input", "call_id a"),
        ({"input": []}, "input", "at least 1"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice", "web_search"),
        ({"tools": [{"type": "function", "name": "a b"}]}, "tools[0].name", "pattern"),
        ({"tool_choice": "required"}, "tool_choice", "not among"),
        ({"tool_choice": "some"}, "tool_choice", "auto"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "colour"}}}}, "text.format", "enforced"),
        ({"reasoning": {"effort": 1}}, "reasoning.effort", "string"),
        ({"max_output_tokens": 1 << 21}, "max_output_tokens", "1048576"),
        ({"max_output_tokens": 1 << 20, "top_logprobs": 1}, "max_output_tokens", "logprobs"),
        ({"background": True}, "background", "not supported"),
        ({"conversation": "conv_1"}, "conversation", "not supported"),
    ],
)
def test_a_refusal_names_the_field_as_the_client_does(server, fields, param, words):
    error = (reply := post(server, **fields)).json()["error"]
    assert (reply.status_code, error["param"]) == (400, param)
    assert error["message"].startswith(param) and words in error["message"]


def test_the_least_recently_used_goes_first_and_a_chain_keeps_its_start():
    history, turn = History(40_000, 1 << 20), None
    history.keep("used", Turn(None, [b"0"], []), b"")
    history.keep("unused", Turn(None, [b"0"], []), b"")
    for number in range(30):
        history.keep(str(number), turn := Turn(turn, [b"%d" % number], [b"true"]), b" " * 3000)
        assert history.find("used") and history.size <= 40_000
    assert not history.find("unused") and not history.find("0")
    assert json.loads(conversation(history.find("29").turn, [b"null"])) == [
        *(item for number in range(30) for item in (number, True)),
        None,
    ]


@fuzzed(100)
@given(st.lists(st.tuples(st.booleans(), st.integers(0, 30), st.integers(0, 2000)), max_size=40))
def test_the_size_of_a_history_is_that_of_what_can_be_reached(steps):
    """A parent can also be one that was forgotten while its child was answered."""
    history, turns = History(20_000, 1 << 20), [None]
    for is_kept, which, size in steps:
        if is_kept:
            turns.append(Turn(turns[which % len(turns)], [b" " * size], []))
            history.keep(str(len(turns)), turns[-1], b" " * size)
        else:
            history.forget(str(which))
        kept, reached = list(history._kept.values()), set()
        for turn, _ in kept:
            while turn:
                reached.add(turn)
                turn = turn.parent
        assert history.size == sum(x.size for x in reached) + sum(len(x.body) + OVERHEAD for x in kept)
        assert history.size <= 20_000 or len(kept) == 1
