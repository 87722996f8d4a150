"""Requests in the shapes that real programs send: Codex, Claude Code, Continue, Open WebUI and llama.cpp's clients."""

import json
from itertools import product
from unittest.mock import patch

import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import ResponseStreamEvent

from tests.server.harness import conforming, in_thread, sent_events, translated
from tests.server.test_routes import POSTS, refused
from tieredkv.server import parsing
from tieredkv.server.job import End
from tieredkv.session.calls import ToolCall

CHAT, RESPONSES, MESSAGES, OLLAMA = "/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat"
HELLO, YES = {"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Yes."}
OBJECT = {"type": "object", "properties": {}}
GRAMMAR = {"syntax": "lark", "definition": 'start: "*** Begin Patch"'}
PATCH = '*** Begin Patch\n+say "héllo"\n'
CODEX_TOOLS = [
    {"type": "function", "name": "exec_command", "strict": False, "parameters": OBJECT},
    {"type": "custom", "name": "apply_patch", "description": "Edits.", "format": {"type": "grammar", **GRAMMAR}},
    {
        "type": "namespace",
        "name": "goals",
        "description": "About goals.",
        "tools": [{"type": "function", "name": "get", "description": "Gets one."}, {"type": "custom", "name": "set"}],
    },
    {"type": "tool_search", "execution": "client", "parameters": OBJECT},
    {"type": "web_search", "external_web_access": False},
]


@pytest.fixture(scope="module")
def server():
    with in_thread() as running:
        yield running


def post(server, path, *events, **fields):
    """The model's answer is `events`."""

    def submit(jobs):
        for job, event in product(jobs, [*events, End("stop", 1, 0, 1)]):
            job.send(event)

    with patch.object(server.runner, "submit", submit):
        return server.http.post(path, json={"model": "tiny"} | POSTS[path] | fields)


def chat_of(server, path, **fields):
    """The chat request that it becomes."""
    with translated(server) as seen:
        reply = post(server, path, **fields)
    assert reply.status_code == 200, reply.text
    return seen[0]


def names_of(chat):
    return [tool.function.name for tool in chat.tools]


def test_codexs_tools_become_functions(server):
    chat = chat_of(server, RESPONSES, tools=CODEX_TOOLS, tool_choice={"type": "custom", "name": "set"})
    assert names_of(chat) == ["exec_command", "apply_patch", "goals__get", "goals__set", "tool_search"]
    assert chat.callable_names == {"goals__set"} and chat.tools[2].function.description == "About goals.\nGets one."
    (argument,) = chat.tools[1].function.parameters["properties"].values()
    assert argument["type"] == "string" and GRAMMAR["definition"] in argument["description"]
    clash = [*CODEX_TOOLS, {"type": "function", "name": "goals__get"}]
    assert "two tools have the name goals__get" in refused(post(server, RESPONSES, tools=clash), 400)


def test_calls_come_in_the_form_of_their_tool_and_go_back_as_the_model_wrote_them(server):
    written = [("apply_patch", {"input": PATCH}), ("goals__get", {"id": 1}), ("goals__set", {"input": "Win"})]
    written += [("tool_search", {"query": "mail"})]
    calls = [ToolCall(at, f"call0000{at}", name, json.dumps(given)) for at, (name, given) in enumerate(written)]
    events = sent_events(post(server, RESPONSES, *calls, tools=CODEX_TOOLS, stream=True))
    for event in events:
        conforming(ResponseStreamEvent, event, ["store", "name", "status"])
    items = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert [(x["type"], x.get("namespace"), x.get("name"), x.get("input") or x["arguments"]) for x in items] == [
        ("custom_tool_call", None, "apply_patch", PATCH),
        ("function_call", "goals", "get", '{"id": 1}'),
        ("custom_tool_call", "goals", "set", "Win"),
        ("tool_search_call", None, None, {"query": "mail"}),
    ]
    assert [x["delta"] for x in events if x["type"] == "response.custom_tool_call_input.delta"] == [PATCH, "Win"]

    found = {"type": "namespace", "name": "mcp__mail", "tools": [{"type": "function", "name": "send"}]}
    results = [{"type": f"{item['type']}_output", "call_id": item["call_id"], "output": "Done"} for item in items[:3]]
    results += [{"type": "tool_search_output", "call_id": calls[3].id, "tools": [found]}]
    sent = chat_of(server, RESPONSES, input=[HELLO, *items, *results], tools=CODEX_TOOLS)
    kept = chat_of(
        server, RESPONSES, input=results, tools=CODEX_TOOLS, previous_response_id=events[0]["response"]["id"]
    )
    _, answer, *rest = sent.messages
    assert [(x.function.name, json.loads(x.function.arguments)) for x in answer.tool_calls] == written
    assert [x.content for x in rest] == ["Done", "Done", "Done", "Tools found: mcp__mail__send"]
    assert sent == kept and names_of(sent)[-1] == "mcp__mail__send"


def test_a_history_from_another_provider_is_taken(server):
    history = [
        {"type": "additional_tools", "role": "developer", "tools": CODEX_TOOLS[:1]},
        HELLO,
        {"type": "web_search_call", "id": "ws_1", "status": "completed"},
        {"type": "local_shell_call", "call_id": "a", "action": {"command": ["ls"]}},
        {"type": "function_call_output", "call_id": "a", "output": "notes.md"},
        {"type": "agent_message", "author": "/root", "content": [{"type": "input_text", "text": "Go on"}]},
    ]
    chat = chat_of(server, RESPONSES, input=history)
    assert [message.content for message in chat.messages] == ["Hello", "", "notes.md", "Go on"]
    assert chat.messages[1].tool_calls[0].function.arguments == '{"command":["ls"]}'
    assert names_of(chat) == ["exec_command"]


def test_a_custom_tool_of_a_chat_takes_one_string(server):
    tool = {"type": "custom", "custom": {"name": "apply_patch", "format": {"type": "grammar", "grammar": GRAMMAR}}}
    call = ToolCall(0, "call00000", "apply_patch", json.dumps({"patch": PATCH}))
    message = conforming(ChatCompletion, post(server, CHAT, call, tools=[tool]).json(), ["memory"]).choices[0].message
    assert message.tool_calls[0].custom.input == PATCH
    messages = [HELLO, message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "Done"}]
    chat = chat_of(server, CHAT, messages=messages, tools=[{"type": "web_search"}, tool], tool_choice=tool)
    assert json.loads(chat.messages[1].tool_calls[0].function.arguments) == {"input": PATCH}
    assert names_of(chat) == ["apply_patch"] and chat.forces_a_call


def test_anthropics_own_tools_are_skipped_and_its_blocks_of_text_are_read(server):
    tools = [{"type": "web_search_20250305", "name": "web_search"}, {"name": "Read", "input_schema": OBJECT}]
    tools += [{"name": "Query", "input_schema": OBJECT, "allowed_callers": ["code_execution_20250825"]}]
    searched = [{"type": "server_tool_use", "id": "a", "input": {}}, {"type": "web_search_tool_result", "content": []}]
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Buy milk."}}
    added = {"type": "tool_addition", "tool": {"definition": {"name": "Mail", "input_schema": OBJECT}}}
    messages = [HELLO, {"role": "assistant", "content": [*searched, {"type": "text", "text": "Yes."}]}]
    messages += [{"role": "user", "content": [document]}, {"role": "system", "content": [added]}]
    chat = chat_of(server, MESSAGES, messages=messages, tools=tools)
    assert [message.content for message in chat.messages] == ["Hello", "Yes.", "Notes\nBuy milk."]
    assert names_of(chat) == ["Read", "Mail"]


def with_a_picture(path):
    """A user's message with a picture, a call, and its result with a picture."""
    if path == OLLAMA:
        shown = {"content": "Look", "images": ["AAAA"]}
        return {"role": "user", **shown}, YES | {"tool_calls": [{"function": {"name": "f"}}]}, {"role": "tool", **shown}
    text = {"type": "input_text" if path == RESPONSES else "text", "text": "Look"}
    parts = [text, {"type": {CHAT: "image_url", RESPONSES: "input_image", MESSAGES: "image"}[path], "data": "AAAA"}]
    if path == CHAT:
        call = YES | {"tool_calls": [{"id": "a", "function": {"name": "f", "arguments": "{}"}}]}
        result = {"role": "tool", "tool_call_id": "a", "content": parts}
    elif path == RESPONSES:
        call = {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"}
        result = {"type": "function_call_output", "call_id": "a", "output": parts}
    else:
        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]}
        result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": parts}]}
    return {"role": "user", "content": parts}, call, result


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES, OLLAMA])
def test_a_picture_becomes_a_placeholder_unless_the_user_is_asking_about_it(server, path):
    picture, call, result = with_a_picture(path)
    field = "input" if path == RESPONSES else "messages"
    for history, pictures in [
        ([HELLO, call, result], 1),
        ([HELLO, call, result, picture], 2),
        ([picture, call, result, YES, HELLO], 2),
        ([picture, HELLO], 1),
    ]:
        text = "\n".join(message.content for message in chat_of(server, path, **{field: history}).messages)
        assert text.count("Look\n[") == text.count("omitted: this model reads only text]") == pictures
        assert "AAAA" not in text
    asking = [HELLO, YES, picture, {"role": "system", "content": "Be brief."}]
    assert refused(post(server, path, **{field: asking}), 400).startswith(f"{field}[2].")


@pytest.mark.parametrize("path", POSTS)
def test_an_unknown_field_is_logged_once_in_plain_letters(server, path, monkeypatch, caplog):
    monkeypatch.setattr(parsing, "_logged", set(), raising=False)
    for _ in range(2):
        assert post(server, path, **{"colour\x1b[2J\n" + "a" * 100: "red"}).status_code == 200
    (line,) = caplog.messages
    assert "colour??2J?aaa" in line and len(line) < 150
    post(server, path, **dict.fromkeys(map(str, range(1000)), 1))
    assert len(caplog.messages) == parsing.MOST_LOGGED


def test_options_that_are_new_to_us_do_not_stop_a_client(server):
    thinking = {"type": "adaptive", "display": "updates", "block_binding": {}}
    budget = {"effort": "high", "task_budget": {"type": "tokens", "total": 64_000}}
    assert chat_of(server, MESSAGES, thinking=thinking, output_config=budget).reasoning_effort == "high"
    newer = {"thinking": {"type": "new", "display": "new"}, "output_config": {"effort": "new"}}
    assert chat_of(server, MESSAGES, **newer).reasoning_effort == "medium"
    assert chat_of(server, RESPONSES, reasoning={"effort": "new", "context": "all_turns"}).reasoning_effort is None

    parts = [{"type": "new"}, {"type": "new_text", "text": "Hello"}]
    llama = {"repeat_penalty": 1.3, "cache_prompt": True, "max_tokens": None, "n_predict": 7, "grammar": ""}
    chat = chat_of(server, CHAT, messages=[{"role": "user", "content": parts}], reasoning_effort="new", **llama)
    assert (chat.repetition_penalty, chat.max_tokens, chat.messages[0].content) == (1.3, 7, "Hello")
    assert "repetition_penalty" in chat.model_fields_set

    options = {"max_tokens": 5, "keep_alive": "5m", "reasoning_effort": "low", "typical_p": 0.5, "top_k": 3}
    assert chat_of(server, OLLAMA, num_predict=5, options=options, think="new").top_k == 3


def test_a_schema_in_an_unusual_place_is_enforced_or_refused_and_never_ignored(server):
    schema = {"type": "object", "properties": {"a": {"type": "integer"}}}
    wanted = chat_of(server, CHAT, response_format={"type": "json_object", "schema": schema}).response_format
    assert (wanted.type, wanted.json_schema.body) == ("json_schema", schema)
    for path, fields in [
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": schema}}),
        (CHAT, {"tools": [{"type": "function", "function": {"name": "f", "input_schema": schema}}]}),
        (RESPONSES, {"text": {"format": {"type": "json_object", "schema": schema}}}),
        (RESPONSES, {"response_format": {"type": "json_object"}}),
        (MESSAGES, {"response_format": {"type": "json_object"}}),
    ]:
        assert "is not supported" in refused(post(server, path, **fields), 400)


def test_continue_gets_its_thoughts_back_and_is_told_the_context(server):
    chat = chat_of(server, OLLAMA, messages=[HELLO, {"role": "thinking", "content": "Hm."}, YES, HELLO, YES, HELLO])
    assert [(x.role, x.reasoning_content) for x in chat.messages[1::2]] == [("assistant", "Hm."), ("assistant", None)]
    assert post(server, "/api/show").json()["parameters"].split() == ["num_ctx", str(1 << 20)]


def test_ollamas_routes_ignore_the_case_of_a_name(server):
    for path in (OLLAMA, "/api/generate", "/api/show"):
        statuses = [post(server, path, model=name).status_code for name in ("Tiny", "TINY:Latest", "Tiny:7b")]
        assert statuses == [200, 200, 404]
