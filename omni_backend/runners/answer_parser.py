"""Takes an answer apart as it is written: its reasoning, its text and its tool calls.

The parts depend on the whole text alone, and not on the pieces in which it came.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import regex

from omni_backend.messages import CallDelta
from omni_backend.runners.detokenizer import overlap

PROBE_ID = "probeid00"  # stands for a call's id in a CallFormat


@dataclass(frozen=True)
class CallFormat:
    """How a model writes calls: opening NAME middle ARGUMENTS (between NAME middle ARGUMENTS)* closing."""

    opening: str
    middle: str
    closing: str
    between: str | None = None  # None if an answer has one call at most

    @property
    def marked(self) -> bool:
        """Otherwise a call looks like any JSON, and counts only at the answer's start."""
        return bool(self.opening.lstrip("[ ")) and not self.opening.lstrip("[ ").startswith("{")

    def is_opened_by(self, token: str) -> bool:
        return self.opening.split()[:1] == [token]


class Parsed(NamedTuple):
    reasoning: str
    text: str
    calls: list[CallDelta]


class ThoughtParser:
    """An answer may start with a thought between two marks."""

    def __init__(self, opening: str, closing: str, opened: bool) -> None:
        """`opened` if the prompt has ended in the first mark."""
        self._opening, self._closing = opening, closing
        self._state = "starting" if opened else "undecided"
        self._held = ""

    def push(self, text: str, last: bool) -> tuple[str, str]:
        """What is now certain of the thought, and of the rest. The white space around a thought is dropped."""
        held, thought = self._held + text, ""
        if self._state == "undecided":
            if held.lstrip().startswith(self._opening):
                held, self._state = held.lstrip().removeprefix(self._opening), "starting"
            elif last or not self._opening.startswith(held.lstrip()):
                self._state = "answering"
        if self._state == "starting" and (held := held.lstrip()):
            self._state = "thinking"
        if self._state == "thinking":
            inside, closed, after = held.partition(self._closing)
            thought = inside[: len(inside) - (0 if closed or last else overlap(inside, self._closing))].rstrip()
            held, self._state = (after, "ended") if closed else (held[len(thought) :], "thinking")
        if self._state == "ended" and (held := held.lstrip()):
            self._state = "answering"
        rest, self._held = (held, "") if self._state == "answering" else ("", held)
        return thought, rest


def _loosely(text: str) -> str:
    """A pattern that allows any white space around the words and signs of `text`, and any id."""
    parts = (r"\w*" if part == PROBE_ID else re.escape(part) for part in re.findall(r"\w+|\S", text))
    return r"\s*" + "".join(rf"{part}\s*" for part in parts)


class CallParser:
    def __init__(self, form: CallFormat, names: Collection[str], several: bool) -> None:
        head = rf"({'|'.join(map(re.escape, names))}){_loosely(form.middle)}\{{"
        first = regex.compile(_loosely(form.opening) + head)
        self._find = first.search if form.marked else first.match
        self._later, self._closing = re.compile(rf"(?<![\w.:-]){head}"), re.compile(_loosely(form.closing))
        self._marked, self._several = form.marked, several
        self._held, self._only_text = "", False
        self._depth, self._quoted, self._escaped = 0, False, False  # in a call's arguments
        self.count = 0

    @property
    def satisfied(self) -> bool:
        """It has had the one call that was allowed."""
        return not self._several and self.count > 0 and not self._depth

    def push(self, text: str, last: bool) -> tuple[str, list[CallDelta]]:
        self._held, plain, deltas = self._held + text, "", []
        while self._held and not self.satisfied:
            name = ""
            if not self._depth:
                before, name = self._after_a_call(last) if self.count else self._before_any_call(last)
                plain += before
                if not name:
                    break
                self.count += 1
            deltas.append(CallDelta(self.count - 1, name, self._arguments()))
        return plain, deltas

    def _before_any_call(self, last: bool) -> tuple[str, str]:
        """The text that is certain, and the name of a call whose arguments are now held."""
        held, found = self._held, None if self._only_text else self._find(self._held, partial=not last)
        if found is None:
            self._held, self._only_text = "", not self._marked
            return held, ""
        self._held = held[found.start() if found.partial else found.end() - 1 :]
        return held[: found.start()], "" if found.partial else found[1]

    def _after_a_call(self, last: bool) -> tuple[str, str]:
        if found := self._later.search(self._held):
            self._held = self._held[found.end() - 1 :]
            return "", found[1]
        closed = self._closing.match(self._held) if last else None
        return self._held[closed.end() :] if closed else "", ""

    def _arguments(self) -> str:
        """As much of the JSON object as is held."""
        size = 0
        for character in self._held:
            size += 1
            if self._quoted:
                self._quoted = self._escaped or character != '"'
                self._escaped = not self._escaped and character == "\\"
            else:
                self._quoted = character == '"'
                self._depth += (character == "{") - (character == "}")
            if not self._depth:
                break
        arguments, self._held = self._held[:size], self._held[size:]
        return arguments


@dataclass(frozen=True)
class AnswerParser:
    thoughts: ThoughtParser | None
    calls: CallParser | None
    separates: bool  # else the client gets the whole answer as text, and only a voice is spared the thought

    def push(self, text: str, last: bool) -> Parsed:
        reasoning, text = self.thoughts.push(text, last) if self.thoughts else ("", text)
        return Parsed(reasoning, *(self.calls.push(text, last) if self.calls else (text, [])))
