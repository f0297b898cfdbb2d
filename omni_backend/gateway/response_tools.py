"""Converts the tools of /v1/responses. A model knows only functions, so custom tools and namespaces become those."""

import json
from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, Field

from omni_backend.errors import warn
from omni_backend.gateway.fields import ONLY_CLIENT_TOOLS, FailFastList, Json, StrictModel, ignored, only_tools_of
from omni_backend.gateway.tools import Tool, Tools

# A custom tool takes free text. As a function, it has that text as its one argument.
INPUT = "input"
INPUT_SCHEMA = {"type": "object", "properties": {INPUT: {"type": "string"}}, "required": [INPUT]}


class InputFormat(StrictModel):
    type: Literal["text", "grammar"] = "text"
    syntax: str = ""
    definition: str = ""


class CustomTool(StrictModel):
    type: Literal["custom"]
    name: str
    description: str = ""
    format: InputFormat = InputFormat()

    UNUSED = ignored("defer_loading", "allowed_callers", "async")

    def as_function(self) -> Tool:
        description = self.description
        if self.format.type == "grammar":
            warn("tools", "the model is shown a custom tool's grammar, but the grammar is not enforced")
            description += f"\nIts input must follow this {self.format.syntax} grammar:\n{self.format.definition}"
        return Tool(name=self.name, description=description.strip(), parameters=INPUT_SCHEMA)


NamespaceMember = Annotated[Tool | CustomTool, Field(discriminator="type")]


class Namespace(StrictModel):
    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: Annotated[FailFastList[NamespaceMember], ONLY_CLIENT_TOOLS]


AnyTool = Annotated[Tool | CustomTool | Namespace, Field(discriminator="type")]


class OfferedTool(NamedTuple):
    """Holds a tool as the client defined it, with the namespace that it is in."""

    tool: Tool | CustomTool
    namespace: Namespace | None

    @property
    def function_name(self) -> str:
        return function_name(self.tool.name, self.namespace.name if self.namespace else "")

    def as_function(self) -> Tool:
        function = self.tool.as_function() if isinstance(self.tool, CustomTool) else self.tool
        return function.model_copy(update={"name": self.function_name})


def function_name(name: str, namespace: str) -> str:
    """Returns the name by which the model knows a tool."""
    return f"{namespace}.{name}" if namespace else name


def arguments_of(custom_input: str) -> str:
    """Returns the function arguments that stand for a custom tool's input."""
    return json.dumps({INPUT: custom_input}, ensure_ascii=False)


def input_of(arguments: str) -> str:
    """Returns a custom tool's input. Arguments that the model generated in another form are returned unchanged."""
    try:
        parsed = json.loads(arguments)
    except (ValueError, RecursionError):
        return arguments
    match parsed:
        case {"input": str(text)}:
            return text
    return arguments


class ResponseTools(BaseModel):
    tools: Annotated[FailFastList[AnyTool], ONLY_CLIENT_TOOLS] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True

    @cached_property
    def offered(self) -> dict[str, OfferedTool]:
        """Maps the name by which the model calls each tool to that tool."""
        return {offered.function_name: offered for offered in self._flat_tools()}

    def tool_parameters(self) -> Json:
        functions = Tools(
            tools=[offered.as_function() for offered in self._flat_tools()],
            tool_choice=self._function_choice(),
            parallel_tool_calls=self.parallel_tool_calls,
        )
        return functions.tool_parameters()

    def _flat_tools(self) -> Iterator[OfferedTool]:
        for tool in self.tools:
            if not isinstance(tool, Namespace):
                yield OfferedTool(tool, None)
                continue
            if tool.description:
                warn("tools", "the model is shown a namespace's tools, but not its description")
            for member in tool.tools:
                yield OfferedTool(member, tool)

    def _function_choice(self) -> str | Json:
        """Returns `tool_choice`, with each tool that it names as a function."""
        match self.tool_choice:
            case {"type": "function" | "custom", "name": str()}:
                return _as_named_function(self.tool_choice)
            case {"type": "allowed_tools", "tools": [*tools], "mode": mode}:
                usable = only_tools_of(("function", "custom"), tools)
                functions = [_as_named_function(tool) for tool in usable]
                return {"type": "allowed_tools", "tools": functions, "mode": mode}
        return self.tool_choice


def _as_named_function(choice: Any) -> Any:
    match choice:
        case {"name": str(name)}:
            return {"type": "function", "name": function_name(name, choice.get("namespace") or "")}
    return choice
