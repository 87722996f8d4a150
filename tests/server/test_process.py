"""The official client, against `tieredkv serve` as a user starts it."""

import http.client
import json
import signal
import socket
import time
from contextlib import closing, contextmanager

import openai
import pytest

from tests.server.harness import cached, clients, process, text_of, until
from tests.stream.vocabularies import PROSE, TEMPLATE, save_model

PARAMETERS = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in ("weather", "time")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), TEMPLATE)


def test_a_server_serves_the_official_client_and_outlives_a_kill(folder, tmp_path):
    states = tmp_path / "states"
    with process(folder, "--api-key", "sesame", "--state-dir", states, key="sesame") as server:
        assert server.url.startswith("http://127.0.0.1:")
        with _idle_connection_stays_open(server):
            _keys_are_checked(server)
            assert not _origins_allowed(server)
            _plain_and_streamed_agree(server)
            for stream in (False, True):
                _tool_loop(server, stream)
        assert server.chat("My cat is called Ptolemy.", "Yes.", PROSE[3000:6000], "Yes.", "Who is Ptolemy?").sources
        first = server.chat(PROSE[:3000], "Yes.", "Hello")
        until(lambda: server.metric("states_on_disk") >= 1 and server.metric("running") == 0)
        until(lambda: any(f"-{first.usage.prompt_tokens - 1}-" in path.name for path in states.iterdir()))
    (states / ".0123.tieredkv-draft").write_bytes(b"half a state")
    (states / "notes.txt").write_text("mine")

    names = "--alias", "gpt-4o", "--alias", "local", "--allow-origin", "https://App.example:443/"
    names += "--allow-host", "LLM.example"
    with process(folder, "--state-dir", states, "--archive", "off", *names) as server:
        again = server.chat(PROSE[:3000], "Yes.", "Hello")
        assert not hasattr(again, "sources")
        assert text_of(again) == text_of(first) and cached(again) == first.usage.prompt_tokens - 1
        _aliases_name_the_model(server)
        assert _origins_allowed(server) == {"https://app.example"}
        hosts = "llm.example:8443", "other.example"
        assert [server.http.get("/health", headers={"host": host}).status_code for host in hosts] == [200, 403]
        server.process.send_signal(signal.SIGTERM)
        server.process.wait(120)
        assert "Traceback" not in server.process.stderr.read()
    assert [path.name for path in states.iterdir() if path.suffix != ".tkv"] == ["notes.txt"]


def _aliases_name_the_model(server):
    assert [model.id for model in server.client.models.list()] == ["gpt-4o", "local"]
    assert server.client.models.retrieve("local").id == "local"
    assert server.client.completions.create(model="local", prompt="Hello", max_tokens=1).model == "gpt-4o"
    with pytest.raises(openai.NotFoundError, match="only gpt-4o, local"):
        server.client.completions.create(model="other", prompt="Hello")


def _origins_allowed(server):
    """What a browser is told, before a request and with its answer. The origins are only ever sent as headers."""
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    allowed = set()
    for origin in ("https://app.example", "https://other.example"):
        before = server.http.options("/v1/chat/completions", headers=asking | {"origin": origin})
        replies = before, server.http.get("/v1/models", headers={"origin": origin})
        (told,) = {reply.headers.get("access-control-allow-origin") for reply in replies}
        assert (before.status_code == 200) == bool(told)
        allowed.add(told)
    return allowed - {None}


@pytest.mark.parametrize(
    "option",
    [("--alias", " "), ("--allow-origin", "localhost:3000"), ("--allow-origin", "http://a/b"), ("--allow-host", "a:1")],
)
def test_a_name_or_an_origin_that_could_never_match_is_refused(command, option):
    done = command("serve", *option)
    assert done.code == 1 and option[0] in done.err


@contextmanager
def _idle_connection_stays_open(server):
    """For longer than the official client would use it again."""
    with closing(http.client.HTTPConnection(server.url.removeprefix("http://"))) as connection:
        connection.request("GET", "/health")
        connection.getresponse().read()
        later = time.monotonic() + openai.DEFAULT_CONNECTION_LIMITS.keepalive_expiry + 1
        yield
        until(lambda: time.monotonic() > later)
        connection.request("GET", "/health")
        assert connection.getresponse().status == 200


def _keys_are_checked(server):
    stranger = clients(server.url, server.name, "wrong")
    with pytest.raises(openai.AuthenticationError) as refusal:
        stranger.chat("Hello")
    assert refusal.value.code == "invalid_api_key"
    assert [stranger.http.get(path).status_code for path in ("/health", "/metrics", "/v1/models")] == [200, 401, 401]
    assert [model.id for model in server.client.models.list()] == [server.name]
    assert server.client.models.retrieve(server.name).id == server.name


def _plain_and_streamed_agree(server):
    whole = server.chat("Hello", max_tokens=20)
    *chunks, last = server.chat("Hello", max_tokens=20, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text_of(whole) != ""
    assert chunks[0].choices[0].delta.role == "assistant" and chunks[-1].choices[0].finish_reason == "length"
    assert not last.choices and last.usage.total_tokens == whole.usage.prompt_tokens + 20

    options = {"model": server.name, "prompt": "The", "temperature": 0}
    whole = server.client.completions.create(**options)
    streamed = "".join(chunk.choices[0].text for chunk in server.client.completions.create(**options, stream=True))
    assert streamed == whole.choices[0].text and whole.usage.completion_tokens == 16


def _tool_loop(server, stream):
    """The model is random, so each call is forced. Its result goes back, and then it answers."""
    messages = [{"role": "user", "content": f"Weather and time? {stream}"}]
    for choice in ({"type": "function", "function": {"name": "time"}}, "required", "none"):
        options = {"model": server.name, "messages": messages, "tools": TOOLS, "tool_choice": choice, "seed": 0}
        options["max_completion_tokens"] = 5 if choice == "none" else 80
        if stream:
            with server.client.chat.completions.stream(**options, stream_options={"include_usage": True}) as events:
                events.until_done()
                reply = events.current_completion_snapshot
        else:
            reply = server.client.chat.completions.create(**options)
        message = reply.choices[0].message
        if choice != "none":
            (call,) = message.tool_calls
            assert reply.choices[0].finish_reason == "tool_calls" and not message.content
            assert call.function.name in (["weather", "time"] if choice == "required" else ["time"])
            assert json.loads(call.function.arguments)["city"] in ("Oslo", "Lima")
            messages += [message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "12"}]
    assert message.content and not message.tool_calls and cached(reply) > reply.usage.prompt_tokens / 2


def test_what_would_stop_a_server_is_found_before_the_model_loads(command, tmp_path):
    (tmp_path / "file").touch()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for options, message in [
            (["--port", taken.getsockname()[1]], "in use"),
            (["--state-dir", "file"], "cannot keep states"),
            (["--api-key", ""], "is empty"),
            (["--api-key", "sesame", "--no-key"], "contradicts"),
            (["--archive", "plenty"], "an archive's size"),
        ]:
            done = command("serve", "--model", "not a model", *options)
            assert done.code == 1 and message in done.err
