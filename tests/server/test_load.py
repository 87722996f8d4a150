"""Several clients at once, and too many."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import pytest

from tests.server.harness import in_thread, text_of, until
from tests.stream.vocabularies import PROSE
from tieredkv.server import handler


def begin(server, body, length=None):
    """A request on a connection that the test can drop."""
    connection = socket.create_connection(("127.0.0.1", server.http.base_url.port), timeout=120)
    data = json.dumps(body).encode()
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(data)}\r\n\r\n"
    connection.sendall(head.encode() + data)
    return connection


def test_each_of_a_batch_gets_what_it_would_get_alone():
    def ask(server, index):
        system = [{"role": "system", "content": "Be brief. " * (index % 3)}] * bool(index % 3)
        options = {"temperature": index % 2, "seed": index, "max_tokens": 30 + 5 * index}
        return text_of(server.chat(*system, PROSE[1000 * index :][: 120 * index + 1], **options))

    with in_thread(spec="adaptive:budget=128") as server:
        alone = [ask(server, index) for index in range(8)]
    with in_thread(spec="adaptive:budget=128") as server, ThreadPoolExecutor(8) as pool:
        gate, admit = threading.Event(), server.runner._admit
        server.runner._admit = lambda: gate.wait() and admit()
        together = [pool.submit(ask, server, index) for index in range(8)]
        until(lambda: len(server.runner.waiting) + len(server.runner.running) == 8)
        gate.set()
        assert [each.result() for each in together] == alone
        assert server.metric("completion_tokens_total") > 4 * server.metric("decode_steps_total")


def test_short_prompts_go_first_but_cannot_keep_a_long_one_waiting():
    def ask(length, token):
        return server.client.completions.create(model=server.name, prompt=[token] * length, max_tokens=1)

    with in_thread(batch=2, queue=30) as server, ThreadPoolExecutor(31) as pool:
        gate, admit, read, lengths = threading.Event(), server.runner._admit, server.runner._prefill, []
        server.runner._admit = lambda: gate.wait() and admit()
        server.runner._prefill = lambda running: lengths.append(running.prompt_tokens) or read(running)
        replies = [pool.submit(ask, 300, 40)]
        until(lambda: server.runner.waiting)
        replies += [pool.submit(ask, 5, token) for token in range(50, 80)]
        until(lambda: len(server.runner.waiting) == 31)
        gate.set()
        assert [each.result().usage.completion_tokens for each in replies] == [1] * 31
    assert [index for index, length in enumerate(lengths) if length == 300] == [8, 17]


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_server_refuses_at_once_and_a_client_that_leaves_frees_its_place(stream):
    with in_thread(batch=1, queue=1) as server:
        ends = dict.fromkeys(server.tokenizer.all_special_ids, -100)
        endless = {"prompt": "a", "max_tokens": 1 << 20, "stream": stream, "logit_bias": ends}
        running = begin(server, endless)
        until(lambda: server.metric("running") == 1)
        waiting = begin(server, endless)
        until(lambda: server.metric("waiting") == 1)
        with pytest.raises(openai.RateLimitError) as refusal:
            server.chat("Hello")
        assert refusal.value.response.headers["retry-after"]
        waiting.close()
        until(lambda: server.metric("waiting") == 0)
        running.close()
        until(lambda: server.metric("running") == 0)
        assert text_of(server.chat("Hello"))


def test_large_requests_share_a_room_and_keep_no_small_one_out(monkeypatch):
    monkeypatch.setattr(handler, "LARGE_BYTES", 0)
    with in_thread(request_bytes=300_000) as server, ExitStack() as connections:
        ends, padding = dict.fromkeys(server.tokenizer.all_special_ids, -100), {"user": "a" * 290_000}
        for _ in range(handler.LARGE_REQUESTS):
            endless = {"prompt": "a", "max_tokens": 1 << 20, "logit_bias": ends}
            connections.enter_context(begin(server, endless | padding))
        until(lambda: server.metric("running") == handler.LARGE_REQUESTS)
        with pytest.raises(openai.RateLimitError, match="large requests"):
            server.chat("Hello", **padding)
        assert text_of(server.chat("Hello"))
        connections.close()
        until(lambda: server.metric("running") == 0)
        assert text_of(server.chat("Hello", **padding))


def test_a_request_that_is_too_large_is_refused_before_it_is_read(server):
    with begin(server, {}, length=10**12) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    in_chunks = server.http.post("/v1/completions", content=iter(11 * [10_000 * b" "]))
    assert (in_chunks.status_code, in_chunks.json()["error"]["code"]) == (413, "request_too_large")


def test_a_fault_in_the_model_ends_its_request_and_no_other(server):
    def fail(*_):
        raise RuntimeError("a secret")

    expected = text_of(server.chat("Hello"))
    hook = server.model.model.layers[1].register_forward_pre_hook(fail)
    with pytest.raises(openai.InternalServerError, match="its log says why"):
        server.chat("Hello")
    with pytest.raises(openai.APIError, match="its log says why"):
        list(server.chat("Other", stream=True))
    hook.remove()
    assert text_of(server.chat("Hello")) == expected and server.http.get("/health").json() == {"status": "ok"}
