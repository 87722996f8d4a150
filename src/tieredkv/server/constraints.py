"""What a request allows of a chat's answer: calls and a format."""

from collections.abc import Iterator
from contextlib import contextmanager

from tieredkv.errors import InputError
from tieredkv.server.grammar import Grammar, Grammars
from tieredkv.server.schema import ApiError, ChatRequest, Schema
from tieredkv.session.calls import ToolOptions
from tieredkv.session.model import ChatModel


class Constraints:
    def __init__(self, model: ChatModel, grammars: Grammars) -> None:
        self._model, self._syntax, self._grammars = model, model.syntax, grammars

    def calling(self, request: ChatRequest) -> ToolOptions | None:
        syntax, names, specials = self._syntax, request.callable_names, self._model.specials
        tools = [tool.model_dump() for tool in request.tools if tool.function.name in names]
        functions, is_forced = [tool["function"] for tool in tools], request.forces_a_call
        if (is_forced and not functions) or names - {function["name"] for function in functions}:
            raise ApiError("tool_choice asks for a tool that is not among the tools", "tool_choice")
        if request.tool_choice == "none" or not functions:
            return None
        grammar = None
        # Beside a format, a call that went wrong could not come back as text.
        if is_forced or request.response_format.type != "text" or any(each["strict"] for each in functions):
            opener = None if not is_forced else syntax.opener if self._model.thinks else ""
            with blaming("tools"):
                grammar = self._grammars.of_call(functions, syntax, opener, self._model.encode)
        markers = {index: name for index, name in specials.items() if name in syntax.trigger}
        inner = specials if syntax.separator or syntax.parse else {}
        return ToolOptions(syntax, names, tools, markers, inner, is_forced, not request.parallel_tool_calls, grammar)

    def format(self, request: ChatRequest) -> Grammar | None:
        wanted = request.response_format
        if wanted.type == "json_schema" and not wanted.json_schema:
            raise ApiError("a response_format of json_schema needs a json_schema", "response_format")
        given = wanted.json_schema or Schema()
        with blaming("response_format"):
            body = given.body or {"type": "object"}
            return None if wanted.type == "text" else self._grammars.of_schema(body, given.strict)


@contextmanager
def blaming(param: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise ApiError(f"{param}: {error}", param) from None
