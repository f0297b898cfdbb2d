"""Splits an answer, as it is generated, into its reasoning (the "thought"), its text and its tool calls.

The result depends only on the whole text, and not on how the text was split into deltas.
"""

from typing import NamedTuple

from omni_backend.messages import CallDelta
from omni_backend.text.call_parser import CallParser
from omni_backend.text.reasoning import ReasoningParser
from omni_backend.text.stop_strings import StopStrings


class Parsed(NamedTuple):
    reasoning: str
    text: str
    calls: list[CallDelta]
    shown: str  # the client's text, which includes the thought unless the parser `separates` it


class CallsInThought:
    """Holds back tool calls at the end of a thought. If more reasoning follows a call, the call was only a draft."""

    def __init__(self, parser: CallParser) -> None:
        self._parser = parser
        self._text = ""
        self._deltas: list[CallDelta] = []

    def push(self, thought: str, last: bool) -> str:
        """Returns the text that is certain to be reasoning."""
        self._text += thought
        reasoning = ""
        for piece in self._parser.push(thought, last):
            if isinstance(piece, CallDelta):
                self._deltas.append(piece)
            else:
                reasoning += self.take_as_text(keep=len(self._parser.held))
        if last and self._parser.in_arguments:
            reasoning += self.take_as_text()
        return reasoning

    def take_as_text(self, keep: int = 0) -> str:
        size = len(self._text) - keep
        text = self._text[:size]
        self._text = self._text[size:]
        self._deltas = []
        return text

    def take_as_calls(self) -> list[CallDelta]:
        """Returns the calls, numbered from 0."""
        return [CallDelta(delta.index - self._deltas[0].index, delta.name, delta.arguments) for delta in self._deltas]


class AnswerParser:
    """Separates the parts, and applies the stop strings to the text alone.

    The calls that end a thought count as the answer's, unless the answer goes on to make calls of its own.
    """

    def __init__(
        self,
        thoughts: ReasoningParser | None,
        calls: CallParser | None,
        stop: StopStrings,
        *,
        separates: bool = True,
        calls_in_thought: bool = True,
    ) -> None:
        """If `separates` is False, the client's text includes the thought. Synthesized speech never does."""
        self.separates = separates
        self._thoughts = thoughts
        self._calls = calls
        self._stop = stop
        self._in_thought = None
        if thoughts and calls and calls_in_thought:
            self._in_thought = CallsInThought(CallParser(calls.syntax))
        self._unshown = ""
        self._has_calls = False

    @property
    def in_text(self) -> bool:
        """Tells whether the next token is outside the thought and outside any call's arguments."""
        return not (self._thinking or self._in_arguments)

    def note_first_token(self, token: int) -> None:
        if self._thoughts:
            self._thoughts.note_first_token(token)

    def push(self, text: str, last: bool, may_stop: bool = True) -> Parsed:
        reasoning, rest = self._thoughts.push(text, last) if self._thoughts else ("", text)
        if self._in_thought:
            reasoning = self._in_thought.push(reasoning, last or not self._thinking)
        plain, deltas = self._text_and_calls(rest, last, may_stop)
        if self._in_thought and deltas:
            reasoning += self._in_thought.take_as_text()
        elif self._in_thought and self._calls and (last or self._stop.stopped):
            deltas = self._in_thought.take_as_calls()
            if not self._calls.several:
                deltas = [delta for delta in deltas if delta.index == 0]
        if deltas:
            self._has_calls = True
        shown = plain if self.separates else self._with_thought(text, last)
        return Parsed(reasoning, plain, deltas, shown)

    def finish_reason(self, token_reason: str | None) -> str | None:
        """Returns why the answer has ended, if it has, given the reason that its tokens alone would give."""
        if self._calls and self._calls.satisfied:
            return "tool_calls"
        if token_reason != "stop" and not self._stop.stopped:
            return token_reason
        if self._in_arguments:  # clients run a call unless its answer is reported as cut short
            return "length"
        return "tool_calls" if self._has_calls else "stop"

    @property
    def _thinking(self) -> bool:
        return self._thoughts is not None and self._thoughts.thinking

    @property
    def _in_arguments(self) -> bool:
        return self._calls is not None and self._calls.in_arguments

    def _text_and_calls(self, text: str, last: bool, may_stop: bool) -> tuple[str, list[CallDelta]]:
        plain = ""
        deltas = []
        pieces = self._calls.push(text, last) if self._calls else [text]
        for piece in pieces:
            if isinstance(piece, CallDelta):
                plain += self._stop.push("", last=True, may_stop=False)  # no stop string reaches across a call
                deltas.append(piece)
                continue
            plain += self._stop.push(piece, last=False, may_stop=may_stop)
            if self._stop.stopped:
                return plain, deltas
        if last:
            plain += self._stop.push("", last=True, may_stop=False)
        return plain, deltas

    def _with_thought(self, text: str, last: bool) -> str:
        """Returns the text as it was written, without the end that is or may become a stop string."""
        self._unshown += text
        size = len(self._unshown) - len(self._stop.held)
        if self._thoughts and not last:
            size -= len(self._thoughts.held)
        shown = self._unshown[:size]
        self._unshown = self._unshown[size:]
        return shown
