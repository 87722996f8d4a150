"""The official client of each protocol, against one real server process."""

import asyncio
import json
import re
from pathlib import Path

import agents
import anthropic
import ollama
import openai
import pytest
from pydantic import BaseModel

from tests.server.harness import process
from tests.stream.vocabularies import TEMPLATE, save_model

KEY, MODEL = "sesame", "local"
PARAMETERS = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
QUESTION = {"role": "user", "content": "How warm is it?"}
ANSWER = "It is 12 °C\u2028in 東京."
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, script = save_model(tmp_path_factory.mktemp("model"), TEMPLATE), tmp_path_factory.mktemp("say") / "script"
    options = "--api-key", KEY, "--alias", MODEL, "--archive", "off"
    with pytest.MonkeyPatch.context() as patch, process(folder, *options, key=KEY, script=script) as running:
        patch.setenv("no_proxy", "127.0.0.1")
        for name in ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "OLLAMA_API_KEY"):
            patch.delenv(name, raising=False)
        agents.set_tracing_disabled(True)
        yield running


class Place(BaseModel):
    city: str


@both_ways
def test_responses(server, stream):
    def create(**options):
        if not stream:
            return server.client.responses.create(model=MODEL, **options)
        with server.client.responses.stream(model=MODEL, **options) as events:
            text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
            assert text == (response := events.get_final_response()).output_text
            return response

    server.say(ANSWER)
    assert create(input="Hello").output_text == ANSWER

    tools = [{"type": "function", "name": "weather", "parameters": PARAMETERS}]
    first = create(input=[QUESTION], tools=tools, tool_choice="required")
    (call,) = first.output
    assert call.name == "weather" and json.loads(call.arguments)["city"] in ("Oslo", "Lima")
    server.say(ANSWER)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "12"}
    second = create(input=[result], tools=tools, previous_response_id=first.id)
    assert second.output_text == ANSWER
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens / 2


@both_ways
def test_agents(server, stream):
    asked = []

    @agents.function_tool
    def weather(city: str) -> str:
        asked.append(city)
        server.say(ANSWER)
        return "12"

    async def run(**options):
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) as client:
            agent = agents.Agent("Guide", instructions="Be brief.", model=agents.OpenAIResponsesModel(MODEL, client))
            if not stream:
                return (await agents.Runner.run(agent.clone(**options), QUESTION["content"])).final_output
            result = agents.Runner.run_streamed(agent.clone(**options), QUESTION["content"])
            kinds = [event.data.type async for event in result.stream_events() if event.type == "raw_response_event"]
            assert "response.output_text.delta" in kinds
            return result.final_output

    server.say(ANSWER)
    assert asyncio.run(run()) == ANSWER
    server.say('{"city": "Lima"}')
    assert asyncio.run(run(output_type=Place)) == Place(city="Lima")
    server.say(CALL)
    assert asyncio.run(run(tools=[weather])) == ANSWER and asked == ["Oslo"]


@both_ways
def test_anthropic(server, stream):
    client = anthropic.Anthropic(base_url=server.url, max_retries=0, **{"auth_token" if stream else "api_key": KEY})

    def create(*messages, **options):
        options |= {"model": MODEL, "messages": messages, "system": "Be brief."}
        counted = client.messages.count_tokens(**options).input_tokens
        if stream:
            with client.messages.stream(**options, max_tokens=100) as events:
                text, message = "".join(events.text_stream), events.get_final_message()
            assert text == "".join(block.text for block in message.content if block.type == "text")
        else:
            message = client.messages.create(**options, max_tokens=100)
        assert message.usage.input_tokens + message.usage.cache_read_input_tokens == counted
        return message

    assert [model.id for model in client.models.list()] == [client.models.retrieve(MODEL).id] == [MODEL]
    server.say(ANSWER)
    message = create(QUESTION)
    assert (message.content[0].text, message.stop_reason) == (ANSWER, "end_turn")

    tools = [{"name": "weather", "input_schema": PARAMETERS}]
    first = create(QUESTION, tools=tools, tool_choice={"type": "tool", "name": "weather"})
    (call,) = first.content
    assert (first.stop_reason, call.name) == ("tool_use", "weather") and call.input["city"] in ("Oslo", "Lima")
    server.say(ANSWER)
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "12"}]}
    second = create(QUESTION, {"role": "assistant", "content": first.content}, result, tools=tools)
    assert second.content[0].text == ANSWER and second.usage.cache_read_input_tokens > second.usage.input_tokens


@both_ways
def test_ollama(server, stream):
    client = ollama.Client(server.url, headers={"authorization": f"Bearer {KEY}"})
    (listed,) = client.list().models
    assert listed.model == f"{MODEL}:latest" and "tools" in client.show(listed.model).capabilities

    def parts(call, **options):
        reply = call(listed.model, stream=stream, **options)
        *earlier, last = whole = list(reply) if stream else [reply]
        assert last.done and last.done_reason == "stop" and not any(part.done for part in earlier)
        return whole

    def weather(city: str) -> str:
        """The temperature in a city."""

    server.say(ANSWER)
    assert "".join(part.response for part in parts(client.generate, prompt="Hello")) == ANSWER
    server.say(CALL)
    (called,) = (x.message for x in parts(client.chat, messages=[QUESTION], tools=[weather]) if x.message.tool_calls)
    assert [(x.function.name, x.function.arguments) for x in called.tool_calls] == [("weather", {"city": "Oslo"})]
    server.say(ANSWER)
    messages = [QUESTION, called, {"role": "tool", "tool_name": "weather", "content": "12"}]
    assert "".join(x.message.content for x in parts(client.chat, messages=messages, tools=[weather])) == ANSWER


EXAMPLES = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/server.md").read_text(), re.DOTALL)


def test_the_examples_of_the_manual_run(server, capsys, monkeypatch):
    assert len(EXAMPLES) == 4
    monkeypatch.setenv("OLLAMA_API_KEY", KEY)
    for example in EXAMPLES:
        server.say(*3 * ["Biscuit."])
        exec(example.replace("http://127.0.0.1:8000", server.url).replace('"none"', repr(KEY)), {})
        assert "Biscuit." in capsys.readouterr().out
