"""Long answers are preempted for short ones."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.server.harness import in_thread, text_of, until
from tests.server.test_archive import HISTORY, QUESTION
from tests.server.test_load import begin


def endless(server, **options):
    ends = dict.fromkeys(server.tokenizer.all_special_ids, -100)
    return begin(server, {"prompt": "a", "max_tokens": 1 << 20, "logit_bias": ends} | options)


@pytest.mark.parametrize(("requests", "options"), [(1, {"n": 8}), (3, {"n": 16, "stream": True}), (10, {})])
def test_a_short_request_is_answered_while_endless_ones_fill_the_batch(server, requests, options):
    with ExitStack() as connections:
        for _ in range(requests):
            connections.enter_context(endless(server, **options))
        until(lambda: server.metric("running") == 8)
        reply = server.chat("Hello", n=2, timeout=120)
        assert [bool(choice.message.content) for choice in reply.choices] == [True, True]
    until(lambda: server.metric("running") + server.metric("waiting") == 0)


def test_a_short_request_is_answered_while_documents_fill_the_batch():
    with in_thread(batch=2, request_bytes=1 << 20) as server, ExitStack() as connections:
        for token in (40, 41):
            connections.enter_context(endless(server, prompt=[token] * 200_000))
        until(lambda: server.metric("running") == 2)
        assert text_of(server.chat("Hello", timeout=120))
        assert server.metric("completion_tokens_total") == 8  # neither has been read to its end


def test_states_that_are_preempted_take_the_place_of_kept_ones():
    with in_thread(batch=2, states=8, queue=20) as server, ExitStack() as connections:
        for index in range(8):
            server.chat(f"Conversation {index}", max_tokens=1)
        for _ in range(12):
            connections.enter_context(endless(server))
        until(lambda: server.metric("set_aside") == 5 and server.metric("waiting") == 10)
        assert text_of(server.chat("Hello", timeout=120))
        until(lambda: server.metric("set_aside") == 5 and server.metric("states_in_memory") <= 3)


def test_an_answer_is_the_same_however_often_it_is_preempted():
    def ask(server, index):
        reply = server.chat(
            *HISTORY[: 6 * (index % 2)], f"{index}. {QUESTION}", max_tokens=60, temperature=1, seed=index
        )
        return text_of(reply), hasattr(reply, "sources")

    with in_thread(archive="1MiB", spec="sink:4,124") as server:
        alone = [ask(server, index) for index in range(4)]
    with in_thread(archive="1MiB", spec="sink:4,124", batch=1) as server, ThreadPoolExecutor(4) as pool:
        decode, order = server.runner._decode, []
        server.runner._decode = lambda rows: order.append(rows[0]) or decode(rows)
        gate, admit = threading.Event(), server.runner._admit
        server.runner._admit = lambda: gate.wait() and admit()  # or one might end before the next has arrived
        together = pool.map(lambda index: ask(server, index), range(4))
        try:
            until(lambda: len(server.runner.waiting) + len(server.runner.running) == 4)
        finally:
            gate.set()
        assert list(together) == alone
    assert sum(one is not other for one, other in zip(order, order[1:], strict=False)) > 6
