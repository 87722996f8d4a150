"""Every route of every protocol has the key, the limits and the fairness, and refuses in its protocol's form."""

import json
import re
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from anthropic.types import ErrorResponse
from openai.types import ErrorObject

from tests.server.harness import conforming, emit, in_thread, translated, until
from tieredkv.errors import InputError
from tieredkv.server import handler
from tieredkv.server.job import End

KEY, HELLO = "sesame", [{"role": "user", "content": "Hello"}]
SHORT = {"stream": False, "options": {"num_predict": 1}}
POSTS = {
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 1},
    "/v1/responses": {"input": HELLO, "max_output_tokens": 1},
    "/v1/responses/input_tokens": {"input": HELLO},
    "/v1/messages": {"messages": HELLO, "max_tokens": 1},
    "/v1/messages/count_tokens": {"messages": HELLO},
    "/api/chat": {"messages": HELLO} | SHORT,
    "/api/generate": {"prompt": "Hello"} | SHORT,
    "/api/show": {},
}
GENERATING = [path for path in POSTS if not path.endswith(("_tokens", "show"))]
ANTHROPIC_TYPES = {400: "invalid_request_error", 401: "authentication_error", 404: "not_found_error"}
ANTHROPIC_TYPES |= {403: "permission_error"}
ANTHROPIC_TYPES |= {405: "invalid_request_error", 408: "timeout_error", 429: "rate_limit_error", 500: "api_error"}


@pytest.fixture(scope="module")
def server():
    with in_thread(key=KEY, batch=1, queue=2, request_bytes=4 << 20) as running:
        yield running


def post(server, path, **changes):
    return server.http.post(path, json={"model": "tiny"} | POSTS[path] | changes)


def refused(reply, status):
    """Its message."""
    assert reply.status_code == status, reply.text
    body, request = reply.json(), reply.request
    if request.url.path.startswith("/api/"):
        assert body.keys() == {"error"} and isinstance(body["error"], str)
        return body["error"]
    if not (request.url.path.startswith("/v1/messages") or "anthropic-version" in request.headers):
        assert body.keys() == {"error"}
        return conforming(ErrorObject, body["error"]).message
    if status == 413:  # which the API has, and the client's types lack
        assert (body["type"], body["error"]["type"]) == ("error", "request_too_large")
    else:
        assert conforming(ErrorResponse, body).error.type == ANTHROPIC_TYPES[status]
    return body["error"]["message"]


def test_every_route_but_health_needs_the_key(server):
    kept = f"/v1/responses/{post(server, '/v1/responses').json()['id']}"
    routes = [("POST", path) for path in POSTS] + [
        ("GET", path) for path in ("/", "/api/tags", "/api/ps", "/api/version", kept)
    ]
    with httpx.Client(base_url=server.url, trust_env=False) as stranger:
        for method, path in [*routes, ("DELETE", kept)]:
            body = {"model": "tiny"} | POSTS[path] if method == "POST" else None
            for wrong in ({}, {"x-api-key": "wrong"}, {"authorization": KEY}, {"x-api-key": b"\xff"}):
                assert "API key" in refused(stranger.request(method, path, json=body, headers=wrong), 401)
            right = {"x-api-key": KEY, "authorization": "Bearer wrong"}
            assert stranger.request(method, path, json=body, headers=right).status_code == 200
        refused(stranger.get("/v1/models", headers={"anthropic-version": "2023-06-01"}), 401)


@pytest.mark.parametrize("path", POSTS)
def test_a_request_that_is_wrong_is_refused(server, path, monkeypatch):
    assert "other" in refused(post(server, path, model="other"), 404)
    assert "Invalid JSON" in refused(server.http.post(path, content=b"{"), 400)
    assert "an object" in refused(server.http.post(path, content=b"[]"), 400)
    assert "500,000" in refused(post(server, path, colour=[[]] * 500_000), 400)
    refused(server.http.put(path), 405)
    refused(server.http.post(f"{path}/a/b"), 404)
    refused(server.http.post(path, content=b" " * (5 << 20)), 413)

    def timeouts():
        return re.findall(r'status="408".*', server.http.get("/metrics").text)

    def stalling():
        yield b"{"
        until(lambda: timeouts() != before)

    monkeypatch.setattr(handler, "BODY_SECONDS", 0.05)
    before = timeouts()
    refused(server.http.post(path, content=stalling()), 408)


@pytest.mark.parametrize("path", GENERATING)
def test_only_the_sampling_options_that_a_client_gives_are_set(server, path):
    sampling = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty"}
    with translated(server) as seen:
        for given in ({}, {"temperature": None}, {"top_p": 1}):
            post(server, path, **{"options": SHORT["options"] | given} if path.startswith("/api/") else given)
    assert [request.model_fields_set & sampling for request in seen] == [set(), set(), {"top_p"}]


def test_every_protocol_takes_its_place_in_one_queue(server, monkeypatch):
    held = []
    with ThreadPoolExecutor() as pool:
        with monkeypatch.context() as patch:
            patch.setattr(server.runner, "submit", held.append)
            waiting = [pool.submit(post, server, path) for path in ("/v1/responses", "/v1/messages", "/api/chat")]
            until(lambda: len(held) == 3)
            replies = [post(server, path) for path in POSTS]
        for jobs in held:
            server.runner.submit(jobs)
        assert [each.result().status_code for each in waiting] == [200] * 3
    assert all("busy" in refused(reply, 429) and reply.headers["retry-after"] for reply in replies)


@pytest.mark.parametrize("path", GENERATING)
def test_a_failure_is_told_in_the_protocols_form_without_its_details(server, path, monkeypatch):
    emit(server, "Hel", RuntimeError("secret"))
    assert "secret" not in refused(post(server, path), 500)
    emit(server, "Hel", InputError("the schema cannot be enforced"))
    assert refused(post(server, path), 400) == "the schema cannot be enforced"
    monkeypatch.setattr(server.service, "chat", lambda request: 1 / 0)
    reply = server.http.post(path, json={"model": "tiny"} | POSTS[path], headers={"connection": "close"})
    assert "its log says why" in refused(reply, 500)


@pytest.mark.parametrize("path", GENERATING)
def test_a_client_that_leaves_frees_its_row(server, path):
    endless = {"max_tokens": 10**6} if "max_tokens" in POSTS[path] else {"max_output_tokens": 10**6}
    endless = {"options": {"num_predict": 10**6}} if "options" in POSTS[path] else endless
    usual = server.runtime.step

    def step(rows, logits=True):
        scores = usual(rows, logits)
        scores[:, 100:101] = 1e4
        return scores

    server.runtime.step, server.service.drafts = step, False  # so that every pass is a `step`
    try:
        with server.http.stream("POST", path, json={"model": "tiny"} | POSTS[path] | endless | {"stream": True}):
            until(lambda: server.runner.running)
        until(lambda: not server.runner.running)
    finally:
        server.service.drafts = True
        del server.runtime.step


def test_a_long_history_is_prepared_among_the_large_requests(server, monkeypatch):
    """Two are held up there. A third waits for them, however small its body, and a chat does not."""
    emit(server, "word " * (handler.LARGE // 4), End("stop", 1, 0, 1))
    long = post(server, "/v1/responses").json()["id"]
    planned, released = [], threading.Event()

    def chat(request, owner):
        if len(request.messages) == 1:
            return usual(request, owner)
        planned.append(request)
        released.wait(120)
        return usual(request.model_copy(update={"messages": request.messages[-1:]}), owner)

    usual = server.service.chat
    monkeypatch.setattr(server.service, "chat", chat)
    monkeypatch.setattr(server.runner, "batch", 2)  # for a fourth place
    with ThreadPoolExecutor() as pool:
        waiting = [pool.submit(post, server, "/v1/responses", previous_response_id=long) for _ in range(3)]
        until(lambda: len(planned) >= 2)
        statuses, before = [post(server, "/v1/responses").status_code for _ in range(3)], len(planned)
        released.set()
        assert (statuses + [each.result().status_code for each in waiting], before) == ([200] * 6, 2)


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        ("/v1/responses", {"input": [0] * 200_000}, "input[0]"),
        ("/v1/responses", {"input": [{"role": "user", "content": [0] * 200_000}]}, "input[0].content[0]"),
        ("/v1/responses", {"metadata": dict.fromkeys(map(str, range(30_000)), 0)}, "metadata"),
        ("/v1/responses", {"tools": [0] * 200_000}, "tools"),
        ("/v1/messages", {"messages": [{"role": "user", "content": [0] * 200_000}]}, "messages[0].content[0]"),
        ("/v1/messages", {"stop_sequences": [0] * 200_000}, "stop_sequences[0]"),
        ("/api/chat", {"messages": [{"role": "user", "tool_calls": [0] * 200_000}]}, "messages[0].tool_calls[0]"),
        ("/api/generate", {"options": dict.fromkeys([*map(str, range(30_000)), "stop"], 0)}, "options.stop"),
        ("/api/generate", {"format": {"enum": [0] * 200_000}}, "format"),
    ],
)
def test_many_small_faults_are_refused_in_about_their_own_memory(server, path, fields, param):
    body = json.dumps({"model": "tiny"} | POSTS[path] | fields).encode()
    tracemalloc.start()
    try:
        reply = server.http.post(path, content=body)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert refused(reply, 400).startswith(param) and peak < 4 * len(body) + 5_000_000


def variants(value):
    """With one of its values, at any depth, replaced by one of another kind."""
    yield from (None, True, -1, 10**30, "", "é", [], [[]], {}, {"type": []})
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        for inner in variants(value[key]):
            (changed := value.copy())[key] = inner
            yield changed


TEXT, OBJECT = [{"type": "text", "text": "a"}], {"type": "object"}
RICH = {
    "/v1/chat/completions": {
        "messages": [
            {"role": "assistant", "tool_calls": [{"id": "a", "custom": {"name": "f", "input": "a"}}]},
            {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "new"}]},
            {"role": "user", "content": [{"type": "file", "file": {"filename": "a", "file_data": "YQ=="}}]},
        ],
        "tools": [{"type": "custom", "custom": {"name": "f", "format": {"grammar": {"definition": "a"}}}}],
    },
    "/v1/responses": {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "reasoning", "summary": TEXT},
            {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": "a"},
            {"type": "custom_tool_call", "call_id": "b", "name": "g", "namespace": "n", "input": "a"},
            {"type": "shell_call_output", "call_id": "b", "output": {"type": "image"}},
            {"type": "tool_search_output", "call_id": "b", "tools": [{"type": "tool_search"}]},
        ],
        "tools": [
            {"type": "function", "name": "f", "parameters": OBJECT},
            {
                "type": "namespace",
                "name": "n",
                "tools": [{"type": "custom", "name": "g", "format": {"definition": ""}}],
            },
        ],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "f"}]},
        "text": {"format": {"type": "text"}},
        "reasoning": {"effort": "low"},
        "metadata": {"a": "b"},
    },
    "/v1/messages": {
        "messages": [
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "", "signature": "thought:YQ=="}]},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": OBJECT}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": TEXT}]},
            {"role": "user", "content": [{"type": "document", "source": {"type": "content", "content": TEXT}}]},
            {"role": "user", "content": [{"type": "document", "source": {"type": "base64", "data": "YQ=="}}]},
            {"role": "system", "content": [{"type": "tool_addition", "tool": {"definition": {"type": "bash"}}}]},
        ],
        "system": TEXT,
        "tools": [{"name": "f", "input_schema": OBJECT, "input_examples": [{}]}],
        "thinking": {"type": "enabled", "budget_tokens": 1},
    },
    "/api/chat": {
        "messages": [
            {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": OBJECT}}]},
            {"role": "tool", "tool_name": "f", "content": "a"},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": OBJECT}}],
        "options": {"seed": 1, "stop": ["a"], "top_k": 1},
        "think": True,
    },
    "/api/generate": {"prompt": "a", "raw": True, "logprobs": True, "top_logprobs": 1},
}


@pytest.mark.parametrize("path", RICH)
def test_no_value_of_the_wrong_kind_makes_the_server_fail(server, path, monkeypatch):
    monkeypatch.setattr(server.runner, "submit", lambda jobs: [job.send(End("stop", 1, 0, 1)) for job in jobs])
    assert post(server, path, **RICH[path]).status_code == 200
    for fields in variants(RICH[path]):
        if isinstance(fields, dict) and (reply := post(server, path, **fields)).status_code != 200:
            refused(reply, 400)
