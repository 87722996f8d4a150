"""Ollama's API, held to the types of the official client."""

import json

import ollama
import pytest

from tests.server.harness import conforming, emit, in_thread, text_of, translated
from tieredkv.server.job import End
from tieredkv.session.calls import ToolCall
from tieredkv.session.thinking import Thought

HELLO = {"role": "user", "content": "Hello"}
GREEDY = {"temperature": 0, "num_predict": 8}
CALLS = [ToolCall(number, f"call0000{number}", "weather", '{"city": "Oslo"}') for number in range(2)]
UNTYPED = ["id", "index", "bytes", "prompt_eval_cached_count"]  # in Ollama's own types, and not in this client's


@pytest.fixture(scope="module")
def server():
    with in_thread(kind="marker-first") as running:
        yield running


def post(server, route, **fields):
    return server.http.post(f"/api/{route}", json={"model": "tiny:latest", "options": GREEDY} | fields)


def lines(server, route, **fields):
    kind = ollama.ChatResponse if route == "chat" else ollama.GenerateResponse
    return [conforming(kind, json.loads(line), UNTYPED) for line in post(server, route, **fields).text.splitlines()]


def test_it_streams_by_default_and_answers_as_a_chat_does(server):
    system = {"role": "system", "content": "Be brief."}
    chat = server.chat(system, "Hello", logprobs=True, top_logprobs=2)
    assert post(server, "chat", messages=[HELLO]).headers["content-type"] == "application/x-ndjson"
    for options in ({}, {"stream": False}):
        options |= {"logprobs": True, "top_logprobs": 2}
        chatted = lines(server, "chat", messages=[system, HELLO], **options)
        generated = lines(server, "generate", system="Be brief.", prompt="Hello", **options)
        assert "".join(x.message.content for x in chatted) == "".join(x.response for x in generated) == text_of(chat)
        for parts in (chatted, generated):
            *earlier, last = parts
            assert bool(earlier) == ("stream" not in options) and last.model == "tiny:latest"
            assert (last.done_reason, last.prompt_eval_count, last.eval_count) == (
                "length",
                chat.usage.prompt_tokens,
                8,
            )
            assert last.total_duration >= last.eval_duration > 0
            tokens = [each.token for part in parts for each in part.logprobs or ()]
            assert tokens == [each.token for each in chat.choices[0].logprobs.content] != []


def test_a_raw_prompt_can_apply_the_template_itself(server):
    chat = server.chat("Hello")
    prompt = server.tokenizer.apply_chat_template([HELLO], add_generation_prompt=True, tokenize=False)
    for given in (prompt, prompt.removeprefix("<s>")):
        (reply,) = lines(server, "generate", prompt=given, raw=True, stream=False)
        assert (reply.response.strip(), reply.prompt_eval_count) == (text_of(chat).strip(), chat.usage.prompt_tokens)


def test_a_model_without_a_template_completes_the_prompt():
    with in_thread(template=None) as server:
        expected = server.client.completions.create(model="tiny", prompt="The", temperature=0, max_tokens=8)
        (first,) = lines(server, "generate", prompt="The", stream=False)
        assert first.response == expected.choices[0].text
        (second,) = lines(server, "generate", prompt=" end", context=first.context, stream=False)
        assert second.prompt_eval_count == len(server.tokenizer.encode(f"The{first.response} end"))
        assert post(server, "show").json()["capabilities"] == ["completion"]
        assert post(server, "chat", messages=[HELLO]).status_code == 400


def test_an_empty_request_only_loads(server):
    before = server.metric("prompt_tokens_total")
    for route in ("chat", "generate"):
        (reply,) = lines(server, route, keep_alive="5m")
        assert (reply.done, reply.done_reason) == (True, "load")
        assert post(server, route, model="tiny:7b").status_code == 404
    assert server.metric("prompt_tokens_total") == before


def test_the_model_is_described(server):
    (model,) = conforming(ollama.ListResponse, server.http.get("/api/tags").json()).models
    shown = conforming(ollama.ShowResponse, server.http.post("/api/show", json={"name": model.model}).json())
    assert shown.capabilities == ["completion", "tools"] and len(model.digest) == 64
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == 1 << 20
    assert len(server.http.get("/api/version").json()["version"].split(".")) == 3
    (running,) = conforming(ollama.ProcessResponse, server.http.get("/api/ps").json(), ["modified_at"]).models
    assert (running.model, running.context_length) == (model.model, 1 << 20)
    assert server.http.get("/").text == "Ollama is running"
    assert all(server.http.head(path).is_success for path in ("/", "/api/tags", "/api/version"))


def test_a_context_carries_a_conversation_on(server):
    emit(server, "Sí, 日本.", End("stop", 1, 0, 1))
    first = lines(server, "generate", system="Be brief.", prompt="Hello")[-1]
    with translated(server) as seen:
        (second,) = lines(server, "generate", prompt="Why?", context=first.context, stream=False)
        lines(server, "generate", system="Be long.", prompt="And?", context=second.context)
    said = [("user", "Hello"), ("assistant", "Sí, 日本."), ("user", "Why?")]
    assert [[(x.role, x.content) for x in request.messages] for request in seen] == [
        [("system", "Be brief."), *said],
        [("system", "Be long."), *said, ("assistant", second.response), ("user", "And?")],
    ]
    emit(server, "word " * 10_000, End("stop", 1, 0, 1))
    context = lines(server, "generate", prompt="Hello")[-1].context
    assert len(context) == 1 and "too long" in post(server, "generate", prompt="Why?", context=context).json()["error"]


def test_a_last_message_of_the_assistants_is_continued_unless_there_is_a_format(server):
    with translated(server) as seen:
        for wanted in ("", "json"):
            lines(server, "chat", messages=[HELLO, {"role": "assistant", "content": "Well"}], format=wanted)
    assert [(len(request.messages), request.prefill) for request in seen] == [(1, "Well"), (2, "")]


@pytest.mark.parametrize("stream", [False, True])
def test_thoughts_and_calls_come_apart_and_a_cut_call_does_not_come(server, stream):
    cut = ToolCall(2, "call00002", "weather", '{"city": "Os')
    emit(server, Thought("Let me "), Thought("see."), "One ", "moment.", *CALLS, cut, End("length", 30, 10, 20))
    messages = [part.message for part in lines(server, "chat", messages=[HELLO], stream=stream)]
    assert "".join(each.thinking or "" for each in messages) == "Let me see."
    assert "".join(each.content for each in messages) == "One moment."
    assert [call.function.arguments for each in messages for call in each.tool_calls or ()] == [{"city": "Oslo"}] * 2


def test_a_failure_in_a_stream_is_raised_by_the_client(server):
    emit(server, "Hel", RuntimeError("secret"))
    with ollama.Client(server.url, trust_env=False) as client:
        parts = client.chat("tiny", [HELLO], stream=True)
        assert next(parts).message.content == "Hel"
        with pytest.raises(ollama.ResponseError, match="its log says why"):
            next(parts)


@pytest.mark.parametrize(("names", "order"), [(["time", "weather", "weather"], [1, 0, 2]), ([None] * 3, [0, 1, 2])])
def test_results_are_matched_to_calls_by_name_or_in_order(server, names, order):
    calls = [{"function": {"name": name, "arguments": {"a": 1}}} for name in ("weather", "time", "weather")]
    results = [{"role": "tool", "tool_name": name, "content": "12"} for name in names]
    with translated(server) as seen:
        lines(server, "chat", messages=[HELLO, {"role": "Assistant", "thinking": "Hm.", "tool_calls": calls}, *results])
    _, answer, *rest = seen[0].messages
    ids = [call.id for call in answer.tool_calls]
    assert len(set(ids)) == 3 and [each.tool_call_id for each in rest] == [ids[index] for index in order]
    assert answer.reasoning_content == "Hm."


def test_options_are_passed_on_or_taken(server):
    options = {"seed": 3, "stop": ["x"], "top_k": 5, "min_p": 0.1, "repeat_penalty": 1.5, "num_predict": 1}
    with translated(server) as seen:
        lines(server, "chat", messages=[HELLO], options=options | {"num_ctx": 8192, "typical_p": 1}, think=False)
        for think, changes in [(True, {"seed": -1, "repeat_last_n": 0}), ("low", {"num_predict": -1})]:
            emit(server, End("stop", 1, 0, 1))
            lines(server, "generate", prompt="Hello", options=options | changes, think=think, format="", images=[])
    assert (seen[0].stop, seen[0].top_k, seen[0].min_p) == (["x"], 5, 0.1)
    assert [(x.reasoning_effort, x.seed, x.repetition_penalty, x.max_tokens) for x in seen] == [
        ("none", 3, 1.5, 1),
        ("medium", None, 1, 1),
        ("low", 3, 1.5, None),
    ]


def test_a_format_is_enforced(server):
    (reply,) = lines(server, "generate", prompt="Hello", format="json", stream=False)
    assert reply.response.startswith("{")
    (reply,) = lines(server, "chat", messages=[HELLO], format={"enum": [12, 13]}, stream=False)
    assert reply.message.content in ("12", "13")


@pytest.mark.parametrize(
    ("route", "fields", "start"),
    [
        ("chat", {"messages": [HELLO | {"images": ["AAAA"]}]}, "messages[0].images: images are not supported"),
        ("chat", {"tools": [{"function": {"name": "a b"}}]}, "tools[0].function.name:"),
        ("chat", {"options": {"temperature": 3}}, "options.temperature:"),
        ("chat", {"options": {"repeat_penalty": 0}}, "options.repeat_penalty:"),
        ("chat", {"options": {"num_predict": 1 << 21}}, "options.num_predict:"),
        ("chat", {"format": {"type": "colour"}}, "format: the schema"),
        ("chat", {"format": "yaml"}, "format:"),
        ("chat", {"think": 3}, "think:"),
        ("generate", {"images": ["AAAA"]}, "images is not supported"),
        ("generate", {"context": [1]}, "context: it is not one"),
        ("generate", {"context": [1 << 40]}, "context: it is not one"),
        ("generate", {"context": [1], "raw": True}, "context is not supported with raw"),
        ("generate", {"suffix": "a"}, "suffix is not supported"),
        ("generate", {"raw": True, "system": "a"}, "system is not supported with raw"),
        ("generate", {"raw": True, "logprobs": True, "top_logprobs": 21}, "top_logprobs:"),
    ],
)
def test_a_refusal_names_the_field_as_the_client_does(server, route, fields, start):
    reply = post(server, route, **({"messages": [HELLO]} if route == "chat" else {"prompt": "Hello"}) | fields)
    assert reply.status_code == 400 and reply.json()["error"].startswith(start)


@pytest.mark.parametrize("raw", [False, True])
def test_the_models_own_num_predict_holds_unless_the_client_gives_one(monkeypatch, raw):
    monkeypatch.setattr(
        "tieredkv.runtimes.transformers.runtime.TransformersRuntime.generation_defaults", {"max_new_tokens": 3}
    )
    with in_thread() as server:
        body = {"model": "tiny", "prompt": "Hello", "raw": raw, "stream": False}
        options = ({"temperature": 0}, {"temperature": 0, "num_predict": 5})
        replies = [server.http.post("/api/generate", json=body | {"options": each}) for each in options]
    assert [each.json()["eval_count"] for each in replies] == [3, 5]
