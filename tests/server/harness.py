"""Servers to test against: a real process, and one in this process whose model can be scripted."""

import json
import re
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import anthropic
import httpx
import openai
import uvicorn
from pydantic import BaseModel, TypeAdapter

from tests.stream.vocabularies import TEMPLATE, model_for, tokenizer_of
from tieredkv.cli.serve import _bound
from tieredkv.runtimes.base import runtime_of
from tieredkv.server import app
from tieredkv.server.runner import Runner
from tieredkv.server.service import Service
from tieredkv.server.store import Store

SPEC = "adaptive:budget=512"


def clients(url, model, key="none"):
    client = openai.OpenAI(
        base_url=f"{url}/v1", api_key=key, max_retries=0, http_client=openai.DefaultHttpxClient(trust_env=False)
    )
    http = httpx.Client(base_url=url, headers={"authorization": f"Bearer {key}"}, trust_env=False, timeout=120)

    def chat(*messages, **options):
        """Strings are the user's and the assistant's messages in turn."""
        roles = iter(["user", "assistant"] * len(messages))
        messages = [{"role": next(roles), "content": each} if isinstance(each, str) else each for each in messages]
        return client.chat.completions.create(
            model=model, messages=messages, **{"temperature": 0, "max_tokens": 8} | options
        )

    def metric(name):
        return int(re.search(rf"^tieredkv_{name} (\d+)$", http.get("/metrics").text, re.MULTILINE)[1])

    return SimpleNamespace(client=client, http=http, chat=chat, metric=metric, name=model, url=url)


@contextmanager
def process(folder, *options, key="none", script=None):
    """With a `script`, which is a path, `server.say(*texts)` gives the model its next answers."""
    program = [Path(__file__).with_name("scripted.py"), script] if script else ["-m", "tieredkv"]
    line = [sys.executable, *program, "serve", "--model", folder, "--port", 0, "--memory", SPEC, *options]
    with subprocess.Popen(list(map(str, line)), stderr=subprocess.PIPE, text=True) as child:
        try:
            said = ""
            while not (found := re.search(r"at (http://\S+)/v1", said)):
                said += (more := child.stderr.readline())
                assert more, said
            server = clients(found[1], str(folder), key)
            server.process = child
            if script:
                server.say = lambda *texts: script.write_text(json.dumps([text + "<|im_end|>" for text in texts]))
            yield server
        finally:
            child.kill()


@contextmanager
def in_thread(
    template=TEMPLATE,
    kind="bytes",
    spec=SPEC,
    folder=None,
    states=32,
    disk=1 << 30,
    batch=8,
    queue=8,
    archive=None,
    request_bytes=100_000,
    key=None,
    nbytes=None,
    tokenizer=None,
    documents=None,
    passage_tokens=None,
    runtime=None,
    **model,
):
    if not runtime:
        tokenizer = tokenizer or tokenizer_of(kind, template)
        model = model_for(tokenizer, **model)
        runtime = runtime_of(model, tokenizer)
    store = Store(runtime, spec, states, folder, disk, *[nbytes] * bool(nbytes))
    runner = Runner(runtime, store, batch)
    runner.start()
    service = Service("tiny", runtime, store, archive, documents=documents, passage_tokens=passage_tokens)
    application = app.create(service, runner, app.Limits(queue, request_bytes, key))
    running = uvicorn.Server(uvicorn.Config(application, log_level="warning", timeout_graceful_shutdown=1))
    with _bound("127.0.0.1", 0) as listener:
        server = clients(f"http://127.0.0.1:{listener.getsockname()[1]}", "tiny", key or "none")
        vars(server).update(model=model, tokenizer=tokenizer, runtime=runtime)
        vars(server).update(runner=runner, store=store, service=service)
        server.thread = thread = threading.Thread(target=running.run, args=([listener],))
        thread.start()
        try:
            yield server
        finally:
            running.should_exit = True
            thread.join()


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def anthropic_client(server):
    http = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0, http_client=http)


def say(server, text):
    """Have the model write `text` and end its turn, in the next request alone."""
    tokens = server.tokenizer.encode(text + "<|im_end|>", add_special_tokens=False)

    def advance(usual, left, logits):
        if left:
            logits[left.pop(0)] = 1e4
        return usual(logits)

    def submit(jobs):
        del server.runner.submit
        for job in jobs:
            job.reply.advance = partial(advance, job.reply.advance, list(tokens))
        server.runner.submit(jobs)

    server.runner.submit = submit


def emit(server, *events):
    """Have the next request get these events in place of the runner's."""

    def submit(jobs):
        del server.runner.submit
        for event in events:
            jobs[0].send(event)

    server.runner.submit = submit


@contextmanager
def translated(server):
    """A list that gathers the chat requests which the service is given."""
    seen, usual = [], server.service.chat
    server.service.chat = lambda request, *owner: seen.append(request) or usual(request, *owner)
    try:
        yield seen
    finally:
        del server.service.chat


def sent_events(reply):
    """The objects in a stream of server-sent events that are named after their type."""
    assert reply.headers["content-type"].startswith("text/event-stream") and reply.text.endswith("\n\n")
    frames = [re.fullmatch(r"event: (.+)\ndata: (.+)", frame) for frame in reply.text.split("\n\n")[:-1]]
    events = [json.loads(frame[2]) for frame in frames]
    assert [event["type"] for event in events] == [frame[1] for frame in frames]
    return events


def conforming(kind, value, extra=()):
    """As a client's type, with nothing converted, and no field that the type lacks other than those in `extra`."""
    parsed = _adapter(kind).validate_json(json.dumps(value), strict=True)
    assert set(_unknown_fields(value, parsed)) <= set(extra)
    return parsed


_adapter = cache(TypeAdapter)


def _unknown_fields(value, parsed):
    if isinstance(parsed, BaseModel):
        names = {field.alias or name: name for name, field in type(parsed).model_fields.items()}
        for name, inner in value.items():
            yield from _unknown_fields(inner, getattr(parsed, names[name])) if name in names else [name]
    elif isinstance(parsed, list):
        for pair in zip(value, parsed, strict=True):
            yield from _unknown_fields(*pair)


def text_of(reply):
    return reply.choices[0].message.content


def cached(reply):
    return reply.usage.prompt_tokens_details.cached_tokens
