"""Finds the tool calls in a text as it is generated. The result does not depend on how the text was split up."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import regex

from omni_backend.config.structured import TOOL_NAME
from omni_backend.messages import CallDelta
from omni_backend.text.arguments import reader_for
from omni_backend.text.arguments.base import ArgumentReader
from omni_backend.text.call_format import PROBE_ID, CallFormat, LiteralArguments, TaggedArguments
from omni_backend.text.signature import Signature

_NAME_KEY = r'\{\s*"name"\s*:\s*"'
_ID_OR_TYPE = r'"(?:id|type)"\s*:\s*"[^"]*"\s*'
_OBJECT_END = rf"\s*(?:,\s*{_ID_OR_TYPE})*\}}"
_JSON_OBJECT = r'(?P<object>\{(?:[^{}"]++|"(?:[^"\\]++|\\.)*+"|(?&object))*+\})'


def _loosely(text: str) -> str:
    """Returns a pattern that allows any white space around the words and signs of `text`, and any id or index."""
    wildcards = {PROBE_ID: r"\w*", "0": r"\d+"}
    parts = (wildcards.get(part, re.escape(part)) for part in re.findall(r"\w+|\S", text))
    return r"\s*" + "".join(rf"{part}\s*" for part in parts)


def _arguments_start(call_format: CallFormat) -> str:
    """Returns the pattern for what follows a call's `middle`. A JSON object is accepted in every format."""
    arguments = call_format.arguments
    if isinstance(arguments, TaggedArguments):
        return r"(?:\{|(?=<))"
    if isinstance(arguments, LiteralArguments) and not arguments.in_braces:
        return r"(?:\{|(?=\)|[\w-]+\s*=))"
    return r"\{"


class CallSyntax:
    """Holds the patterns that read calls of the given functions, also where a model departs from its template.

    `start` finds where a call may begin. From there, `head` matches the function's `name`, and either all of the
    `arguments` or only the text up to the first of them. `end` matches from the arguments' end to the `next` character
    after the call.
    """

    def __init__(self, call_format: CallFormat, functions: Mapping[str, Signature]) -> None:
        self.call_format = call_format
        self.marked = call_format.marked
        self.functions = functions
        name = f"(?P<name>{TOOL_NAME})"  # a pattern of all the names would be slow to compile, for each request
        before_object = re.fullmatch(rf"(.*){_NAME_KEY}", call_format.opening, re.S)
        arguments_key = re.fullmatch(r'"\s*,\s*"(\w+)"\s*:\s*', call_format.middle)
        if before_object and arguments_key:
            self.opening = before_object[1]
            start = _loosely(self.opening) + r"\{"
            head = self._object_head(name, arguments_key[1])
            closing = _OBJECT_END + _loosely(call_format.closing.partition("}")[2])
            separator = re.sub(rf"{_NAME_KEY}$", "", (call_format.between or "").partition("}")[2])
            between = _OBJECT_END + _loosely(separator)
        else:
            self.opening = call_format.opening
            start = _loosely(call_format.opening)
            head = name + _loosely(call_format.middle) + _arguments_start(call_format)
            closing = _loosely(call_format.closing)
            between = _loosely(call_format.between or "")
        if not call_format.marked:
            closing += r"[,;]?+\s*"
        ends = closing if call_format.between is None else f"{closing}|(?P<between>{between})"
        self.start = regex.compile(start)
        self.head = regex.compile(f"{start}(?:{head})", regex.S)
        self.end = regex.compile(rf"(?:{ends})(?P<next>\S)")
        self.broken_end = regex.compile(rf"(?:{_OBJECT_END})?\s*")

    def _object_head(self, name: str, own_key: str) -> str:
        """Returns the pattern for a call that is a JSON object, whose keys may come in any order."""
        others = rf"\s*(?:{_ID_OR_TYPE},\s*)*"
        name_member = rf'{others}"name"\s*:\s*"{name}"'
        arguments_key = rf'{others}"(?:{own_key}|arguments|parameters)"\s*:\s*'
        heads = [
            rf"{name_member}\s*,{arguments_key}\{{",
            rf"{arguments_key}(?P<arguments>{_JSON_OBJECT})\s*,{name_member}",
        ]
        if self.marked:
            heads.append(rf"{name_member}(?P<arguments>)\s*(?=\}})")
        return "|".join(heads)


class CallParser:
    def __init__(self, syntax: CallSyntax, *, several: bool = True, after_text: bool = True) -> None:
        """Starts a parser. Unless `after_text` is set and calls have a tag, the first call must start the text."""
        self.syntax = syntax
        self.several = several
        self._after_text = after_text and syntax.marked
        self._only_text = False
        self._awaits_end = False  # a call has begun, and its end has not been read
        self._reader: ArgumentReader | None = None  # of the last call's arguments
        self.held = ""  # the end of the text, which is not parsed yet
        self.count = 0

    @property
    def in_arguments(self) -> bool:
        return self._reader is not None and not self._reader.done

    @property
    def satisfied(self) -> bool:
        """Tells whether only one call is allowed, and that call is complete."""
        return not self.several and self.count > 0 and not self.in_arguments

    def push(self, text: str, last: bool) -> Iterator[str | CallDelta]:
        """Yields the text and the parts of calls that have become certain, in their order."""
        self.held += text
        while self.held and not self.satisfied:
            if self._reader and self.in_arguments:
                size, arguments = self._reader.read(self.held)
                self._take(size)
                if arguments:
                    yield CallDelta(self.count - 1, "", arguments)
                elif not size:
                    return
            elif self._awaits_end:
                if not self._take_end(last):
                    return
            else:
                start, head = self._find_head(last)
                if start:
                    yield self._take(start)
                if head is None:
                    return
                yield self._begin_call(head)

    def _take(self, size: int) -> str:
        taken = self.held[:size]
        self.held = self.held[size:]
        return taken

    def _find_head(self, last: bool) -> tuple[int, Any]:
        """Returns how much of what is held is plain text, and the match of a call's head if that comes next."""
        anywhere = self._after_text or self.count > 0
        position = 0
        while not self._only_text:
            start = self.syntax.start.search(self.held, position, partial=not last)
            if start is None:
                break
            position = start.start() if anywhere else 0
            head = self.syntax.head.match(self.held, position, partial=not last)
            if head is not None and head.partial:
                return position, None
            if head is not None and head["name"] in self.syntax.functions:
                return position, head
            self._only_text = not anywhere
            position += 1
        return len(self.held), None

    def _begin_call(self, head: Any) -> CallDelta:
        self._take(len(head[0]))
        self.count += 1
        self._awaits_end = True
        whole = head.groupdict().get("arguments")
        if whole is not None:
            return CallDelta(self.count - 1, head["name"], whole or "{}")
        signature = self.syntax.functions[head["name"]]
        self._reader = reader_for(self.syntax.call_format, signature, opened_by_brace=head[0].endswith("{"))
        return CallDelta(self.count - 1, head["name"], "{")

    def _take_end(self, last: bool) -> bool:
        """Drops what closes a call, and tells whether anything certainly follows it."""
        end = self.syntax.end.match(self.held, partial=True)
        if end is None:
            self._take(self.syntax.broken_end.match(self.held).end())
        elif end.partial:
            if last:
                self.held = ""
            return False
        else:
            self._take(end.start("next"))
            if end.groupdict().get("between"):  # the next call of a list is then read like the first
                self.held = self.syntax.opening + self.held
        self._awaits_end = False
        return True
