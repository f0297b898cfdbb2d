"""Converts the flat tools of /v1/responses and /v1/realtime to the chat route's form, which nests a `function`."""

from typing import Literal

from pydantic import BaseModel

from omni_backend.gateway.fields import FailFastList, Json, StrictModel, ignored, no_effect


class Tool(StrictModel):
    type: Literal["function"] = "function"
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    UNUSED = ignored("defer_loading", "allowed_callers", "async") | {
        "output_schema": no_effect("the model is not told of it")
    }


class Tools(BaseModel):
    tools: FailFastList[Tool] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True

    def tool_parameters(self) -> Json:
        """Returns the parameters for Triton's model, which takes tools in the chat route's form."""
        tools = [
            {"type": "function", "function": tool.model_dump(exclude={"type"}, exclude_none=True)}
            for tool in self.tools
        ]
        return {
            "tools": tools,
            "tool_choice": _nest_choice(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
        }


def _nest_choice(choice: object) -> object:
    match choice:
        case {"type": "function", "name": name}:
            return {"type": "function", "function": {"name": name}}
        case {"type": "allowed_tools", "mode": mode, "tools": [*tools]}:
            nested_tools = [_nest_choice(tool) for tool in tools]
            return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": nested_tools}}
    return choice
