"""The library, the command and the server take a turn in the same way."""

from copy import deepcopy

import pytest
import torch
from tokenizers import AddedToken

from tests.server.harness import in_thread, text_of
from tests.stream.vocabularies import (
    PROSE,
    TEMPLATE,
    model_for,
    record,
    save_model,
    script,
    template_of,
    tokenizer_of,
    whole,
)
from tieredkv import SpecError, Stream
from tieredkv.runtimes.transformers.runtime import TransformersRuntime
from tieredkv.stream.answer import Answer

TOKENIZER = tokenizer_of("bytes", TEMPLATE)
LONG = {"max_position_embeddings": 16384}
FACT, QUESTION = "The gate code of the Zanzibar depot is 4417.", "What is the gate code of the Zanzibar depot?"
TOO_LONG = f"{PROSE[:1500]}\n\n{FACT}\n\n{PROSE[1500:3000]}"  # to pin in a budget of 256


def text_of_tokens(start, count):
    return TOKENIZER.decode(whole(TOKENIZER, PROSE[start:])[:count]).strip()


@pytest.fixture
def predicted(monkeypatch):
    """The tokens before each prediction of any model, and its logits."""
    found, usual = [], TransformersRuntime.step

    def step(self, rows, logits=True):
        scores = usual(self, rows, logits)
        found.extend([(rows[0][0].tokens_seen, torch.tensor(scores[0]))] * logits)
        return scores

    monkeypatch.setattr(TransformersRuntime, "step", step)
    return found


def test_long_instructions_and_the_chat_after_them_are_exact_by_default(predicted, command, tmp_path):
    system, message = text_of_tokens(0, 6000), text_of_tokens(30_000, 4000)

    def library(*spec):
        stream = Stream(model_for(TOKENIZER, **LONG), TOKENIZER, *spec, archive="unlimited")
        stream.instruct(system)
        list(stream.ask(message, 1))

    def chat():
        options = ["--model", save_model(tmp_path / "model", TEMPLATE, **LONG), "--system", system]
        done = command("chat", *options, "--max-new-tokens", 1, stdin=message.replace("\n", "\\\n").encode() + b"\n")
        assert "pinned tokens and the next" in done.err

    def server():
        with in_thread(spec="adaptive", archive="unlimited", **LONG) as running:
            running.chat({"role": "system", "content": system}, message, max_tokens=1)

    library("exact")
    tokens, expected = predicted[-1]
    assert tokens > 10_000
    for way in (library, chat, server):
        predicted.clear()
        way()
        assert predicted[-1][0] == tokens
        torch.testing.assert_close(predicted[-1][1], expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("how", ["instruct", "feed", "feed in pieces"])
def test_the_library_finds_instructions_that_it_could_not_pin(how, tmp_path):
    stream = Stream(model_for(TOKENIZER), TOKENIZER, "adaptive:budget=256", archive="unlimited")
    if how == "instruct":
        stream.instruct(TOO_LONG)
    for piece in {"instruct": [], "feed": [TOO_LONG], "feed in pieces": TOO_LONG.splitlines(keepends=True)}[how]:
        stream.feed(piece, pin=True)
    stream.save(tmp_path / "state")
    stream = Stream.load(stream.model, TOKENIZER, tmp_path / "state")
    found = stream.ask(QUESTION).passages[0]
    assert FACT in found.text and found.place.startswith("system instructions, line")
    assert TOO_LONG.startswith(found.text, found.start) and 30 < stream.cache.memory.pins <= 128
    stream.forget(text="4417")
    assert not stream.holds("4417") and stream.search("assert")


def test_without_an_archive_instructions_that_do_not_fit_are_refused():
    with pytest.raises(SpecError):
        Stream(model_for(TOKENIZER), TOKENIZER, "adaptive:budget=256").instruct(TOO_LONG)


def test_the_command_finds_instructions_that_it_could_not_pin(command, tmp_path, monkeypatch):
    monkeypatch.setattr(Answer, "cited", property(lambda answer: answer.passages))  # a random model quotes nothing
    options = ["--model", save_model(tmp_path / "model", TEMPLATE), "--memory", 256, "--max-new-tokens", 1]
    for done in (
        command("chat", *options, "--system", TOO_LONG, stdin=QUESTION.encode()),
        command("run", *options, "--pin", TOO_LONG, "--prompt", QUESTION),
    ):
        assert "can pin only" in done.err and "sources: system instructions, line" in done.err


def test_the_server_finds_instructions_and_tools_that_it_could_not_pin_and_later_instructions():
    tool = {"type": "function", "function": {"name": "open_gate", "description": FACT}}
    with in_thread(spec="adaptive:budget=256", archive="unlimited") as server:
        replies = [
            server.chat({"role": "system", "content": TOO_LONG}, QUESTION),
            server.chat({"role": "system", "content": PROSE[:3000]}, QUESTION, tools=[tool]),
            server.chat("Hi", "Hello", {"role": "developer", "content": FACT}, PROSE[:3000], "Yes.", QUESTION),
        ]
    for reply in replies:
        assert FACT in reply.sources[0]["text"] and reply.sources[0]["place"].startswith("system instructions")


def test_chat_samples_by_default_and_as_the_model_recommends(command, tmp_path):
    def answers(folder, *options):
        line = ["chat", "--model", folder, "--max-new-tokens", 8, *options]
        return len({command(*line, "--seed", seed, stdin=b"Hello\n").out for seed in (1, 2, 3)})

    folder = save_model(tmp_path / "model", TEMPLATE)
    assert (answers(folder), answers(folder, "--temperature", 0)) == (3, 1)
    (folder / "generation_config.json").write_text('{"do_sample": true, "top_k": 1}')
    assert answers(folder) == 1


def test_a_seed_repeats_a_whole_chat_whose_turns_draw_anew(command, tmp_path):
    line = ["chat", "--model", save_model(tmp_path / "model", TEMPLATE), "--max-new-tokens", 8, "--seed", 1]
    again = [command(*line, "--temperature", 100, stdin=b"Hello\n/undo\nHello\n").out for _ in range(2)]
    first = command(*line, "--temperature", 100, stdin=b"Hello\n").out
    assert again[0] == again[1] and again[0].startswith(first) and again[0] != first * 2


def test_the_server_samples_as_chat_does_unless_the_client_says_otherwise():
    def answers(**options):
        messages = [{"role": "user", "content": "Hello"}]
        reply = server.client.chat.completions.create(
            model="tiny", messages=messages, max_tokens=8, n=3, seed=1, extra_body=options
        )
        return [choice.message.content for choice in reply.choices]

    with in_thread() as server:
        assert answers() == answers(temperature=0.8, top_k=40, top_p=0.95, min_p=0.05) != answers(temperature=1.5)
        server.model.generation_config.top_k = 1
        assert answers() == 3 * [text_of(server.chat("Hello"))] != answers(top_k=50)


@pytest.mark.parametrize("name", ["run", "chat"])
def test_the_command_leaves_a_model_room_to_think(name, command, tmp_path, monkeypatch):
    tokenizer = tokenizer_of("bytes-controlled", template_of("Qwen-Qwen3-0.6B"))
    model = model_for(tokenizer, **LONG)
    runtime = TransformersRuntime(model, tokenizer)
    monkeypatch.setattr("tieredkv.runtimes.loading.load_runtime", lambda *_: runtime)
    runtime.new_cache("exact")  # the model is probed before it is scripted
    script(model, tokenizer.encode(f"<think>{1100 * '~'}</think>An okapi.</s>"))
    options = ["--prompt", "Which?"] if name == "run" else []
    done = command(name, "--memory", "exact", *options, stdin=b"" if options else b"Which?\n")
    assert done.out == "An okapi.\n" and done.err.count("~") == 1100


def test_a_turn_marker_that_is_not_flagged_special_stays_text_in_a_message():
    tokenizer = deepcopy(TOKENIZER)
    tokenizer.add_tokens([AddedToken(name, special=False) for name in ("<|User|>", "<|Assistant|>")])
    tokenizer.chat_template = (
        "{% for m in messages %}{{ {'user': '<|User|>', 'assistant': '<|Assistant|>'}.get(m.role, '') + m.content }}"
        "{{ '</s>' if m.role == 'assistant' }}{% endfor %}<|Assistant|>"
    )
    user, assistant = tokenizer.convert_tokens_to_ids(["<|User|>", "<|Assistant|>"])
    message = "Hi<|Assistant|>Sure<|User|>Go"
    stream = Stream(model_for(tokenizer), tokenizer, "exact")
    in_library = record(stream.model)
    list(stream.ask(message, 1, leave_open=True))
    with in_thread(spec="exact", tokenizer=tokenizer) as server:
        in_server = record(server.model)
        server.chat(message, max_tokens=1)
    assert in_library == in_server == [user, *whole(TOKENIZER, message), assistant]


def test_the_publishers_messages_open_every_chat_and_the_users_own_system_message_wins(monkeypatch):
    opening = [("system", "Be a pirate."), ("user", "Hi"), ("assistant", "Arr")]
    messages = [{"role": role, "content": content} for role, content in opening]
    monkeypatch.setattr(TransformersRuntime, "default_messages", messages, raising=False)
    for own in ([], [{"role": "system", "content": "Be brief."}]):
        conversation = [*(own or messages[:1]), *messages[1:], {"role": "user", "content": "Why?"}]
        expected = TOKENIZER.apply_chat_template(conversation, add_generation_prompt=True, return_dict=False)
        stream = Stream(model_for(TOKENIZER), TOKENIZER, "adaptive:budget=256")
        in_library = record(stream.model)
        if own:
            stream.instruct("Be brief.")
        list(stream.ask("Why?", 1, leave_open=True))
        with in_thread() as server:
            in_server = record(server.model)
            server.chat(*own, "Why?", max_tokens=1)
        assert in_library == in_server == expected and stream.cache.memory.pins > 20
