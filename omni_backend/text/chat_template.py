"""Renders a chat with a model's template, and infers the model's reasoning tags and tool call format from it."""

import hashlib
import inspect
import json
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from omni_backend.config.chat import Message, ToolCall
from omni_backend.config.params import TextParams
from omni_backend.config.structured import functions_of
from omni_backend.errors import StartError, invalid, shown, warn
from omni_backend.text import harmony
from omni_backend.text.call_format import PROBE_ID, PROBE_NAME, CallFormat, infer_call_format
from omni_backend.text.control_tokens import ControlTokens
from omni_backend.text.reasoning import TAG_FORMATS, ReasoningFormat

Json = dict[str, Any]

MAX_TEMPLATE_BYTES = 1 << 20
# Messages of these roles may contain control tokens. In messages of any other role, control tokens are escaped.
TRUSTED_ROLES = ("system", "developer", "assistant")
# The tool call format and the system prompt for a template without tool support.
STANDARD_FORMAT = CallFormat('{"name": "', '", "arguments": ', "}")
STANDARD_PROMPT = """You can call these functions:
{}
Answer with one call, as {{"name": ..., "arguments": {{...}}}}."""
_QUESTION = {"role": "user", "content": "Hello"}
# Some templates fail on a function that lacks these optional fields.
_FUNCTION_DEFAULTS = {"description": "", "parameters": {"type": "object", "properties": {}}}
_BARE_FUNCTION = {"name": "listed_tool"}
_PROBE_FUNCTION = _BARE_FUNCTION | _FUNCTION_DEFAULTS | {"description": "Any"}


def read_template(path: str) -> str:
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_TEMPLATE_BYTES + 1)
        if len(content) > MAX_TEMPLATE_BYTES:
            raise ValueError(f"it is larger than {MAX_TEMPLATE_BYTES} bytes")
        return content.decode("utf-8-sig").replace("\r\n", "\n")
    except (OSError, ValueError) as error:
        raise StartError(f"chat_template: cannot read {path}: {error}") from None


class ChatTemplate:
    def __init__(self, tokenizer: Any, control_tokens: ControlTokens, takes_parts: bool = False) -> None:
        """Wraps a tokenizer's template. With `takes_parts`, a message's content is a list of text and images."""
        self._tokenizer = tokenizer
        self._control_tokens = control_tokens
        self._takes_parts = takes_parts

    @cached_property
    def reasoning_format(self) -> ReasoningFormat | None:
        if self._is_harmony:
            return harmony.REASONING
        known = [*self._tokenizer.get_added_vocab(), str(self._tokenizer.chat_template)]
        return next((tags for tags in TAG_FORMATS if any(tags.closing in text for text in known)), None)

    @cached_property
    def own_format(self) -> CallFormat | None:
        """Returns the template's tool call format. It has none if it leaves tools out, or if we cannot parse it."""
        plain = self._probe({"content": "plain_answer"})
        if "listed_tool" not in plain:
            return None
        if self._is_harmony:
            return harmony.CALLS
        head, _, tail = plain.partition("plain_answer")
        return infer_call_format(head, tail, self._probe_calls, self._tokenizer.get_added_vocab())

    def call_format(self, params: TextParams) -> CallFormat | None:
        """Returns the format of this request's tool calls, or None if it may call no tool."""
        if not params.tools or params.tool_choice.mode == "none":
            return None
        return self.own_format or (STANDARD_FORMAT if params.tool_choice.demands else None)

    def render(
        self, messages: Sequence[Message], params: TextParams, mark_media: Callable[[Message], Message] | None = None
    ) -> str:
        """Returns the prompt, with all that users and tools wrote escaped.

        `mark_media` writes the placeholders of a message's images and audio into its text.
        """
        if not self._tokenizer.chat_template:
            raise invalid("messages", "this model has no chat template; use text_input, or set chat_template")
        messages = [self._escaped(message) for message in messages]
        if mark_media:
            messages = [mark_media(message) for message in messages]
        tools = None
        if not self.own_format:
            messages = self._with_tools_as_text(messages, params)
        elif self.call_format(params):
            tools = self._tools(params)
        if self._is_harmony:
            messages = harmony.one_call_a_message(messages)
        try:
            return self._apply(
                [self._as_json(message) for message in messages],
                tools=tools,
                add_generation_prompt=params.add_generation_prompt and not params.continue_final_message,
                continue_final_message=params.continue_final_message,
                **self._variables(params),
            )
        except Exception as error:  # a Jinja template can raise any exception
            raise invalid("messages", f"the model's chat template refuses them: {shown(str(error))}") from None

    def check(self) -> None:
        try:
            self._apply([self._as_json(Message("user", "Hello"))])
        except Exception as error:
            raise StartError(f"chat_template: it fails on a plain chat: {error}") from None

    def _apply(self, messages: list[Json], **options: Any) -> str:
        return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **options))

    @cached_property
    def _is_harmony(self) -> bool:
        return harmony.is_harmony(str(self._tokenizer.chat_template))

    @cached_property
    def _takes_bare_functions(self) -> bool:
        return bool(self._probe({"content": "plain_answer"}, _BARE_FUNCTION))

    def _tools(self, params: TextParams) -> list[Json]:
        tools = self._control_tokens.escape_json(json.loads(params.tools))
        if not self._takes_bare_functions:
            for tool in tools:
                function = tool["function"]
                function |= {name: value for name, value in _FUNCTION_DEFAULTS.items() if not function.get(name)}
        return tools

    def _escaped(self, message: Message) -> Message:
        escape = self._control_tokens.escape
        calls = [replace(call, name=escape(call.name), arguments=escape(call.arguments)) for call in message.tool_calls]
        message = replace(message, tool_calls=tuple(calls))
        if message.role in TRUSTED_ROLES:
            return message
        content, places = self._control_tokens.escape_with_positions(message.content, message.places)
        return replace(
            message,
            role=escape(message.role),
            content=content,
            places=places,
            reasoning_content=escape(message.reasoning_content),
        )

    def _with_tools_as_text(self, messages: Sequence[Message], params: TextParams) -> list[Message]:
        """Rewrites a chat for a template without tool support. If a call is required, adds STANDARD_PROMPT."""
        if params.tools and params.tool_choice.mode == "auto":
            warn("tools", "this model's chat template knows none, so it calls one only if tool_choice demands it")
        plain = _with_results_as_text(messages)
        if not self.call_format(params):
            return plain
        functions = functions_of(params.tools)
        lines = []
        for name in params.tool_choice.names or functions:
            function = self._control_tokens.escape_json(functions[name])
            lines.append(json.dumps(function, ensure_ascii=False))
        system_prompt = STANDARD_PROMPT.format("\n".join(lines))
        if plain and plain[0].role == "system" and not plain[0].visuals():
            system_prompt = f"{plain.pop(0).content}\n\n{system_prompt}"
        return [Message("system", system_prompt), *plain]

    def _variables(self, params: TextParams) -> Json:
        used = {}
        for name, value in json.loads(params.chat_template_kwargs).items():
            if name in self._settable:
                used[name] = self._control_tokens.escape_json(value)
            else:
                warn("chat_template_kwargs", f"the model's chat template takes no {shown(name)}")
        return used

    @cached_property
    def _settable(self) -> set[str]:
        """Lists the variables that a request may set: those that the template reads, except transformers' own."""
        own = {*inspect.signature(self._tokenizer.apply_chat_template).parameters, "messages", "conversations"}
        return set(re.findall(r"\w+", str(self._tokenizer.chat_template))) - own

    def _as_json(self, message: Message) -> Json:
        found: Json = {"role": message.role, "content": _parts(message) if self._takes_parts else message.content}
        if message.reasoning_content:
            found["reasoning_content"] = message.reasoning_content
        if message.reasoning_content and self._is_harmony and not message.content:  # it refuses a message with both
            found["thinking"] = message.reasoning_content
        if message.tool_calls:
            found["tool_calls"] = [self._call_as_json(call) for call in message.tool_calls]
        if message.tool_call_id:
            found["tool_call_id"] = _nine_character_id(message.tool_call_id)
        return found

    def _call_as_json(self, call: ToolCall) -> Json:
        # JSON escapes can hide a control token, so the arguments are escaped again after parsing.
        arguments = self._control_tokens.escape_json(_parsed(call.arguments))
        return _call(call.id, call.name, arguments)

    def _probe(self, answer: Json, function: Json = _PROBE_FUNCTION) -> str:
        """Renders a chat that ends in the given answer. Returns "" if the template refuses it."""
        messages = [dict(_QUESTION), {"role": "assistant", "content": ""} | answer]
        if self._takes_parts:
            for message in messages:
                message["content"] = [_text_part(message["content"])] if message["content"] else []
        try:
            return self._apply(messages, tools=[{"type": "function", "function": function}])
        except Exception:
            return ""

    def _probe_calls(self, count: int, arguments: dict[str, object]) -> str:
        call = _call("", PROBE_NAME, arguments) | {"id": PROBE_ID}
        return self._probe({"tool_calls": [call] * count})


def _call(call_id: str, name: str, arguments: object) -> Json:
    return {"id": _nine_character_id(call_id), "type": "function", "function": {"name": name, "arguments": arguments}}


def _nine_character_id(call_id: str) -> str:
    """Returns an id of nine letters and digits, since Mistral's templates refuse any other."""
    return call_id if re.fullmatch("[A-Za-z0-9]{9}", call_id) else hashlib.sha256(call_id.encode()).hexdigest()[:9]


def _parsed(arguments: str) -> object:
    try:
        return json.loads(arguments or "{}")
    except (ValueError, RecursionError):  # a call that was cut short
        return arguments


def _text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def _parts(message: Message) -> list[Json]:
    """Splits a message's text at its images and videos."""
    parts = []
    done = 0
    for kind, _, position in message.visuals():
        if position > done:
            parts.append(_text_part(message.content[done:position]))
        parts.append({"type": kind})
        done = position
    if done < len(message.content) or not parts:
        parts.append(_text_part(message.content[done:]))
    return parts


def _with_results_as_text(messages: Sequence[Message]) -> list[Message]:
    """Puts each tool call and its result into a user's message.

    If earlier calls appeared as assistant messages, the model would imitate them, and call a tool instead of answering.
    """
    calls = {call.id: call for message in messages for call in message.tool_calls}
    plain: list[Message] = []
    for message in messages:
        if message.role == "tool":
            plain.append(replace(message, content=_result_as_text(message, calls.get(message.tool_call_id))))
        elif message.content or not message.tool_calls:
            plain.append(replace(message, tool_calls=()))
    turns: list[list[Message]] = []
    for message in plain:
        if message.role == "tool" and turns and turns[-1][0].role in ("user", "tool"):
            turns[-1].append(message)
        else:
            turns.append([message])
    return [_as_one_message(turn) for turn in turns]


def _result_as_text(result: Message, call: ToolCall | None) -> str:
    called = f"{call.name}({call.arguments})" if call else "call"
    return f"The function {called} returned: {result.content}"


def _as_one_message(turn: Sequence[Message]) -> Message:
    """Joins a user's message and the results after it. The images and videos of results go before the text."""
    first = turn[0]
    if turn[-1].role != "tool":
        return first
    content = "\n".join(message.content for message in turn if message.content)
    images = tuple(image for message in turn for image in message.images)
    videos = tuple(video for message in turn for video in message.videos)
    if first.role == "user" and (images, videos) == (first.images, first.videos):
        return replace(first, content=content)
    return Message("user", content, images, videos=videos)
