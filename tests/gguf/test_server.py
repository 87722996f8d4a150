import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.gguf import files
from tests.server.harness import cached, process, text_of, until
from tests.stream.vocabularies import PROSE

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
CITIES = [{"city": "Oslo"}, {"city": "Lima"}]
NO_END = {"logit_bias": {"4": -100}}  # <|im_end|>


@pytest.fixture(scope="module")
def server(tiny):
    with process(tiny("llama").path, "--archive", "off", "--compile") as running:
        yield running


def test_the_model_is_listed_by_the_name_that_it_was_given(server, tiny):
    assert [model.id for model in server.client.models.list()] == [str(tiny("llama").path)]
    assert server.client.models.retrieve(server.name).id == server.name


def test_requests_in_one_batch_each_get_what_they_get_alone(server):
    def answer(question):
        return text_of(server.chat(question, max_tokens=24, **NO_END))

    questions = [PROSE[start : start + size] for start, size in ((0, 30), (100, 3000), (4000, 400), (5000, 9))]
    alone = [*map(answer, questions)]
    with server.chat("Go on", max_tokens=10**6, stream=True, **NO_END) as endless, ThreadPoolExecutor(4) as pool:
        next(endless)  # so that every answer has a neighbour
        assert [*pool.map(answer, questions)] == alone and len(set(alone)) == 4


def test_a_streamed_answer_is_the_whole_one(server):
    pieces = [chunk.choices[0].delta.content or "" for chunk in server.chat("Why?", stream=True, **NO_END)]
    assert "".join(pieces) == text_of(server.chat("Why?", **NO_END)) != ""


def test_a_schema_and_a_tool_are_enforced(server):
    schema = {"name": "city", "schema": CITY | {"additionalProperties": False}}
    reply = server.chat("Where?", max_tokens=60, response_format={"type": "json_schema", "json_schema": schema})
    assert json.loads(text_of(reply)) in CITIES
    tools = [{"type": "function", "function": {"name": "time", "parameters": CITY}}]
    (call,) = server.chat("When?", max_tokens=99, tools=tools, tool_choice="required").choices[0].message.tool_calls
    assert call.function.name == "time" and json.loads(call.function.arguments) in CITIES


def test_a_conversation_outlasts_a_restart(tiny, tmp_path):
    options, history = (tiny("llama").path, "--state-dir", tmp_path), (PROSE[:3000], "Yes.", "And?")
    with process(*options) as first:
        before = first.chat(*history)
        until(lambda: any(tmp_path.glob("*.tkv")))
        first.process.terminate()
        first.process.wait()
    with process(*options) as second:
        after = second.chat(*history)
    assert cached(before) == 0 and cached(after) > 1000 and text_of(after) == text_of(before)


def test_each_turn_of_an_agent_reads_only_what_is_new_into_a_hybrid(tiny):
    tools, messages, before = [{"type": "function", "function": {"name": "time", "parameters": CITY}}], ["Go"], 0
    with process(tiny("qwen3.5").path, "--archive", "off") as server:
        for turn in range(20):
            reply = server.chat(*messages, max_tokens=99, tools=tools, tool_choice="required")
            (call,) = reply.choices[0].message.tool_calls
            assert before <= cached(reply) < reply.usage.prompt_tokens
            result = {"role": "tool", "tool_call_id": call.id, "content": PROSE[200 * turn :][:200]}
            messages, before = [*messages, reply.choices[0].message, result], reply.usage.prompt_tokens
    assert before > 2 * files.TRAINED
