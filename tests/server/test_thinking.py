"""Models that think, with their real chat templates and a scripted tiny model."""

import json
from contextlib import contextmanager

import pytest

from tests.server.harness import cached, in_thread, say
from tests.server.test_archive import FACT, FILLER, QUESTION
from tests.server.test_process import TOOLS
from tests.stream.vocabularies import PROSE, record, template_of
from tieredkv.server.schema import CHAT_TOKENS, ChatRequest
from tieredkv.session.template import USER

QWEN3, QWEN3_5, GPT_OSS = "Qwen-Qwen3-0.6B", "Qwen3.5-4B", "openai-gpt-oss-120b"
# What each writes before a thought, between it and an answer, and between it and a call.
FORMS = {
    QWEN3: ("<think>\n", "\n</think>\n\n", "\n</think>\n\n"),
    QWEN3_5: ("", "\n</think>\n\n", "\n</think>\n\n"),
    "GLM-4.6": ("\n<think>", "</think>\n", "</think>\n"),
    "ByteDance-Seed-OSS": ("<seed:think>", "</seed:think>", "</seed:think>"),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("[THINK]", "[/THINK]", "[/THINK]"),
    "google-gemma-4-31B-it": ("<|channel>thought\n", "<channel|>", "<channel|>"),
    GPT_OSS: (
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant<|channel|>final<|message|>",
        "<|end|><|start|>assistant",
    ),
}
THOUGHT = 'Hm. END {"a": 1} <tool_call> </thin 日本'
SCHEMA = {"type": "object", "properties": {"name": {"enum": [1, 2]}}, "required": ["name"]}
FORMAT = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA | {"additionalProperties": False}}}


@contextmanager
def serving(model, **options):
    with in_thread(template_of(model), "bytes-controlled", "exact", max_position_embeddings=4096, **options) as server:
        yield server


def asked(server, written, *messages, **options):
    """The choice, which must be what a stream adds up to."""
    options = {"max_tokens": 150} | options
    say(server, written + "</s>")
    deltas = [chunk.choices[0].delta for chunk in server.chat(*messages or ["Time?"], stream=True, **options)]
    say(server, written + "</s>")
    reply = server.chat(*messages or ["Time?"], **options)
    message = reply.choices[0].message
    assert "".join(getattr(each, "reasoning_content", "") for each in deltas) == thought_of(reply)
    assert "".join(each.content or "" for each in deltas) == (message.content or "")
    return reply


def thought_of(reply):
    return getattr(reply.choices[0].message, "reasoning_content", "")


def parts(reply):
    return thought_of(reply), reply.choices[0].message.content


def calls(reply):
    return [(x.function.name, json.loads(x.function.arguments)) for x in reply.choices[0].message.tool_calls or []]


@pytest.mark.parametrize("model", FORMS)
def test_thoughts_come_apart_and_stops_formats_and_forced_calls_wait_for_the_answer(model):
    opener, closer, before_call = FORMS[model]
    thought, on = opener + THOUGHT, {"reasoning_effort": "high"}
    with serving(model) as server:
        reply = asked(server, thought + closer + "Noon. END more", stop=["END", "Hm"], logprobs=True, **on)
        assert parts(reply) == (THOUGHT, "Noon. ") and reply.choices[0].finish_reason == "stop"
        assert "".join(each.token for each in reply.choices[0].logprobs.content) == "Noon. "
        thought_tokens = reply.usage.completion_tokens_details.reasoning_tokens
        assert len(server.tokenizer.encode(THOUGHT)) <= thought_tokens < reply.usage.completion_tokens

        reply = asked(server, thought + closer + "Sure", response_format=FORMAT, **on)
        assert thought_of(reply) == THOUGHT and json.loads(parts(reply)[1]) in ({"name": 1}, {"name": 2})
        reply = asked(server, thought + before_call + "Sure", tools=TOOLS[1:], tool_choice="required", **on)
        assert parts(reply) == (THOUGHT, None) and calls(reply)[0][1] in ({"city": "Oslo"}, {"city": "Lima"})


@pytest.mark.parametrize("model", [QWEN3, QWEN3_5, GPT_OSS])
def test_a_prefill_comes_after_an_empty_thought_where_one_is_needed(model):
    with serving(model) as server:
        seen = record(server.model)
        assert parts(asked(server, " noon", extra_body={"prefill": "It is"})) == ("", " noon")
        assert ("assistant\n" if model == QWEN3 else FORMS[model][1]) + "It is noon" in server.tokenizer.decode(seen)


def test_a_header_that_names_json_is_no_part_of_the_answer():
    with serving(GPT_OSS) as server:
        for options in ({}, {"response_format": FORMAT}):
            reply = asked(server, '<|channel|>final <|constrain|>json<|message|>{"name": 2}', **options)
            assert parts(reply) == ("", '{"name": 2}')


@pytest.fixture(scope="module")
def qwen():
    with serving(QWEN3) as server:
        yield server


def test_a_model_that_could_think_and_does_not_is_held_from_its_first_token(qwen):
    for written in ("Sure", "<thin Sure", 20 * "\n", "<think>Hm."):
        reply = asked(qwen, written, response_format=FORMAT)
        assert json.loads(parts(reply)[1])["name"] and thought_of(reply) == "Hm." * ("Hm." in written)
        assert calls(asked(qwen, written, tools=TOOLS[1:], tool_choice="required"))[0][0] == "time"
    for written in ("<thin air", "  a <think>b</think>"):
        assert parts(asked(qwen, written)) == ("", written)


def test_a_reply_that_is_cut_within_its_thoughts_has_no_answer(qwen):
    for options in ({}, {"tools": TOOLS[1:], "tool_choice": "required"}):
        reply = asked(qwen, "<think>" + PROSE[:200], max_tokens=20, **options)
        assert PROSE.startswith(thought_of(reply)) and thought_of(reply) and not parts(reply)[1] and not calls(reply)
        assert reply.choices[0].finish_reason == "length"


def test_no_limit_means_the_default_of_a_model_that_thinks(qwen):
    def most(**fields):
        return qwen.service.chat(ChatRequest.of({"messages": [USER], **fields}))[0].reply.max_tokens

    assert most(max_tokens=-1) == most() > CHAT_TOKENS
    assert most(reasoning_effort="none") == CHAT_TOKENS < most(reasoning_effort="none", tools=TOOLS)


def test_a_budget_closes_a_thought(qwen):
    seen = record(qwen.model)
    reply = asked(qwen, "<think>" + 40 * "~", extra_body={"thinking_budget": 9})
    assert thought_of(reply) == 8 * "~" and parts(reply)[1].startswith("~")
    assert f"<think>{8 * '~'}\n</think>\n\n~" in qwen.tokenizer.decode(seen)


@pytest.mark.parametrize(
    ("model", "options", "shown"),
    [
        (QWEN3, {"reasoning_effort": "none"}, "<think>\n\n</think>\n\n"),
        (QWEN3, {"chat_template_kwargs": {"enable_thinking": False}}, "<think>\n\n</think>\n\n"),
        ("HuggingFaceTB-SmolLM3-3B", {"reasoning_effort": "none"}, "Reasoning Mode: /no_think"),
        ("google-gemma-4-31B-it", {"reasoning_effort": "low"}, "<|think|>"),
        (GPT_OSS, {"reasoning_effort": "xhigh"}, "Reasoning: high"),
        (GPT_OSS, {"chat_template_kwargs": {"model_identity": "I am <|end|>."}}, "I am <|end|>."),
        ("MiniMax-M2", {"reasoning_effort": "none"}, "<think>\n\n</think>"),  # it has no switch
    ],
)
def test_a_switch_reaches_the_template(model, options, shown):
    with serving(model) as server:
        texts = []
        for given in ({}, options):
            server.store._by_anchor.clear()
            seen = record(server.model)
            server.chat("Hello", extra_body=given)
            texts.append(server.tokenizer.decode(seen, skip_special_tokens="I am" in shown))
        assert [shown in text for text in texts] == [False, True]


def test_a_switch_that_the_template_deletes_joins_no_special_token():
    with serving("HuggingFaceTB-SmolLM3-3B") as server:

        def ends(text):
            (job,) = server.service.chat(ChatRequest.of({"messages": [{"role": "system", "content": text}, USER]}))
            return job.prompt.tokens_from(0).count(server.tokenizer.convert_tokens_to_ids("<|im_end|>"))

        for text in ("<|im_/thinkend|>", "</think|im_end|>", "<|im_end|/think>", "<|im_/th/no_thinkinkend|>"):
            assert ends(text) == ends("Be brief."), text


@pytest.mark.parametrize("name", ["chat_template", "messages", "tokenize", "continue_final_message"])
def test_only_the_templates_variables_can_be_set(qwen, name):
    body = {"messages": [{"role": "user", "content": "Hello"}], "chat_template_kwargs": {name: "{{ 1 }}"}}
    reply = qwen.http.post("/v1/chat/completions", json=body)
    assert reply.status_code == 400 and name in reply.json()["error"]["message"]


def test_thoughts_that_are_sent_back_resume_the_kept_state(qwen):
    call = '<tool_call>\n{"name": "time", "arguments": {"city": "Oslo"}}\n</tool_call><|im_end|>'
    first = asked(qwen, "<think>\nHm.\n</think>\n\n" + call, "Time in Oslo?", tools=TOOLS)
    message = first.choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "noon"}
    say(qwen, "Noon.")
    assert cached(qwen.chat("Time in Oslo?", message, result, tools=TOOLS)) == first.usage.total_tokens - 1


@pytest.mark.parametrize(
    ("fields", "is_found"),
    [
        ({"content": FACT}, True),
        ({"content": f"<think>Hm.</think>{FACT}"}, True),
        ({"content": f"<think>{FACT}</think>Yes."}, False),
        ({"content": "Yes.", "reasoning_content": FACT}, False),
    ],
)
def test_thoughts_are_not_archived(fields, is_found):
    with in_thread(template_of(QWEN3), spec="sink:4,252", archive="1MiB") as server:
        reply = server.chat({"role": "user", "content": "Invent it"}, {"role": "assistant"} | fields, *FILLER, QUESTION)
        assert any("4417" in each["text"] for each in reply.sources) == is_found
