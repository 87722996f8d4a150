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
_GEMMA_TOKEN = re.compile(r'<\|"\|>(?P<text>.*?)<\|"\|>|(?<=[{,])(?P<key>[^][{},:<]+)(?=:)|None', re.S)
_PYTHON_CALLS = re.compile(r"<\|tool_call_start\|>(.*?)<\|tool_call_end\|>", re.S)
_CONSTANTS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}


def in_xml(text: str, tools: Sequence[Any]) -> Calls:
    """Qwen3.5's: <function=time><parameter=city>Oslo</parameter></function>. Only a tool's schema tells the types."""
    functions = [tool["function"] for tool in tools]
    schemas = {each["name"]: (each.get("parameters") or {}).get("properties") or {} for each in functions}
    calls, at = Calls(), 0
    while function := _FUNCTION.search(text, at):
        name, arguments, at = function[1], {}, function.end()
        while parameter := _PARAMETER.match(text, at):
            key, value, at = parameter[1], parameter[2], parameter.end()
            arguments[key] = _typed(value, schemas.get(name, {}).get(key))
        if not _FUNCTION_END.match(text, at):
            break
        calls.append((name, arguments))
    return calls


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
        return json.dumps(token["key"].strip().strip('"') if token["key"] else token["text"])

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
            try:
                listed = ast.parse(source.strip(), mode="eval").body
            except SyntaxError:  # the template escapes no line break in a string
                listed = ast.parse(source.strip().replace("\n", r"\n"), mode="eval").body
            for node in listed.elts if isinstance(listed, ast.List) else [listed]:
                calls.append(_python_call(node))
    return calls


def _python_call(node: ast.expr) -> tuple[str, Any]:
    name = ast.unparse(node).partition("(")[0].replace(" ", "")
    call = node.right if isinstance(node, ast.BinOp) else node  # a name with a hyphen reads as a subtraction
    if not isinstance(call, ast.Call) or call.args or not all(each.arg for each in call.keywords):
        raise ValueError(name)
    arguments = {each.arg: ast.literal_eval(_JsonConstants().visit(each.value)) for each in call.keywords}
    return name, json.loads(json.dumps(arguments))  # which refuses sets and bytes


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_CONSTANTS[node.id]) if node.id in _CONSTANTS else node


PARSERS: tuple[CallParser, ...] = in_xml, in_gemmas_json, in_python
