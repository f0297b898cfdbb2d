"""Checks the parameters that are JSON documents: tools and structured outputs.

Each is kept as JSON text, so that numbers of any size can pass between processes.
"""

import json
import re
from typing import Any

from msgspec import Struct

from omni_backend.config.fields import FieldError, parse_json
from omni_backend.errors import shown

MAX_SCHEMA_BYTES = 128 << 10
MAX_TOOLS_BYTES = 512 << 10
MAX_DEPTH = 64
MAX_TOOLS = 128
TOOL_NAME = r"[A-Za-z0-9_.:-]{1,128}"
_FORMS = ("json", "json_object", "regex", "choice", "grammar")
_WHITESPACE_HINTS = ("disable_any_whitespace", "disable_fallback")  # there is no free whitespace, and no fallback


class StructuredOutput(Struct, frozen=True):
    kind: str  # json, regex, choice or grammar
    source: str


class ToolChoice(Struct, frozen=True):
    mode: str = "auto"  # or none, required, or named, which is exactly one call
    names: tuple[str, ...] = ()  # the tools that may be called; empty allows all

    @property
    def demands(self) -> bool:
        """Tells whether the model must call a tool."""
        return self.mode in ("required", "named")


def document(value: object) -> Any:
    """Parses a value that came as JSON text, since Triton's own parameters cannot hold lists or objects."""
    try:
        return parse_json("", value) if isinstance(value, str) else value
    except FieldError as error:
        raise ValueError(error.cause) from None


def json_text(value: object, max_bytes: int = MAX_SCHEMA_BYTES) -> str:
    """Returns a value as JSON text, after checking its depth and size."""
    level = [value]
    for _ in range(MAX_DEPTH):
        nested = [each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list)]
        level = [inner for each in nested for inner in each]
    if level:
        raise ValueError(f"is nested more than {MAX_DEPTH} deep")
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
        size = len(text.encode())
    except ValueError:
        raise ValueError("has a number that is not finite, or text that is not valid Unicode") from None
    if size > max_bytes:
        raise ValueError(f"has {size} bytes, and the limit is {max_bytes}")
    return text


def json_object(value: object) -> str:
    value = document(value)
    if not isinstance(value, dict):
        raise ValueError(f"must be a JSON object, not {shown(value)}")
    return json_text(value)


def tools(value: object) -> str:
    value = document(value)
    if not isinstance(value, list) or len(value) > MAX_TOOLS:
        raise ValueError(f"must be a list of at most {MAX_TOOLS} tools")
    names = list(map(_function_name, value))
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"has two functions named {twice[0]}")
    for name, tool in zip(names, value, strict=True):
        if not isinstance(tool["function"].get("parameters") or {}, dict):
            raise ValueError(f"the parameters of {name} must be a JSON Schema")
    return json_text(value, MAX_TOOLS_BYTES) if value else ""


def functions_of(tools: str) -> dict[str, dict[str, Any]]:
    return {tool["function"]["name"]: tool["function"] for tool in json.loads(tools or "[]")}


def tool_choice(value: object) -> ToolChoice:
    choice = document(value) if str(value).startswith("{") else value
    match choice:
        case "auto" | "none" | "required" as mode:
            return ToolChoice(mode)
        case {"type": "function"} as tool:
            return ToolChoice("named", (_function_name(tool),))
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*some]}}:
            return ToolChoice(mode if some else "none", tuple(map(_function_name, some[:MAX_TOOLS])))
    raise ValueError(f"must be auto, none, required, a function or allowed_tools, not {shown(value)}")


def _function_name(tool: object) -> str:
    match tool:
        case {"type": "function", "function": {"name": str(name)}} if re.fullmatch(TOOL_NAME, name):
            return name
    raise ValueError(f"a tool must be a function with a name of up to 128 letters, digits and _.:-, not {shown(tool)}")


def response_format(value: object) -> StructuredOutput | None:
    match document(value):
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return StructuredOutput("json", '{"type": "object"}')
        case {"type": "json_schema", "json_schema": dict(described)}:
            return StructuredOutput("json", json_object(described.get("schema") or {}))
    raise ValueError(f"must have the type text, json_object, or json_schema with a json_schema, not {shown(value)}")


def structured_outputs(value: object) -> StructuredOutput:
    fields = json.loads(json_object(value))
    given = {name: form for name, form in fields.items() if form is not None and form is not False}
    if other := sorted(given.keys() - {*_FORMS, *_WHITESPACE_HINTS}):
        raise ValueError(f"{shown(other[0])} is not supported")
    match [(name, given[name]) for name in _FORMS if name in given]:
        case [("json", schema)]:
            return StructuredOutput("json", json_object(schema))
        case [("json_object", True)]:
            return StructuredOutput("json", '{"type": "object"}')
        case [("regex" | "grammar" as kind, str(source))]:
            return StructuredOutput(kind, source)
        case [("choice", [_, *_] as choices)] if all(isinstance(each, str) for each in choices):
            return StructuredOutput("choice", json.dumps(choices))
    raise ValueError("must have exactly one of json, json_object, regex, choice (a list of strings) and grammar")
