"""The tools of a request for a response, each as a function with a flat name, and their calls back as items."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, Field

from tieredkv.server.parsing import Array, RequestModel, by_type, skip_tool
from tieredkv.server.protocols.base import Json
from tieredkv.server.protocols.turns import arguments_of, custom_input
from tieredkv.server.refusals import ApiError
from tieredkv.server.schema import MOST_TOOLS, CustomFunction, ToolName
from tieredkv.session.calls import ToolCall

_LONGEST_NAME = 128


class FunctionTool(RequestModel):
    type: Literal["function"]
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    allowed_callers: Array[str] | None = None

    def as_function(self) -> Json:
        return {"description": self.description, "parameters": self.parameters, "strict": self.strict}


class CustomTool(CustomFunction):
    type: Literal["custom"]
    allowed_callers: Array[str] | None = None


class ToolSearch(RequestModel):
    """Finds more tools, which come back in its result. We can offer it only if the client does the search."""

    type: Literal["tool_search"]
    name: ToolName = "tool_search"
    execution: str = "server"
    description: str | None = None
    parameters: Json | None = None

    def as_function(self) -> Json:
        return {"description": self.description, "parameters": self.parameters}


_MEMBER_TYPES: dict[str, type[BaseModel]] = {"function": FunctionTool, "custom": CustomTool}
_Member = Annotated[FunctionTool | CustomTool | None, by_type(_MEMBER_TYPES, otherwise=skip_tool)]


class Namespace(RequestModel):
    type: Literal["namespace"]
    name: ToolName
    description: str | None = None
    tools: Array[_Member] = Field(max_length=MOST_TOOLS)


Tool = FunctionTool | CustomTool | ToolSearch | Namespace | None  # None is one that was skipped
_TOOL_TYPES = _MEMBER_TYPES | {"tool_search": ToolSearch, "namespace": Namespace}
Tools = Annotated[Array[Annotated[Tool, by_type(_TOOL_TYPES, otherwise=skip_tool)]], Field(max_length=MOST_TOOLS)]


def flat_name(namespace: str | None, name: str) -> str:
    """What the model calls a tool. Templates know no namespaces."""
    return f"{namespace.removesuffix('__')}__{name}"[-_LONGEST_NAME:] if namespace else name


class _Entry(NamedTuple):
    tool: FunctionTool | CustomTool | ToolSearch
    namespace: str | None = None
    preface: str | None = None  # the namespace's description, which only its first tool carries


class ToolSet:
    """A tool that is given again replaces the earlier one, in its place."""

    def __init__(self, tools: Iterable[Tool]) -> None:
        self._entries: dict[str, _Entry] = {}
        for entry in filter(_is_callable, _flattened(tools)):
            name = flat_name(entry.namespace, entry.tool.name)
            earlier = self._entries.get(name, entry)
            if (earlier.namespace, earlier.tool.name) != (entry.namespace, entry.tool.name):
                raise ApiError(f"tools: with their namespaces, two tools have the name {name}", "tools")
            self._entries[name] = entry

    def as_chat(self) -> list[Json]:
        tools = []
        for name, entry in self._entries.items():
            function = entry.tool.as_function()
            description = "\n".join(filter(None, [entry.preface, function["description"]])) or None
            tools.append({"type": "function", "function": function | {"name": name, "description": description}})
        return tools

    def name_of(self, chosen: str) -> str:
        """The flat name of the tool in a `tool_choice`, which may leave out the namespace."""
        matches = [name for name, entry in self._entries.items() if entry.tool.name == chosen]
        return matches[0] if len(matches) == 1 and chosen not in self._entries else chosen

    def item_of(self, call: ToolCall) -> Json:
        """The fields of the call's output item, in the form in which the client gave its tool."""
        entry = self._entries.get(call.name)
        item: Json = {"call_id": call.id, "name": entry.tool.name if entry else call.name}
        if entry and entry.namespace:
            item["namespace"] = entry.namespace
        if entry and isinstance(entry.tool, CustomTool):
            return item | {"type": "custom_tool_call", "input": custom_input(call.arguments)}
        if entry and isinstance(entry.tool, ToolSearch):
            arguments = arguments_of(call.arguments) or {}
            return {"type": "tool_search_call", "call_id": call.id, "execution": "client", "arguments": arguments}
        return item | {"type": "function_call", "arguments": call.arguments}


def names_in(tools: Iterable[Tool]) -> list[str]:
    return [flat_name(entry.namespace, entry.tool.name) for entry in _flattened(tools)]


def echoed(tools: Iterable[Tool]) -> list[Json]:
    """As a response repeats them, without those that were skipped."""
    repeated = []
    for tool in tools:
        if isinstance(tool, Namespace):
            repeated.append(dict(tool) | {"description": tool.description or "", "tools": echoed(tool.tools)})
        elif isinstance(tool, FunctionTool):
            repeated.append(dict(tool))
        elif tool:
            repeated.append({name: value for name, value in tool if name in tool.model_fields_set})
    return repeated


def _flattened(tools: Iterable[Tool]) -> Iterator[_Entry]:
    for tool in tools:
        if isinstance(tool, Namespace):
            for index, member in enumerate(filter(None, tool.tools)):
                yield _Entry(member, tool.name, tool.description if index == 0 else None)
        elif tool:
            yield _Entry(tool)


def _is_callable(entry: _Entry) -> bool:
    if isinstance(entry.tool, ToolSearch):
        return entry.tool.execution == "client"
    return entry.tool.allowed_callers is None or "direct" in entry.tool.allowed_callers
