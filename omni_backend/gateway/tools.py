"""Tools as /v1/responses and /v1/realtime write them: without the chat route's `function` around each."""

from typing import Literal

from pydantic import BaseModel

from omni_backend.gateway.fields import Items, Json, Strict, hints, idle


class Tool(Strict):
    type: Literal["function"] = "function"
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    UNUSED = hints("defer_loading", "allowed_callers", "async") | {"output_schema": idle("the model is not told of it")}


class Tools(BaseModel):
    tools: Items[Tool] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True

    def tool_parameters(self) -> Json:
        tools = [
            {"type": "function", "function": each.model_dump(exclude={"type"}, exclude_none=True)}
            for each in self.tools
        ]
        return {
            "tools": tools,
            "tool_choice": _nested(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
        }


def _nested(choice: object) -> object:
    match choice:
        case {"type": "function", "name": name}:
            return {"type": "function", "function": {"name": name}}
        case {"type": "allowed_tools", "mode": mode, "tools": [*tools]}:
            return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [*map(_nested, tools)]}}
    return choice
