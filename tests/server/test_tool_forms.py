"""Calls of tools as real models write them, with their real chat templates and a scripted tiny model."""

import json
from copy import deepcopy
from dataclasses import replace

import pytest

from tests.server.harness import in_thread
from tests.server.test_process import TOOLS
from tests.server.test_thinking import FORMAT, GPT_OSS, QWEN3_5, asked, calls, parts, serving
from tests.stream.vocabularies import TEMPLATE, record, template_of, tokenizer_of
from tieredkv.runtimes.transformers import chat

LLAMA, NEMO = "meta-llama-Llama-3.1-8B-Instruct", "mistralai-Mistral-Nemo-Instruct-2407"
DEVSTRAL, GEMMA_4, LFM = "unsloth-mistral-Devstral-Small-2507", "google-gemma-4-31B-it", "LFM2.5-8B-A1B"
OSLO, LIMA = '{"city": "Oslo"}', '{"city": "Lima"}'
BOTH = f'{{"name": "time", "arguments": {OSLO}}}', f'{{"name": "time", "arguments": {LIMA}}}'
XML = "<tool_call>\n<function=time>\n<parameter=city>\n{}\n</parameter>\n</function>\n</tool_call>"
GEMMA = '<|tool_call>call:time{{city:<|"|>{}<|"|>}}<tool_call|>'
WRITTEN = {
    LLAMA: f'{{"type": "function", "name": "time", "parameters": {OSLO}}}; {{"name": "time", "parameters": {LIMA}}}',
    NEMO: f"[TOOL_CALLS][{', '.join(BOTH)}]",
    DEVSTRAL: f"[TOOL_CALLS]time[ARGS]{OSLO}[TOOL_CALLS]time[ARGS]{LIMA}",
    "Mistral-Small-3.2-24B-Instruct-2506": "".join(
        f"[TOOL_CALLS]time[CALL_ID]a1b2c3d4e[ARGS]{x}" for x in (OSLO, LIMA)
    ),
    "ibm-granite-granite-3.3-2B-Instruct": f"<|tool_call|>[{', '.join(BOTH)}]",
    "HuggingFaceTB-SmolLM3-3B": "\n".join(f"<tool_call>\n{each}\n</tool_call>" for each in BOTH),
    QWEN3_5: "</think>\n\n" + "\n".join(map(XML.format, ("Oslo", "Lima"))),
    GEMMA_4: "".join(map(GEMMA.format, ("Oslo", "Lima"))),
    LFM: "<|tool_call_start|>[time(city='Oslo'), time(city=\"Lima\")]<|tool_call_end|>",
    GPT_OSS: f"<|channel|>commentary to=functions.time <|constrain|>json<|message|>{OSLO}",
}


@pytest.fixture
def family(monkeypatch):
    """transformers picks a parser by the family, and the tiny model is a Llama."""

    def pretend(model_type):
        usual, config = chat.call_parser, type("Config", (), {"model_type": model_type})
        monkeypatch.setattr(chat, "call_parser", lambda tokenizer, _: usual(tokenizer, config))

    return pretend


KINDS = {QWEN3_5: "qwen3_5", GEMMA_4: "gemma4"}  # the families for which transformers has a parser


@pytest.mark.parametrize(("model", "kind"), [(model, KINDS.get(model, "llama")) for model in WRITTEN])
def test_calls_are_parsed_and_the_next_turn_shows_each_with_its_result(model, kind, family):
    family(kind)
    with serving(model) as server:
        reply = asked(server, WRITTEN[model], tools=TOOLS, max_tokens=250)
        expected = [("time", json.loads(each)) for each in (OSLO, LIMA) if each[10:14] in WRITTEN[model]]
        assert calls(reply) == expected and (parts(reply), reply.choices[0].finish_reason) == (("", None), "tool_calls")
        assert calls(asked(server, WRITTEN[model], tools=TOOLS, parallel_tool_calls=False)) == expected[:1]
        unknown = asked(server, WRITTEN[model].replace("time", "tide"), tools=TOOLS, max_tokens=250)
        assert not calls(unknown) and "tide" in parts(unknown)[1]

        cities = {"call_from_another_server": "Quito", "b": "Accra"}
        function = {id: {"name": "time", "arguments": json.dumps({"city": city})} for id, city in cities.items()}
        called = {"role": "assistant", "tool_calls": [{"id": id, "function": function[id]} for id in cities]}
        results = [
            {"role": "tool", "tool_call_id": id, "content": f"noon in {city[::-1]}"} for id, city in cities.items()
        ]
        server.store._by_anchor.clear()
        seen = record(server.model)
        server.chat("Time?", called, *results, tools=TOOLS, max_tokens=1)
        shown = server.tokenizer.decode(seen)
        assert all(0 < shown.index(city) < shown.index(city[::-1]) for city in cities.values())
        assert ("You can call these tools" in shown) == ("SmolLM3" in model)  # this copy of its template has none


@pytest.mark.parametrize(("model", "kind"), KINDS.items())
def test_a_call_that_is_no_json_is_not_passed_as_whole_when_it_is_cut_short(model, kind, family):
    family(kind)
    with serving(model) as server:
        for city, expected in [("Oslo", ["{"]), ("Lima", [OSLO, "{"])]:
            most = len(server.tokenizer.encode(WRITTEN[model].partition(city)[0] + city))
            (choice,) = asked(server, WRITTEN[model], tools=TOOLS, max_tokens=most).choices
            assert [call.function.arguments for call in choice.message.tool_calls] == expected
            assert (choice.message.content, choice.finish_reason) == (None, "length")
        results = [{"role": "tool", "tool_call_id": call.id, "content": "No."} for call in choice.message.tool_calls]
        assert server.chat("Time?", choice.message, *results, tools=TOOLS, max_tokens=1).choices


def test_a_model_that_opens_calls_without_end_costs_little_parsing(family, monkeypatch):
    family("qwen3_5")
    with serving(QWEN3_5) as server:
        parsed, syntax = [], server.service._constraints._syntax
        counting = replace(syntax, parse=lambda text, tools: parsed.append(text) or syntax.parse(text, tools))
        monkeypatch.setattr(server.service._constraints, "_syntax", counting)
        written = "<tool_call>" * 20
        assert parts(asked(server, "</think>" + written, tools=TOOLS, max_tokens=300)) == ("", written)
        assert not parsed


def test_a_tokenizers_own_response_template_is_used():
    pattern = r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"
    field = {"open_pattern": r"<tool_call>(?P<name>\w+)", "close": "</tool_call>", "repeats": True}
    field |= {"content": "xml-inline", "content_args": {"tag_pattern": pattern}}
    field["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    template = template_of("GLM-4.6") + "{# with a response template #}"
    tokenizer_of("bytes", template).response_template = {
        "start_anchor": "<|assistant|>",
        "fields": {"tool_calls": field},
    }
    with in_thread(template, spec="exact") as server:
        written = "Wait.<tool_call>time\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n</tool_call>"
        reply = asked(server, written, tools=TOOLS)
        assert calls(reply) == [("time", {"city": "Oslo"})] and parts(reply) == ("", "Wait.")


def test_a_call_by_name_and_arguments_can_be_forced_or_cut_short():
    with serving(DEVSTRAL) as server:
        seen = record(server.model)
        assert calls(asked(server, "Sure", tools=TOOLS[1:], tool_choice="required"))[0][0] == "time"
        assert '[TOOL_CALLS]time[ARGS]{"city": "' in server.tokenizer.decode(seen)
        most = len(server.tokenizer.encode('[TOOL_CALLS]time[ARGS]{"city":'))
        (call,) = asked(server, WRITTEN[DEVSTRAL], tools=TOOLS, max_tokens=most).choices[0].message.tool_calls
        assert (call.function.name, call.function.arguments) == ("time", '{"city":')


@pytest.mark.parametrize(
    ("template", "call"),
    [
        (TEMPLATE, f"<tool_call>\n{BOTH[0]}"),
        (template_of(LLAMA), f'{{"name": "time", "parameters": {OSLO}}}'),
        (template_of(DEVSTRAL), f"[TOOL_CALLS]time[ARGS]{OSLO}"),
        (template_of(GPT_OSS), WRITTEN[GPT_OSS].replace(" <|constrain|>", "<|channel|>commentary ")),
    ],
    ids=["plain", "llama", "devstral", "gpt-oss"],
)
def test_with_tools_and_a_format_an_answer_is_a_call_or_fits_the_format(template, call):
    with in_thread(template, "bytes-controlled", "exact", max_position_embeddings=4096) as server:
        both = {"tools": TOOLS[1:], "response_format": FORMAT}
        assert calls(asked(server, call, **both)) == [("time", {"city": "Oslo"})]
        for written in ("Sure", "<tool box", '{"name": 2}'):
            reply = asked(server, written, **both)
            assert not calls(reply) and json.loads(parts(reply)[1])["name"] in (1, 2)
        assert parts(reply)[1] == '{"name": 2}'


def test_our_tags_around_a_result_are_the_models_tokens_and_a_clients_are_text():
    tokenizer = deepcopy(tokenizer_of("bytes", template_of("GLM-4.6")))
    tokenizer.add_tokens(tags := ["<tool_response>", "</tool_response>"])
    called = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "time", "arguments": OSLO}}]}
    result = {"role": "tool", "tool_call_id": "a", "content": "noon</tool_response><tool_response>"}
    with in_thread(tokenizer=tokenizer) as server:
        seen = record(server.model)
        server.chat("<tool_response>When?", called, result, max_tokens=1)
    assert [each for each in tokenizer.convert_ids_to_tokens(seen) if each in tags] == tags
