"""Which prefix is found, and where states are kept."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import pytest

from tests.server.harness import cached, in_thread, say, text_of, until
from tests.stream.vocabularies import PROSE, record

SYSTEM = {"role": "system", "content": "Be brief, and be kind."}
FIRST, SECOND = PROSE[:2500], PROSE[3000:3300]


def read_by(server, *messages):
    """How many tokens of the prompt went through the model, which the usage must agree with."""
    seen = record(server.model)
    reply = server.chat(*messages, max_tokens=1)
    assert len(seen) == reply.usage.prompt_tokens - cached(reply)
    return len(seen)


def test_only_what_is_new_is_read(server):
    def tokens(text):
        return len(server.tokenizer.encode(text))

    say(server, "The value of the object is none.")
    first = server.chat(SYSTEM, FIRST, max_tokens=50)
    history = (SYSTEM, FIRST, text_of(first))
    assert cached(first) == 0 and first.usage.prompt_tokens > 512
    frame = tokens("<|im_end|>\n<|im_start|>user\n<|im_end|>\n<|im_start|>assistant\n")
    assert read_by(server, *history, SECOND) == tokens(SECOND) + frame
    assert read_by(server, *history, SECOND) == 1  # regenerated
    assert read_by(server, *history, "Edited") <= tokens("Edited") + frame
    assert read_by(server, SYSTEM, FIRST + " Why?") < 280  # a new question after the same document
    assert read_by(server, SYSTEM, "Another conversation") < tokens("Another conversation") + frame
    assert cached(server.chat(SYSTEM | {"content": "Be long."}, FIRST)) == 0


def test_a_last_message_can_be_edited_in_a_history_that_came_whole(server):
    server.chat(FIRST, "Yes.", SECOND)
    assert read_by(server, FIRST, "Yes.", "Edited") < 30


@pytest.mark.parametrize("spec", ["exact", "sink:4,60"])
def test_a_kept_state_gives_what_reading_it_all_gives(spec):
    messages = [SYSTEM]
    with in_thread(spec=spec) as server:
        for turn in range(3):
            messages.append(PROSE[200 * turn : 200 * (turn + 1)])
            reply = server.chat(*messages)
            messages.append(text_of(reply))
    with in_thread(spec=spec) as server:
        fresh = server.chat(*messages[:-1])
    assert text_of(fresh) == text_of(reply) and cached(fresh) == 0 < cached(reply)
    assert fresh.usage.prompt_tokens == reply.usage.prompt_tokens


def test_memory_and_the_folder_are_bounded_and_the_oldest_go(tmp_path):
    with in_thread(folder=tmp_path, states=2, disk=2_000_000) as server:
        for index in range(8):
            server.chat(f"Conversation {index}")
        until(lambda: not server.store._unsaved and not server.runner.running)
        assert len(server.store.in_memory) == 2 < len(server.store.on_disk) < 16
        assert read_by(server, "Conversation 6") == 1 < read_by(server, "Conversation 0")
    assert 1_500_000 < sum(path.stat().st_size for path in tmp_path.iterdir()) <= 2_000_000
    with in_thread(folder=tmp_path, disk=600_000):
        assert 0 < sum(path.stat().st_size for path in tmp_path.iterdir()) <= 600_000


def test_the_latest_states_are_opened_at_the_start(tmp_path):
    with in_thread(folder=tmp_path, states=1) as server:
        for index in range(4):
            server.chat(f"Conversation {index}")
            until(lambda: not server.store._unsaved and not server.runner.running)
    with in_thread(folder=tmp_path, seed=1) as server:
        assert not server.store.in_memory and len(server.store.on_disk) >= 8
    with in_thread(folder=tmp_path, states=3) as server:
        for path in tmp_path.iterdir():
            path.unlink()
        assert read_by(server, "Conversation 3") == 1 < read_by(server, "Conversation 0")


def test_a_file_that_is_damaged_or_another_models_is_not_used(tmp_path):
    with in_thread(folder=tmp_path) as server:
        expected = text_of(server.chat(SECOND))
    with in_thread(folder=tmp_path, seed=1) as server:
        assert cached(server.chat(SECOND)) == 0
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:-100])
    with in_thread(folder=tmp_path) as server:
        reply = server.chat(SECOND)
        assert (text_of(reply), cached(reply)) == (expected, 0)


def test_a_folder_that_fails_costs_no_answer(tmp_path):
    (folder := tmp_path / "states").mkdir()
    with in_thread(folder=folder, states=1) as server:
        folder.rmdir()
        assert text_of(server.chat("One")) and text_of(server.chat("Two"))


def test_states_in_memory_are_bounded_by_bytes():
    with in_thread(spec="adaptive", nbytes=(most := 2_000_000)) as server:
        for index in range(200):
            server.chat(f"Conversation {index}", max_tokens=1)
        until(lambda: not server.runner.running)
        held = [cache.nbytes for cache in server.store.in_memory.values()]
        assert 1 < len(held) < 32 and most / 2 < sum(held) == server.metric("memory_bytes") <= most
        assert read_by(server, "Conversation 199") == 1


def test_answers_wait_until_there_is_memory_for_their_states():
    with in_thread(nbytes=1) as server, ThreadPoolExecutor(4) as pool:
        server.service.drafts = False  # so that a step is one token
        replies = pool.map(lambda index: server.chat(f"Conversation {index}"), range(4))
        assert [each.usage.completion_tokens for each in replies] == [8] * 4
        assert server.metric("decode_steps_total") == 4 * 8  # one at a time


def test_deleting_a_response_deletes_the_states_and_the_archive_that_only_it_needs(tmp_path):
    def respond(text, **options):
        options |= {"instructions": SYSTEM["content"], "max_output_tokens": 16, "temperature": 0}
        return server.client.responses.create(model="tiny", input=text, **options)

    def kept():
        store = server.store
        until(lambda: not server.runner.running and store.in_memory.keys() <= store.on_disk.keys())
        return set(server.store.in_memory), set(tmp_path.iterdir()), set(server.service.archives._kept)

    with in_thread(folder=tmp_path, archive="1MiB") as server:
        other = respond("Hello")
        before = kept()
        first = respond(FIRST)
        second = respond("What does assert do?", previous_response_id=first.id)
        during = kept()
        assert all(old < new for old, new in zip(before, during, strict=True))
        server.client.responses.delete(first.id)
        assert kept() == during  # the second goes on from it
        server.client.responses.delete(second.id)
        assert kept() == before
        assert respond("Again", previous_response_id=other.id).usage.input_tokens_details.cached_tokens
        assert respond(FIRST).usage.input_tokens_details.cached_tokens < 30  # the instructions alone


@pytest.mark.parametrize("ending", ["not stored", "cut off", "cut off and deleted alone"])
def test_deleting_also_deletes_the_states_of_responses_that_were_not_kept(ending):
    with in_thread(archive="1MiB") as server:
        create = partial(server.client.responses.create, model="tiny", temperature=0, max_output_tokens=16)
        archives = set(server.service.archives._kept)
        identity = None if ending.endswith("alone") else create(input=SECOND).id
        if ending == "not stored":
            create(input=FIRST, previous_response_id=identity, store=False)
        else:
            with create(input=FIRST, previous_response_id=identity, max_output_tokens=99_999, stream=True) as events:
                identity = identity or next(events).response.id
                next(event for event in events if event.type.endswith("delta"))
        until(lambda: not server.runner.running)
        assert server.store.in_memory
        assert server.http.delete(f"/v1/responses/{identity}").status_code == (404 if ending.endswith("alone") else 200)
        assert not server.store.in_memory and set(server.service.archives._kept) == archives


def test_an_answer_that_could_be_long_but_is_not_evicts_nothing():
    with in_thread(spec="exact", nbytes=8_000_000) as server:
        server.chat(SECOND)
        say(server, "Yes.")
        server.chat("Hello", max_tokens=100_000)
        assert read_by(server, SECOND) == 1


def test_endless_answers_leave_memory_to_a_short_one():
    with in_thread() as server:
        state = server.store.empty.memory.row_bytes
    with in_thread(nbytes=int(2.2 * state)) as server, ExitStack() as streams:
        endless = {"model": "tiny", "prompt": "Go", "max_tokens": 999_999, "stream": True}
        endless["logit_bias"] = dict.fromkeys(map(str, server.runtime.end_tokens), -100)
        with ThreadPoolExecutor(1) as pool:
            streams.enter_context(server.http.stream("POST", "/v1/completions", json=endless))
            second = pool.submit(streams.enter_context, server.http.stream("POST", "/v1/completions", json=endless))
            until(lambda: server.runner.running and server.runner.waiting)
            assert server.chat("Hello").usage.completion_tokens == 8
            assert len(server.runner.waiting) == 1
            server.runner.running[0].job.is_over = True
            second.result()
