"""A reply that has nothing to send for a while sends events that the official clients take, and that add nothing."""

import json
import threading

import anthropic
import httpx
import ollama
import pytest
from openai.types.chat import ChatCompletionChunk
from openai.types.responses import ResponseStreamEvent

from tests.server.harness import conforming, in_thread, until
from tests.server.test_routes import GENERATING, HELLO, POSTS
from tieredkv.errors import InputError
from tieredkv.server import writer
from tieredkv.server.job import End
from tieredkv.server.refusals import ApiError
from tieredkv.session.thinking import Thought

END = End("stop", 1, 0, 2)


@pytest.fixture(scope="module")
def server():
    with in_thread() as running:
        yield running


@pytest.fixture(autouse=True)
def pause(server, monkeypatch):
    """`pause()` lasts until three more pieces are sent. Planning has one, and so does each gap between `events`."""
    monkeypatch.setattr(writer, "KEEP_ALIVE_SECONDS", 0.01)
    monkeypatch.setattr(writer, "FIRST_BYTE_SECONDS", 0.01)
    pieces, write, chat, threads = [], writer.ReplyWriter.write, server.service.chat, []

    def pause():
        enough = len(pieces) + 3
        until(lambda: len(pieces) >= enough)

    def run(job):
        for event in pause.events:
            pause()
            job.send(event)

    def submit(jobs):
        threads.append(threading.Thread(target=run, args=jobs))
        threads[-1].start()

    pause.events = ["Hel", "lo", END]
    monkeypatch.setattr(writer.ReplyWriter, "write", lambda self, text: pieces.append(text) or write(self, text))
    monkeypatch.setattr(server.service, "chat", lambda *asked: pause() or chat(*asked))
    monkeypatch.setattr(server.runner, "submit", submit)
    yield pause
    for thread in threads:
        thread.join()


def post(server, path, **fields):
    return server.http.post(path, json={"model": "tiny"} | POSTS[path] | fields)


def anthropic_client(server):
    http = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0, http_client=http)


def data_of(reply):
    lines = (line.removeprefix("data: ") for line in reply.text.splitlines())
    return [json.loads(line) for line in lines if line.startswith("{")]


def test_a_chat_gets_chunks_with_an_empty_delta(server):
    chunks = [
        conforming(ChatCompletionChunk, x, ["memory"])
        for x in data_of(post(server, "/v1/chat/completions", stream=True))
    ]
    assert [chunk.choices[0].delta.to_dict() for chunk in chunks[:3]] == [{}] * 3
    with server.client.chat.completions.stream(model="tiny", messages=HELLO) as events:
        message = events.get_final_completion().choices[0].message
    assert (message.role, message.content) == ("assistant", "Hello")


def test_a_response_is_created_once_and_then_in_progress_with_its_text_so_far(server):
    sent = data_of(post(server, "/v1/responses", stream=True))
    events = [conforming(ResponseStreamEvent, event, ["store"]) for event in sent]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [index for index, event in enumerate(events) if event.type == "response.created"] == [0]
    assert {event.response.output_text for event in events if event.type.endswith("in_progress")} == {
        "",
        "Hel",
        "Hello",
    }
    with server.client.responses.stream(model="tiny", input="Hello") as stream:
        assert stream.get_final_response().output_text == "Hello"


def test_a_message_gets_pings_even_while_the_model_writes_what_is_not_shown(server, pause):
    pause.events = [Thought("Let me "), Thought("see."), "Hello", END]
    options = {"thinking": {"type": "adaptive", "display": "omitted"}}
    kinds = [event["type"] for event in data_of(post(server, "/v1/messages", stream=True, **options))]
    thinking = kinds.index("content_block_start")
    assert kinds[:3] == kinds[thinking + 1 : thinking + 4] == ["ping"] * 3 and kinds[-1] == "message_stop"
    with anthropic_client(server).messages.stream(model="tiny", messages=HELLO, max_tokens=9, **options) as events:
        assert events.get_final_text() == "Hello"


def test_a_long_run_of_pings_has_empty_deltas_that_the_client_passes_on(server, monkeypatch):
    monkeypatch.setattr("tieredkv.server.protocols.anthropic.reply.PINGS_IN_A_ROW", 1)
    with anthropic_client(server).messages.stream(model="tiny", messages=HELLO, max_tokens=9) as stream:
        events, message = list(stream), stream.get_final_message()
    assert [event.type for event in events[:2]] == ["message_start", "message_delta"]
    assert {event.delta.text for event in events if event.type == "content_block_delta"} == {"Hel", "", "lo"}
    assert ([block.text for block in message.content], message.stop_reason) == (["Hello"], "end_turn")


def test_ollamas_client_gets_lines_with_no_text(server):
    with ollama.Client(server.url, trust_env=False) as client:
        chatted = [part.message.content for part in client.chat("tiny", HELLO, stream=True)]
        generated = [part.response for part in client.generate("tiny", "Hello", stream=True)]
    for texts in (chatted, generated):
        assert texts[:3] == [""] * 3 and "".join(texts) == "Hello"


@pytest.mark.parametrize("path", GENERATING)
def test_a_reply_that_does_not_stream_opens_with_spaces_and_is_cut_off_by_a_failure(server, pause, path):
    reply = post(server, path)
    assert reply.text.startswith("   ") and reply.headers["content-type"] == "application/json"
    assert '"Hello"' in json.dumps(reply.json())
    pause.events = [InputError("the schema cannot be enforced")]
    with pytest.raises(httpx.RemoteProtocolError):
        post(server, path)


@pytest.mark.parametrize("path", GENERATING)
def test_a_refusal_that_comes_after_the_stream_began_ends_it(server, pause, monkeypatch, path):
    def refuse(*asked):
        pause()
        raise ApiError("it is too long")

    monkeypatch.setattr(server.service, "chat", refuse)
    last = data_of(post(server, path, stream=True))[-1]
    assert "it is too long" in json.dumps(last.get("response", last)["error"])
