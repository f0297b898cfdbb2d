"""Compiles the grammar for a request's structured output or tool calls, either of which may follow reasoning."""

import json
import re
import threading
from concurrent.futures import Future, wait
from functools import cached_property, lru_cache
from typing import Any, TypeVar

import llguidance
import llguidance.hf

from omni_backend.config.params import TextParams
from omni_backend.config.structured import functions_of
from omni_backend.errors import invalid, warn
from omni_backend.media.inputs import check_wanted
from omni_backend.sampling.grammar_matcher import GrammarMatcher, slow_work
from omni_backend.sampling.grammar_process import POLL_SECONDS, checked_grammar
from omni_backend.sampling.grammar_source import GrammarSource, GrammarSpec, Part, refusal
from omni_backend.sampling.json_schema import Json
from omni_backend.text.answer_parser import THOUGHT_GAP
from omni_backend.text.call_parser import CallFormat

T = TypeVar("T")

MAX_CALLS = 16  # the most tool calls in one answer
CACHED_GRAMMARS = 32
SLOW_COMPILE_SECONDS = 0.1
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_ANY_TEXT = "(?s:.*)"
_START_OF_UNMARKED_CALL = r'\s*\[?\s*\{\s*"(name|arguments|parameters|id|type)"'


def demands_form(params: TextParams) -> bool:
    """Tells whether a grammar decides the whole answer, and not only the calls that the model chooses to make."""
    return params.form is not None or params.tool_choice.demands


def may_need_grammar(params: TextParams) -> bool:
    """Guesses without parsing the tools, so it may also say yes for tools that only mention `strict`."""
    return demands_form(params) or '"strict": true' in params.tools


@lru_cache(CACHED_GRAMMARS)
def _source_of(spec: GrammarSpec) -> GrammarSource:
    return checked_grammar(spec, check_wanted)


def _result_while_wanted(work: Future[T]) -> T:
    try:
        while not wait([work], POLL_SECONDS).done:
            check_wanted()
    finally:
        work.cancel()
    return work.result()


class Grammars:
    """Makes the matchers of one tokenizer's requests. It writes their grammars in Lark's notation, for llguidance."""

    def __init__(self, tokenizer: Any, vocabulary: int, eos: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._eos = eos
        self._index: llguidance.LLTokenizer | None = None
        self._indexing = threading.Lock()

    @cached_property
    def added_tokens(self) -> dict[str, int]:
        return {text: token for text, token in self._tokenizer.get_added_vocab().items() if text.strip()}

    def guide(
        self, params: TextParams, calls: CallFormat | None, thought: tuple[str, str] | None
    ) -> GrammarMatcher | None:
        """Returns the request's matcher, or None if it needs no grammar. `thought` is as in `Answers.begin`."""
        spec = self._spec(params, calls, thought)
        if spec is None:
            return None
        if not self._eos:
            raise invalid(spec.field, "this model has no token that ends an answer")
        source = _source_of(spec)
        for field, cause in source.warnings:
            warn(field, cause)
        if source.compile_seconds > SLOW_COMPILE_SECONDS:
            matcher = _result_while_wanted(slow_work.submit(self._compile, source))
        else:
            matcher = self._compile(source)
        if matcher.is_error():
            raise refusal(spec.field, matcher.get_error())
        return GrammarMatcher(matcher, spec.field, self._eos)

    def lets_calls_end_thought(self, calls: CallFormat | None, thought: tuple[str, str] | None) -> bool:
        """Tells whether a grammar checks a call inside a thought. Otherwise such a call is only reasoning."""
        if calls is None or thought is None:
            return False
        return calls.marked and self._mark(calls) in self.added_tokens and thought[1] in self.added_tokens

    def index_vocabulary(self) -> llguidance.LLTokenizer:
        """Builds llguidance's index of the tokens, once. That holds the interpreter's lock for up to seconds.

        Raises ValueError for a kind of tokenizer that llguidance does not know.
        """
        with self._indexing:
            if self._index is None:
                size = max(self._vocabulary, len(self._tokenizer))
                self._index = llguidance.hf.from_tokenizer(self._tokenizer, size, sorted(self._eos))
            return self._index

    def _compile(self, source: GrammarSource) -> llguidance.LLMatcher:
        matcher = llguidance.LLMatcher(self.index_vocabulary(), source.text, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # the first is the slowest, and would make the grammar count as slow
        return matcher

    def _spec(
        self, params: TextParams, calls: CallFormat | None, thought: tuple[str, str] | None
    ) -> GrammarSpec | None:
        field = "response_format" if params.response_format else "structured_outputs"
        parts: list[Part] = []
        if calls and params.tool_choice.demands:
            if params.form:
                warn(field, "the answer is a tool call")
            field = "tools"
            parts += _tool_parts(params)
            rules = f"answer: {self._literal(calls.opening)} calls"
        elif params.form:
            parts.append(Part("form", field, params.form.kind, params.form.source))
            rules = "answer: @form"
            if calls and calls.marked:
                parts += _tool_parts(params)
                rules += f" | {self._literal(calls.opening)} calls"
            elif calls:
                warn("tools", "this model's calls cannot be told from the demanded form, so it makes none")
        elif calls and any(function.get("strict") for function in _offered(params).values()):
            field = "tools"
            parts += _tool_parts(params)
            rules = self._text_or_calls(params, calls)
        else:
            return None
        tools = [part for part in parts if part.function]
        if calls and tools:
            rules += f"\ncalls: {self._calls(params, calls, tools)}"
        start = self._start(thought, calls if tools else None)
        return GrammarSpec(field, f"{start}\n{rules}", tuple(parts), tuple(self.added_tokens))

    def _start(self, thought: tuple[str, str] | None, calls: CallFormat | None) -> str:
        if thought is None:
            return "start: answer"
        opening = self._literal(thought[0])
        closing = thought[1]
        optional = "?" if opening else ""
        start = f"start: (thought {json.dumps(THOUGHT_GAP)}){optional} answer"
        if closing not in self.added_tokens:
            return f"{start}\nthought: {opening} words\nwords[suffix={json.dumps(closing)}]: /{_ANY_TEXT}/"
        words = _text_without(closing)
        if calls and self.lets_calls_end_thought(calls, thought):
            start += f" | {opening} WORDS? {self._literal(calls.opening)} calls"
            words += f" & {_text_without(self._mark(calls))}"
        return f"{start}\nthought: {opening} WORDS {self._literal(closing)}\nWORDS: {words}"

    def _text_or_calls(self, params: TextParams, call_format: CallFormat) -> str:
        """Returns the rules for an answer that is free until the model begins a call."""
        opening = self._literal(call_format.opening)
        mark = self._mark(call_format)
        if not call_format.marked:
            text = f"/{_ANY_TEXT}/ & ~/{_START_OF_UNMARKED_CALL}{_ANY_TEXT}/"
            call = f"{opening} calls"
        elif mark in self.added_tokens:
            text = _text_without(mark)
            call = f"TEXT? {opening} calls"
        else:
            text = _text_without(mark)
            rest = self._literal(call_format.opening.partition(mark)[2])
            call = f"up_to_mark {rest} calls\nup_to_mark[lazy]: /{_ANY_TEXT}/ {json.dumps(mark)}"
        # No text matches an added token, so those that the request stops at need a rule.
        stops = " | ".join(f"<[{token}]>" for token in params.stop_token_ids if token in self.added_tokens.values())
        ending = f"({stops})?" if stops else ""
        return f"answer: (TEXT? | call) {ending}\nTEXT: {text}\ncall: {call}"

    def _mark(self, call_format: CallFormat) -> str:
        """Returns what a call begins with: an added token, or else the first word of its opening."""
        pieces = self._split_at_added_tokens(call_format.opening.strip())
        if not pieces or pieces[0] in self.added_tokens:
            return "".join(pieces[:1])
        return pieces[0].split()[0].partition("{")[0]

    def _calls(self, params: TextParams, call_format: CallFormat, tools: list[Part]) -> str:
        """Returns the rule for all that follows the opening of the first call."""
        middle = self._literal(call_format.middle)
        call = " | ".join(f"{json.dumps(part.function)} {middle} @{part.name}" for part in tools)
        more = ""
        if call_format.between is not None and params.parallel_tool_calls and params.tool_choice.mode != "named":
            more = f"({self._literal(call_format.between)} ({call})){{0,{MAX_CALLS - 1}}}"
        return f"({call}) {more} {self._literal(call_format.closing)}"

    def _literal(self, text: str) -> str:
        """Writes text in Lark's notation. An added token does not match its text, so it goes by its id."""
        added = self.added_tokens
        pieces = self._split_at_added_tokens(text)
        return " ".join(f"<[{added[piece]}]>" if piece in added else json.dumps(piece) for piece in pieces)

    def _split_at_added_tokens(self, text: str) -> list[str]:
        found = sorted((token for token in self.added_tokens if token in text), key=len, reverse=True)
        pieces = re.split(f"({'|'.join(map(re.escape, found))})", text) if found else [text]
        return [piece for piece in pieces if piece]


def _text_without(mark: str) -> str:
    escaped = re.escape(mark).replace("/", r"\/")
    return f"/{_ANY_TEXT}/ & ~/{_ANY_TEXT}{escaped}{_ANY_TEXT}/"


def _offered(params: TextParams) -> dict[str, Json]:
    functions = functions_of(params.tools)
    return {name: functions[name] for name in params.tool_choice.names or functions}


def _tool_parts(params: TextParams) -> list[Part]:
    parts = []
    for number, (name, function) in enumerate(_offered(params).items()):
        strict = bool(function.get("strict"))
        parameters = function.get("parameters") or {}
        checked = strict or demands_form(params)
        source = json.dumps(_closed(parameters) if checked else {"type": "object"})
        # A function that the model may never call is no reason to refuse the request.
        enforce = strict and demands_form(params)
        parts.append(Part(f"tool{number}", field="tools", kind="json", source=source, strict=enforce, function=name))
    return parts


def _closed(parameters: Json) -> Json:
    """Returns a schema with only the arguments that the function names, unless that says otherwise."""
    schema = {"type": "object"} | parameters
    plain = parameters.keys() <= {"type", "properties", "required", "description", "title", "$defs", "$schema"}
    required = parameters.get("required", [])
    properties = parameters.get("properties", {})
    named = isinstance(required, list) and isinstance(properties, dict) and set(map(str, required)) <= properties.keys()
    if plain and named:
        schema["additionalProperties"] = False
    return schema
