"""Turns Triton's results into the events of /v1/responses. The last event holds the whole response."""

import secrets
import time
from collections.abc import Iterator, Mapping
from itertools import count

from omni_backend.gateway.errors import REFUSED_BY_GATE, ApiError
from omni_backend.gateway.fields import Json
from omni_backend.gateway.further_outputs import outputs_field
from omni_backend.gateway.generation import UsageTracker, chat_logprobs
from omni_backend.gateway.response_tools import CustomTool, OfferedTool, input_of
from omni_client import Result

_PART_TYPES = {"reasoning": "reasoning_text", "message": "output_text"}  # by the type of the output item


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(10)}"


class ResponseEvents:
    """Builds one response item by item, and yields the events that report each change.

    An event refers to the response's own dictionaries, so it must be serialized before the next event is requested.
    """

    def __init__(self, model: str, echoed: Json, top_logprobs: int, tools: Mapping[str, OfferedTool]) -> None:
        self._tracker = UsageTracker("resp", model)
        self._top_logprobs = top_logprobs
        self._tools = tools
        self._sequence_numbers = count()
        # A custom tool's input can be parsed only once its call's arguments are complete, so they are collected here.
        self._custom_arguments: list[str] = []
        self._output: list[Json] = []
        self._response = {
            "id": new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            **echoed,
            "status": "in_progress",
            "output": self._output,
            "error": None,
        }
        self._open_item: Json | None = None
        self._reasoning_tokens = 0
        self.started = False

    def add(self, result: Result) -> Iterator[Json]:
        """Adds one of Triton's results to the response, and yields the events for it."""
        self._tracker.count(result)
        if not self.started:
            self.started = True
            yield self._event("created", response=self._response)
            yield self._event("in_progress", response=self._response)
        calls = result.tool_calls[0] if result.tool_calls else []
        for call in calls:
            if "id" not in call:  # this continues the open call, so it comes before any text in the same result
                yield from self._add_call(call)
        if result.reasonings and result.reasonings[0]:
            if not (result.text or result.tool_calls):
                self._reasoning_tokens += result.num_output_tokens[0]
            yield from self._add_text("reasoning", result.reasonings[0], [])
        is_only_reasoning = result.reasonings and not result.text
        logprobs = [] if is_only_reasoning else chat_logprobs(result, 0, self._top_logprobs)
        if result.text or (logprobs and self._is_open("message")):
            yield from self._add_text("message", result.text, logprobs)
        for call in calls:
            if "id" in call:
                yield from self._add_call(call)
        if result.stats is not None:
            yield from self._finish(result)

    def fail(self, error: ApiError) -> Json:
        code = "invalid_prompt" if error.code == REFUSED_BY_GATE else "server_error"  # This route has its own codes.
        self._response |= {"status": "failed", "error": {"code": code, "message": str(error)}}
        return self._event("failed", response=self._response)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._sequence_numbers), **fields}

    def _item_event(self, kind: str, **fields: object) -> Json:
        """Returns an event about the last output item."""
        location = {"item_id": self._output[-1]["id"], "output_index": len(self._output) - 1}
        if "content" in self._output[-1]:
            location["content_index"] = 0
        return self._event(kind, **location, **fields)

    def _is_open(self, item_type: str) -> bool:
        return self._open_item is not None and self._open_item["type"] == item_type

    def _begin_item(self, item: Json) -> Iterator[Json]:
        yield from self._end_item("completed")
        self._open_item = item | {"status": "in_progress"}
        self._output.append(self._open_item)
        yield self._event("output_item.added", output_index=len(self._output) - 1, item=self._open_item)

    def _begin_text_item(self, item_type: str) -> Iterator[Json]:
        part: Json = {"type": _PART_TYPES[item_type], "text": ""}
        item: Json
        if item_type == "message":
            item = {"id": new_id("msg"), "role": "assistant"}
            part |= {"annotations": [], "logprobs": []}
        else:
            item = {"id": new_id("rs"), "summary": []}
        yield from self._begin_item(item | {"type": item_type, "content": []})
        self._output[-1]["content"].append(part)
        yield self._item_event("content_part.added", part=part)

    def _add_text(self, item_type: str, text: str, logprobs: list[Json]) -> Iterator[Json]:
        """Appends text to the open message or reasoning item, which it begins if there is none of that type."""
        if not self._is_open(item_type):
            yield from self._begin_text_item(item_type)
        (part,) = self._output[-1]["content"]
        part["text"] += text
        if item_type == "message":
            part["logprobs"].extend(logprobs)
            yield self._item_event("output_text.delta", delta=text, logprobs=logprobs)
        else:
            yield self._item_event("reasoning_text.delta", delta=text)

    def _add_call(self, call: Json) -> Iterator[Json]:
        """Adds a tool call's delta. A delta with an id begins a new call."""
        if "id" in call:
            tool = self._tools[call["function"]["name"]]
            yield from self._begin_item(self._call_item(call["id"], tool))
        item = self._output[-1]
        arguments = call["function"]["arguments"]
        if item["type"] == "custom_tool_call":
            self._custom_arguments.append(arguments)
        else:
            item["arguments"] += arguments
            yield self._item_event("function_call_arguments.delta", delta=arguments)

    def _call_item(self, call_id: str, offered: OfferedTool) -> Json:
        item = {"call_id": call_id, "name": offered.tool.name}
        if offered.namespace:
            item["namespace"] = offered.namespace.name
        if isinstance(offered.tool, CustomTool):
            return item | {"id": new_id("ctc"), "type": "custom_tool_call", "input": ""}
        return item | {"id": new_id("fc"), "type": "function_call", "arguments": ""}

    def _end_item(self, status: str) -> Iterator[Json]:
        item = self._open_item
        if item is None:
            return
        self._open_item = None
        item["status"] = status
        if item["type"] == "function_call":
            yield self._item_event("function_call_arguments.done", name=item["name"], arguments=item["arguments"])
        elif item["type"] == "custom_tool_call":
            item["input"] = input_of("".join(self._custom_arguments))
            self._custom_arguments.clear()
            yield self._item_event("custom_tool_call_input.delta", delta=item["input"])
            yield self._item_event("custom_tool_call_input.done", input=item["input"])
        else:
            (part,) = item["content"]
            fields = {key: part[key] for key in ("text", "logprobs") if key in part}
            yield self._item_event(f"{part['type']}.done", **fields)
            yield self._item_event("content_part.done", part=part)
        yield self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _finish(self, result: Result) -> Iterator[Json]:
        status = "incomplete" if result.finish_reasons[0] == "length" else "completed"
        if not self._output:
            yield from self._add_text("message", "", [])
        yield from self._end_item(status)
        usage = {
            "input_tokens": self._tracker.prompt_tokens,
            "output_tokens": self._tracker.completion_tokens,
            "total_tokens": self._tracker.total_tokens,
            "input_tokens_details": {"cached_tokens": self._tracker.cached_tokens, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
        }
        details = {"reason": "max_output_tokens"} if status == "incomplete" else None
        self._response |= {"status": status, "incomplete_details": details, "usage": usage, "stats": result.stats}
        self._response |= outputs_field(result)
        yield self._event(status, response=self._response)
