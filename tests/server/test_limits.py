"""Requests that would take far more than their size."""

import asyncio
import json
import tracemalloc
import urllib.error
import urllib.request

import openai
import pytest

from tests.server.harness import in_thread, text_of
from tests.stream.vocabularies import PROSE

HELLO = {"role": "user", "content": "Hello"}


@pytest.fixture(scope="module")
def server():
    with in_thread(request_bytes=8 << 20) as running:
        yield running


def holding(inner):
    return {"type": "object", "properties": {"a": inner}, "required": ["a"], "additionalProperties": False}


def chain(links, wrap=holding, reference="#/$defs/d{}", name=lambda index: {}):
    """Definitions that each refer to the next."""
    defined = {f"d{index}": name(index) | wrap({"$ref": reference.format(index + 1)}) for index in range(links)}
    return holding({"$ref": "#/$defs/d0"}) | {"$defs": defined | {f"d{links}": name(links) | {"type": "integer"}}}


def as_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


def as_tool(schema):
    return {"tools": [{"type": "function", "function": {"name": "x", "parameters": schema}}], "tool_choice": "required"}


@pytest.mark.parametrize("asking", [as_format, as_tool])
@pytest.mark.parametrize(
    "schema",
    [
        chain(1000),
        chain(3000, lambda inner: {"anyOf": [inner, {"type": "null"}]}),
        chain(3000, lambda inner: inner),
        chain(1000, reference="#a{}", name=lambda index: {"$anchor": f"a{index}"}),
        chain(1000, reference="#/%24defs/d{}"),
    ],
    ids=["properties", "anyOf", "bare", "anchors", "escaped"],
)
def test_a_schema_that_is_too_deep_is_refused(server, asking, schema):
    with pytest.raises(openai.BadRequestError, match="at most 256 levels"):
        server.chat("Hello", **asking(schema))


@pytest.mark.parametrize(
    "schema",
    [
        chain(2000, reference="urn:root#/$defs/d{}") | {"$id": "urn:root"},
        holding({"allOf": [{"type": "string", "pattern": f"x{index}"} for index in range(2000)]}),
        {"type": "object", "patternProperties": {f"^x{index}$": {} for index in range(3000)}},
    ],
    ids=["stack", "memory", "time"],
)
def test_a_schema_that_would_end_or_hold_the_process_is_refused(server, schema):
    with pytest.raises(openai.BadRequestError, match="too complex"):
        server.chat("Hello", **as_format(schema), timeout=120)


def test_deep_recursive_and_wide_schemas_are_enforced(server):
    tree = {"type": "object", "properties": {"a": {"type": "array", "items": {"$ref": "#"}}}, "required": ["a"]}
    shared = chain(40, lambda inner: {"type": "object", "properties": {"a": inner, "b": inner}, "required": ["a"]})
    for schema in (chain(126), tree, shared, holding({"enum": [f"value {index}" for index in range(5000)]})):
        assert text_of(server.chat("Hello", **as_format(schema))).startswith('{"a":')
    parameters = {"type": "object", "properties": {f"field{index}": {"type": "string"} for index in range(10)}}
    tools = [{"type": "function", "function": {"name": f"tool{x}", "parameters": parameters}} for x in range(200)]
    reply = server.chat("Hello", tools=tools, tool_choice="required", max_tokens=30, timeout=120)
    assert reply.choices[0].message.tool_calls


def many(item, count):
    return b"[" + b",".join([item] * count) + b"]"


def chat(**fields):
    fields = {"messages": json.dumps([HELLO]).encode()} | fields
    return b"{" + b",".join(b'"%b":%b' % (name.encode(), value) for name, value in fields.items()) + b"}"


def named(count, value):
    return b",".join(b'"k%d":%b' % (index, value) for index in range(count))


def with_calls(calls):
    return chat(messages=b'[{"role":"assistant","tool_calls":%b}]' % calls)


BODIES = {
    "empty messages": lambda: (chat(messages=many(b"{}", 600_000)), None),
    "fewer of them": lambda: (chat(messages=many(b"{}", 50_000)), "messages[0].role"),
    "numbers as messages": lambda: (chat(messages=many(b"0", 100_000)), "messages[0]"),
    "calls": lambda: (with_calls(many(b"0", 100_000)), "messages[0].tool_calls[0]"),
    "arguments": lambda: (
        with_calls(b'[{"id":"a","function":{"name":"a","arguments":"%b"}}]' % many(b"[]", 600_000)),
        "messages",
    ),
    "ignored": lambda: (chat(metadata=many(b"[]", 600_000)), None),
    "options": lambda: (chat()[:-1] + b"," + named(30_000, b"1") + b',"echo":true}', "echo"),
    "biases": lambda: (chat(logit_bias=b"{%b}" % named(30_000, b"1")), "logit_bias.k0"),
    "schema": lambda: (
        chat(response_format=b'{"json_schema":{"schema":{"enum":%b}}}' % many(b"0", 250_000)),
        "response_format",
    ),
    "ids": lambda: (b'{"prompt":%b}' % many(b"-1", 100_000), "prompt[0]"),
}


@pytest.mark.parametrize("kind", BODIES)
def test_a_body_of_many_small_faults_is_refused_in_about_its_own_memory(server, kind):
    body, param = BODIES[kind]()
    tracemalloc.start()
    try:
        reply = server.http.post("/v1/completions" if kind == "ids" else "/v1/chat/completions", content=body)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
    assert peak < 4 * len(body) + 5_000_000


def test_brackets_and_quotes_in_a_text_are_not_counted(server):
    body = json.dumps({"messages": [HELLO], "max_tokens": 1, "user": "\\" + '"[{\\' * 600_000})
    assert server.http.post("/v1/chat/completions", content=body).status_code == 200


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("completions", b" " * (20 << 20), 413),
        ("completions", 20 * [b" " * (1 << 20)], 413),
        ("none", b" " * (8 << 20), 404),
    ],
    ids=["whole", "in chunks", "another refusal"],
)
def test_a_client_that_sends_everything_before_it_reads_sees_its_refusal(server, path, body, status):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError) as refusal:
        opener.open(f"{server.url}/v1/{path}", body)
    with refusal.value as response:
        assert response.status == status and json.load(response)["error"]["message"]


def test_a_prompt_far_past_a_models_last_position_is_not_tokenised_to_its_end():
    short = in_thread(model_type="gpt2", max_position_embeddings=64, spec="exact", request_bytes=8 << 20)
    with short as server, pytest.raises(openai.BadRequestError, match="the prompt has over 65,600"):
        server.chat(PROSE * 100)


def test_text_that_a_client_is_slow_to_take_is_joined_in_order():
    from tieredkv.server.events import BACKLOG, EventQueue
    from tieredkv.server.job import End

    async def taken():
        queue = EventQueue()
        for number in range(20_000):
            queue.put(number % 2, f"{number} ")
        for index in range(2):
            queue.put(index, End("length", 1, 0, 10_000))
        return [each async for each in queue.events(2)]

    *texts, _, _ = asyncio.run(taken())
    assert len(texts) < BACKLOG + 40
    for choice in range(2):
        numbers = "".join(text for index, text in texts if index == choice).split()
        assert numbers == [str(number) for number in range(choice, 20_000, 2)]
