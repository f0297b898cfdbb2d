"""Handles gpt-oss's chat format, harmony.

An answer is a series of messages, and each has a header that names its channel. The model reasons in the channel
`analysis`, and answers in `final`. A message whose header names a recipient is a tool call.
"""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from omni_backend.config.chat import Message
from omni_backend.text.call_format import CallFormat
from omni_backend.text.reasoning import ReasoningFormat, ReasoningParser
from omni_backend.text.stop_strings import overlap

MAX_HEADER_CHARACTERS = 512
_CHANNEL = "<|channel|>"
_MESSAGE = "<|message|>"
_END = "<|end|>"
_RECIPIENT = " to="

REASONING = ReasoningFormat(
    opening=f"{_CHANNEL}analysis{_MESSAGE}",
    closing=_END,
    gap="<|start|>assistant",
    answer_header=f"{_CHANNEL}final{_MESSAGE}",
    always_separated=True,
)
CALLS = CallFormat(
    opening=f"{_CHANNEL}commentary to=functions.",
    middle=f" <|constrain|>json{_MESSAGE}",
    closing="",
    end_token="<|call|>",
)


def is_harmony(template: str) -> bool:
    return _CHANNEL in template and _MESSAGE in template


def one_call_a_message(messages: Sequence[Message]) -> list[Message]:
    """Gives each tool call its own message, followed by its result.

    The template renders only a message's first call, and attributes each result to the call just before it.
    """
    rearranged = []
    position = 0
    while position < len(messages):
        message = messages[position]
        position += 1
        if len(message.tool_calls) < 2:
            rearranged.append(message)
            continue
        results = []
        while position < len(messages) and messages[position].role == "tool":
            results.append(messages[position])
            position += 1
        # The results may come in any order. If their ids do not tell, they are taken to be in the calls' order.
        order = {call.id: index for index, call in enumerate(message.tool_calls)}
        if all(result.tool_call_id in order for result in results):
            results.sort(key=lambda result: order[result.tool_call_id])
        for index, call in enumerate(message.tool_calls):
            rearranged.append(replace(message if index == 0 else Message(message.role, ""), tool_calls=(call,)))
            rearranged += results[index : index + 1]
        rearranged += results[len(message.tool_calls) :]
    return rearranged


class HarmonyParser(ReasoningParser):
    """Splits an answer into its reasoning and the rest.

    A call's header has several spellings. In the rest it always has that of CALLS, which a `CallParser` then reads.
    """

    def __init__(self) -> None:
        self.held = ""
        self._state = "header"
        self._is_first_header = True
        self._has_reasoned = False
        self._reasoning_gap = ""

    @property
    def thinking(self) -> bool:
        return self._state != "answer"

    def push(self, text: str, last: bool) -> tuple[str, str]:
        self.held += text
        reasoning = ""
        rest = ""
        while self.held:
            before = (self._state, len(self.held))
            if self._state == "header":
                rest += self._read_header(last)
            elif self._state == "answer":
                rest += self._read_body(last)
            elif body := self._read_body(last):
                reasoning += self._reasoning_gap + body
                self._reasoning_gap = ""
                self._has_reasoned = True
            if before == (self._state, len(self.held)):
                break
        return reasoning, rest

    def _read_header(self, last: bool) -> str:
        """Returns the opening of a call if the header names a recipient."""
        if self._lacks_header(last):
            self._state = "answer"
            return ""
        header, ended, body = self.held.partition(_MESSAGE)
        if not ended:
            return ""
        self.held = body
        self._is_first_header = False
        recipient = re.search(r"to=(?:functions\.)?([^\s<]+)", header)
        if recipient:
            self._state = "answer"
            return CALLS.opening + recipient[1] + CALLS.middle
        self._state = "reasoning" if f"{_CHANNEL}analysis" in header else "answer"
        self._reasoning_gap = "\n" if self._has_reasoned else ""
        return ""

    def _lacks_header(self, last: bool) -> bool:
        """Tells whether the model has left the format. What it writes is then returned as the answer's text."""
        longest = MAX_HEADER_CHARACTERS + len(_MESSAGE)
        if len(self.held) >= longest and _MESSAGE not in self.held[:longest]:
            return True
        starts = (_CHANNEL, _RECIPIENT)
        if not self._is_first_header or self.held.startswith(starts):
            return False
        return last or not any(start.startswith(self.held) for start in starts)

    def _read_body(self, last: bool) -> str:
        body, ended, after = self.held.partition(_END)
        if ended:
            self.held = after
            self._state = "header"
            self._is_first_header = False
            return body
        size = len(body) if last else len(body) - overlap(body, _END)
        self.held = body[size:]
        return body[:size]
