"""Tool calls that are not written in JSON, for models that come with no parser. A GGUF file never has one.

Each function is a CallParser. It gives the calls up to the first that it cannot read.
"""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from tieredkv.runtimes.base import CallParser

Calls = list[tuple[str, Any]]

_FUNCTION, _FUNCTION_END = re.compile(r"<function=([^<>\s]+)>"), re.compile(r"\s*</function>")
_PARAMETER = re.compile(r"\s*<parameter=([^<>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>))", re.S)
_GEMMA_CALL = re.compile(r"<\|tool_call>call:([^{\s]+)(\{.*?\})<tool_call\|>", re.S)
_QUOTED = r'"(?:[^"\\]|\\.)*+"'
_GEMMA_TOKEN = re.compile(rf'<\|"\|>(?P<text>.*?)<\|"\|>|{_QUOTED}|(?<=[{{,])(?P<key>[^][{{}},:<"]+)(?=:)|None', re.S)
_PYTHON_CALLS = re.compile(r"<\|tool_call_start\|>(.*?)<\|tool_call_end\|>", re.S)
_PYTHON_STRING = "|".join(['""".*?"""', _QUOTED])
_PYTHON_TOKEN = re.compile(
    "|".join([_PYTHON_STRING, _PYTHON_STRING.replace('"', "'"), r"(?<![\w.-])(?P<name>\w[\w.-]*+)(?=\s*[(=])"]), re.S
)
_CONSTANTS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}


def in_xml(text: str, tools: Sequence[Any]) -> Calls:
    """Qwen3.5's: <function=time><parameter=city>Oslo</parameter></function>. Only a tool's schema tells the types."""
    functions = [tool["function"] for tool in tools]
    schemas = {each["name"]: _field(each.get("parameters"), "properties") for each in functions}
    calls, at = Calls(), 0
    while function := _FUNCTION.search(text, at):
        name, arguments, at = function[1], {}, function.end()
        while parameter := _PARAMETER.match(text, at):
            key, value, at = parameter[1], parameter[2], parameter.end()
            arguments[key] = _typed(value, _field(schemas.get(name), key))
        if not _FUNCTION_END.match(text, at):
            break
        calls.append((name, arguments))
    return calls


def _field(schema: Any, key: str) -> Any:
    """A client may send any JSON for a schema."""
    return schema.get(key) if isinstance(schema, dict) else None


def _typed(text: str, schema: Any) -> Any:
    types = _types(schema)
    if "string" in types and not ("null" in types and text in ("null", "None")):
        return text
    try:
        return _CONSTANTS[text] if text in _CONSTANTS else json.loads(text)
    except ValueError:
        return text


def _types(schema: Any) -> list[Any]:
    if not isinstance(schema, dict):
        return []
    choices = schema.get("anyOf") or schema.get("oneOf")
    if isinstance(choices, list):
        return [kind for choice in choices for kind in _types(choice)]
    return schema["type"] if isinstance(schema.get("type"), list) else [schema.get("type")]


def in_gemmas_json(text: str, tools: Sequence[Any]) -> Calls:
    """Gemma 4's, with bare keys and a token for a quotation mark: call:time{city:<|"|>Oslo<|"|>}."""

    def as_json(token: re.Match[str]) -> str:
        if token[0].startswith('"'):  # a string in plain JSON, which the model sometimes writes
            return token[0]
        return json.dumps(token["key"].strip() if token["key"] else token["text"])

    calls = Calls()
    with suppress(ValueError):
        for name, arguments in _GEMMA_CALL.findall(text):
            calls.append((name, json.loads(_GEMMA_TOKEN.sub(as_json, arguments))))
    return calls


def in_python(text: str, tools: Sequence[Any]) -> Calls:
    """LFM2's: [time(city='Oslo')]. Nothing is run."""
    calls = Calls()
    with suppress(MemoryError, SyntaxError, TypeError, ValueError):
        for source in _PYTHON_CALLS.findall(text):
            listed = ast.parse(_PYTHON_TOKEN.sub(_as_python, source.strip()), mode="eval").body
            for node in listed.elts if isinstance(listed, ast.List) else [listed]:
                calls.append(_python_call(node))
    return calls


def _as_python(token: re.Match[str]) -> str:
    """Escapes the line breaks in a string. A name goes into hexadecimal, as Python refuses `from` and `my-tool`."""
    return f"_{token['name'].encode().hex()}" if token["name"] else token[0].replace("\n", r"\n")


def _name(identifier: str | None) -> str:
    if not identifier or not identifier.startswith("_"):
        raise ValueError(identifier)
    return bytes.fromhex(identifier[1:]).decode()


def _python_call(call: ast.expr) -> tuple[str, Any]:
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)) or call.args:
        raise ValueError("it is no call with named arguments")
    arguments = {_name(each.arg): ast.literal_eval(_JsonConstants().visit(each.value)) for each in call.keywords}
    return _name(call.func.id), json.loads(json.dumps(arguments))  # which refuses sets and bytes


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_CONSTANTS[node.id]) if node.id in _CONSTANTS else node


PARSERS: tuple[CallParser, ...] = in_xml, in_gemmas_json, in_python
