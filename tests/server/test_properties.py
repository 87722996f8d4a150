"""Generated requests and generated answers. TIEREDKV_FUZZ=50 runs 50 times as many, from a new seed."""

import json
import os
from copy import deepcopy

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.server.harness import in_thread
from tests.server.test_answers import BARE
from tests.server.test_process import TOOLS
from tests.stream.vocabularies import PROSE, TEMPLATE
from tieredkv.server import sizing
from tieredkv.server.schema import ChatRequest
from tieredkv.session.calls import ToolCall

SCALE = int(os.environ.get("TIEREDKV_FUZZ", 1))


def examples(count):
    return settings(
        max_examples=count * SCALE,
        derandomize=SCALE == 1,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


@pytest.fixture(scope="module", params=[TEMPLATE, BARE], ids=["plain", "native"])
def server(request):
    with in_thread(template=request.param, spec="sink:4,124", archive="1MiB") as running:
        yield running


WORDS = ["system", "user", "assistant", "tool", "text", "object", "string", "array", "function", "time", "required"]
WORDS += ["type", "$ref", "$defs", "#", "#/properties/city", "properties", "items", "enum", "anyOf", "name", "content"]
WORDS += ["<|im_end|>", "\ue000message\ue001", "\ud800", "\0", "", " ", "{}", "[" * 300, "Where is Oslo?"]
TEXTS = st.sampled_from(WORDS) | st.text(max_size=12)
SCALARS = st.none() | st.booleans() | st.integers(-2, 4) | st.sampled_from([2**63, -(2**64)]) | st.floats() | TEXTS


def values(scalars, texts):
    return st.recursive(
        scalars, lambda x: st.lists(x, max_size=3) | st.dictionaries(texts, x, max_size=3), max_leaves=6
    )


CALLED = {"id": "a", "type": "function", "function": {"name": "time", "arguments": '{"city": "Oslo"}'}}
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": [{"type": "text", "text": "Oslo is in Norway. " + PROSE[:200]}], "name": "me"},
    {"role": "assistant", "content": None, "tool_calls": [CALLED]},
    {"role": "tool", "tool_call_id": "a", "content": "noon"},
    {"role": "user", "content": "Where is Oslo?"},
]
SAMPLING = {"n": 1, "seed": 1, "stop": ["a"], "temperature": 1, "top_p": 1, "top_k": 2, "min_p": 0, "stream": False}
SAMPLING |= {"logit_bias": {"7": 1}, "frequency_penalty": 1, "stream_options": {"include_usage": True}}
FORMAT = {"type": "json_schema", "json_schema": {"strict": True, "schema": TOOLS[0]["function"]["parameters"]}}
REQUESTS = [
    {"prompt": ["a", "b"]} | SAMPLING,
    {"prompt": [[7, 8]], "model": "tiny"},
    {"messages": MESSAGES} | SAMPLING,
    {"messages": MESSAGES[:4], "tools": TOOLS[1:], "tool_choice": {"type": "function", "function": {"name": "time"}}},
    {"messages": MESSAGES[4:], "response_format": FORMAT},
]


@st.composite
def requests(draw):
    """A good request, with a few of its values replaced, dropped or added to."""
    request = deepcopy(draw(st.sampled_from(REQUESTS)))
    path = "completions" if "prompt" in request else "chat/completions"
    for _ in range(draw(st.integers(1, 3))):
        holders = [each for each in sizing.values_in(request) if isinstance(each, dict | list)]
        places = [(x, key) for x in holders for key in (x if isinstance(x, dict) else range(len(x)))]
        holder, key = draw(st.sampled_from(places or [(request, "n")]))
        change = draw(st.sampled_from(["text", "text", "value", "drop", "add"]))
        if change == "drop" and places:
            del holder[key]
        elif change == "add" and isinstance(holder, list):
            holder.insert(draw(st.integers(0, len(holder))), deepcopy(holder[key]))
        else:
            holder[draw(TEXTS) if change == "add" else key] = draw(
                TEXTS if change == "text" else values(SCALARS, TEXTS)
            )
    return path, request | {"max_tokens": 2}


@examples(120)
@given(requests())
def test_any_request_is_answered_or_refused_as_the_clients_fault(server, asked):
    reply = server.http.post(f"/v1/{asked[0]}", content=json.dumps(asked[1]))
    assert reply.status_code in (200, 400, 404) and "server_error" not in reply.text, reply.text
    assert reply.status_code == 200 or reply.json()["error"]["message"]


@examples(200)
@given(values(SCALARS, TEXTS | st.text('"\\[{', max_size=4)), st.booleans())
def test_strings_arrays_and_objects_are_counted_exactly(value, is_ascii):
    held = list(sizing.values_in(value))
    count = sum(isinstance(x, str | list | dict) for x in held) + sum(len(x) for x in held if isinstance(x, dict))
    text = json.dumps(value, ensure_ascii=is_ascii).encode(errors="surrogatepass")
    assert sizing.is_too_dense([text], count - 1) and not sizing.is_too_dense([text], count)


def answered(server, pieces, is_cut_short=False, **options):
    """The text, the calls and the reason, if the model writes `pieces`, each tokenised by itself."""
    ids = [token for piece in pieces for token in server.tokenizer.encode(piece)]
    ids += [] if is_cut_short and ids else server.tokenizer.encode("<|im_end|>")
    body = {"messages": MESSAGES[4:], "tools": TOOLS, "temperature": 0, "max_tokens": len(ids)} | options
    answer, events = server.service.chat(ChatRequest.parse(json.dumps(body).encode()))[0].reply, []
    while not answer.finish_reason:
        events += answer.advance(np.float32(100) * (np.arange(len(server.tokenizer)) == ids[len(answer.ids)]))
    calls = [(each.name, each.arguments) for each in events if isinstance(each, ToolCall)]
    return "".join(each for each in events if isinstance(each, str)), calls, answer.finish_reason


FRAGMENTS = ["<tool_call>", "</tool_call>", "<tool", '{"name":', ' "time"', ', "arguments": ', ', "parameters": ', "{}"]
FRAGMENTS += ['{"name": "time", "arguments": {"a": ', "}}", "NaN", "1e999", '"\\ud800"', "<think>", "</think>", "END"]
FRAGMENTS += [*'{}[]",:\\\n a1日']


@examples(150)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=14), st.booleans(), st.booleans())
def test_whatever_a_model_writes_is_text_or_a_call_and_none_is_lost(server, pieces, is_cut_short, stops):
    written = "".join(pieces)
    text, calls, reason = answered(server, pieces, is_cut_short, stop=["END"] * stops)
    assert written.startswith(text) and not (stops and "END" in text)
    if not calls:
        assert text == (written.partition("END")[0] if stops else written) and reason != "tool_calls"
    for name, arguments in calls[: -1 if reason == "length" else None]:
        assert name == "time" and isinstance(json.loads(arguments.encode(), parse_constant=pytest.fail), dict)


PLAIN = st.text(st.characters(codec="utf-8", exclude_characters="<\ufffd"), max_size=8)
ARGUMENTS = st.dictionaries(PLAIN, values(st.none() | st.integers() | st.floats(-1e9, 1e9) | PLAIN, PLAIN), max_size=3)


@examples(60)
@given(st.lists(ARGUMENTS, min_size=1, max_size=2), st.booleans(), st.sampled_from([None, 0]), st.data())
def test_calls_come_back_as_written_wherever_they_are_cut(server, arguments, is_ascii, indent, data):
    syntax, dumped = (
        server.service._model.syntax,
        [json.dumps(x, ensure_ascii=is_ascii, indent=indent) for x in arguments],
    )
    written = "\n".join(f'{syntax.opener}{{"name": "time", "{syntax.arguments}": {each}}}' for each in dumped)
    cut = data.draw(st.integers(1, len(written)))
    text, calls, reason = answered(server, [written[:cut], written[cut:]])
    assert (text, [json.loads(each) for _, each in calls], reason) == ("", arguments, "tool_calls")

    text, calls, reason = answered(server, [written[:cut]], is_cut_short=True)
    assert reason == "length" and len(calls) == min(len(arguments), written[:cut].count('{"name": "time"'))
    assert text == ("" if calls else written[:cut])
    for (_, part), whole, value in zip(calls, dumped, arguments, strict=False):
        assert whole.startswith(part) or json.loads(part) == value
