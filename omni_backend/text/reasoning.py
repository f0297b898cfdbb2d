"""Describes how models mark their reasoning (the "thought"), and splits it from the answer as it is generated."""

from typing import NamedTuple

from omni_backend.text.stop_strings import overlap


class ReasoningFormat(NamedTuple):
    """Describes an answer with reasoning: opening THOUGHT closing gap answer_header TEXT."""

    opening: str  # In a request's format, this is empty if the prompt already ends in it.
    closing: str
    gap: str = "\n\n"  # what a grammar puts between the thought and the text or the tool calls
    answer_header: str = ""  # comes before the text, also if there is no thought
    always_separated: bool = False  # the markers decode to nothing, so a client could not find the thought's end

    @property
    def markup(self) -> list[str]:
        return [self.opening, self.closing, self.gap, self.answer_header]


# A model has the first of these whose closing tag is in its tokenizer or its chat template.
TAG_FORMATS = (
    ReasoningFormat("<think>", "</think>"),
    ReasoningFormat("[THINK]", "[/THINK]"),  # Mistral
    ReasoningFormat("<seed:think>", "</seed:think>"),
    ReasoningFormat("<|channel>thought", "<channel|>", gap="", always_separated=True),  # Gemma 4
)


class ReasoningParser:
    """The interface of the parsers that split reasoning from the rest of an answer."""

    held: str  # the end of the text, which is not parsed yet

    @property
    def thinking(self) -> bool:
        raise NotImplementedError

    def note_first_token(self, token: int) -> None:
        """Is called with the answer's first token, before its text is pushed."""

    def push(self, text: str, last: bool) -> tuple[str, str]:
        """Returns the new reasoning, and the new text of the rest."""
        raise NotImplementedError


class ThoughtParser(ReasoningParser):
    """Splits off the reasoning with which an answer may start, between tags such as <think> and </think>."""

    def __init__(self, tags: ReasoningFormat, *, before_form: bool = False, opening_id: int | None = None) -> None:
        """`before_form` says that a structured output follows the thought.

        Such output may start with white space, so only the format's gap is then dropped after the closing tag. It may
        also start with the opening tag's characters, so with `opening_id` only that token opens a thought.
        """
        self._opening = tags.opening
        self._closing = tags.closing
        self._gap = tags.gap
        self._before_form = before_form
        self._opening_id = opening_id
        self._state = "undecided" if tags.opening else "starting"
        self.held = ""

    @property
    def thinking(self) -> bool:
        return self._state in ("starting", "thinking")

    def note_first_token(self, token: int) -> None:
        if self._opening_id not in (None, token):
            self._state = "answering"

    def push(self, text: str, last: bool) -> tuple[str, str]:
        """Returns the new reasoning and the new answer text.

        Text that may be the start of a tag is held back, and the white space around a thought is dropped.
        """
        self.held += text
        thought = ""
        if self._state == "undecided":
            self._look_for_opening(last)
        if self._state == "starting":
            self._skip_space(then="thinking")
        if self._state == "thinking":
            thought = self._take_thought(last)
        if self._state == "ended":
            self._skip_gap(last)
        if self._state != "answering":
            return thought, ""
        rest = self.held
        self.held = ""
        return thought, rest

    def _look_for_opening(self, last: bool) -> None:
        start = self.held.lstrip()
        if start.startswith(self._opening):
            self.held = start.removeprefix(self._opening)
            self._state = "starting"
        elif last or not self._opening.startswith(start):
            self._state = "answering"

    def _skip_space(self, then: str) -> None:
        self.held = self.held.lstrip()
        if self.held:
            self._state = then

    def _take_thought(self, last: bool) -> str:
        inside, closed, after = self.held.partition(self._closing)
        if closed:
            self.held = after
            self._state = "ended"
            return inside.rstrip()
        uncertain = 0 if last else overlap(inside, self._closing)
        thought = inside[: len(inside) - uncertain].rstrip()
        self.held = inside[len(thought) :]
        return thought

    def _skip_gap(self, last: bool) -> None:
        if not self._before_form:
            self._skip_space(then="answering")
        elif last or len(self.held) >= len(self._gap):
            self.held = self.held.removeprefix(self._gap)
            self._state = "answering"
