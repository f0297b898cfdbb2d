"""Compiles the grammar for a request's structured output or tool calls, either of which may follow reasoning."""

import json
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
from omni_backend.sampling.argument_rules import ArgumentRules
from omni_backend.sampling.grammar_matcher import GrammarMatcher, slow_work
from omni_backend.sampling.grammar_process import POLL_SECONDS, checked_grammar
from omni_backend.sampling.grammar_source import GrammarSource, GrammarSpec, Part, refusal
from omni_backend.sampling.json_schema import Json
from omni_backend.sampling.lark import ANY_TEXT, LarkWriter, text_without
from omni_backend.text.call_format import CallFormat
from omni_backend.text.reasoning import ReasoningFormat
from omni_backend.text.signature import Signature

T = TypeVar("T")

MAX_CALLS = 16  # the most tool calls in one answer
CACHED_GRAMMARS = 32
SLOW_COMPILE_SECONDS = 0.1
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_START_OF_UNMARKED_CALL = r'\s*\[?\s*\{\s*"(name|arguments|parameters|id|type)"'
_START_OF_PYTHON_CALL = r"\s*\[\s*[A-Za-z0-9_.:-]+\s*\("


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

    @cached_property
    def lark(self) -> LarkWriter:
        return LarkWriter(self.added_tokens)

    def guide(
        self, params: TextParams, calls: CallFormat | None, thought: ReasoningFormat | None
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

    def lets_calls_end_thought(self, calls: CallFormat | None, thought: ReasoningFormat | None) -> bool:
        """Tells whether a grammar checks a call inside a thought. Otherwise such a call is only reasoning."""
        if calls is None or thought is None or thought.answer_header:
            return False
        return calls.marked and self._mark(calls) in self.added_tokens and thought.closing in self.added_tokens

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
        self, params: TextParams, calls: CallFormat | None, thought: ReasoningFormat | None
    ) -> GrammarSpec | None:
        field = "response_format" if params.response_format else "structured_outputs"
        parts: list[Part] = []
        header = self.lark.literal(thought.answer_header) if thought else ""
        if calls and params.tool_choice.demands:
            if params.form:
                warn(field, "the answer is a tool call")
            field = "tools"
            rules = f"answer: {self._opening(calls)} calls"
        elif params.form:
            parts.append(Part("form", field, params.form.kind, params.form.source))
            rules = f"answer: {header} @form"
            if calls and calls.marked:
                rules += f" | {self.lark.literal(calls.opening)} calls"
            elif calls:
                warn("tools", "this model's calls cannot be told from the demanded form, so it makes none")
                calls = None
        elif calls and any(function.get("strict") for function in _offered(params).values()):
            field = "tools"
            rules = self._text_or_calls(params, calls, header)
        else:
            return None
        if calls:
            call_rules, call_parts = self._calls(params, calls)
            rules += f"\n{call_rules}"
            parts += call_parts
        start = self._start(thought, calls)
        return GrammarSpec(field, f"{start}\n{rules}", tuple(parts), tuple(self.added_tokens))

    def _start(self, thought: ReasoningFormat | None, calls: CallFormat | None) -> str:
        if thought is None:
            return "start: answer"
        opening = self.lark.literal(thought.opening)
        closing = thought.closing
        optional = "?" if opening else ""
        start = f"start: (thought {self.lark.literal(thought.gap)}){optional} answer"
        if closing not in self.added_tokens:
            return f"{start}\nthought: {opening} words\nwords[suffix={json.dumps(closing)}]: /{ANY_TEXT}/"
        words = text_without(closing)
        if calls and self.lets_calls_end_thought(calls, thought):
            start += f" | {opening} WORDS? {self.lark.literal(calls.opening)} calls"
            words += f" & {text_without(self._mark(calls))}"
        return f"{start}\nthought: {opening} WORDS {self.lark.literal(closing)}\nWORDS: {words}"

    def _text_or_calls(self, params: TextParams, call_format: CallFormat, header: str) -> str:
        """Returns the rules for an answer that is free until the model begins a call. `header` precedes free text."""
        opening = self._opening(call_format)
        mark = self._mark(call_format)
        if not call_format.marked:
            call_start = _START_OF_PYTHON_CALL if call_format.arguments else _START_OF_UNMARKED_CALL
            text = f"/{ANY_TEXT}/ & ~/{call_start}{ANY_TEXT}/"
            call = f"{opening} calls"
        elif header:
            text = text_without(mark)
            call = f"{opening} calls"
        elif mark in self.added_tokens:
            text = text_without(mark)
            call = f"TEXT? {opening} calls"
        else:
            text = text_without(mark)
            rest = self.lark.literal(call_format.opening.partition(mark)[2])
            call = f"up_to_mark {rest} calls\nup_to_mark[lazy]: /{ANY_TEXT}/ {json.dumps(mark)}"
        # No text matches an added token, so those that the request stops at need a rule.
        stops = " | ".join(f"<[{token}]>" for token in params.stop_token_ids if token in self.added_tokens.values())
        ending = f"({stops})?" if stops else ""
        return f"answer: ({header} TEXT? | call) {ending}\nTEXT: {text}\ncall: {call}"

    def _mark(self, call_format: CallFormat) -> str:
        """Returns what a call begins with: an added token, or else the first word of its opening."""
        pieces = self.lark.split_at_added_tokens(call_format.opening.strip())
        if not pieces or pieces[0] in self.added_tokens:
            return "".join(pieces[:1])
        return pieces[0].split()[0].partition("{")[0]

    def _opening(self, call_format: CallFormat) -> str:
        """Returns what stands before the rule `calls`. An opening without a tag is part of that rule."""
        return self.lark.literal(call_format.opening) if call_format.marked else ""

    def _calls(self, params: TextParams, call_format: CallFormat) -> tuple[str, list[Part]]:
        """Returns the rule `calls` for all of an answer's calls, and the parts that it needs."""
        arguments = ArgumentRules(self.lark, call_format.arguments)
        middle = self.lark.literal(call_format.middle)
        first_calls = []
        calls = []
        for name, function in _offered(params).items():
            strict = bool(function.get("strict"))
            schema = _closed(function.get("parameters") or {}) if strict or demands_form(params) else None
            # A function that the model may never call is no reason to refuse the request.
            rule = arguments.rule(name, schema, must_enforce=strict and demands_form(params))
            calls.append(f"{json.dumps(name)} {middle} {rule}")
            # llguidance's lexer does not backtrack. So an opening that free text may start with too is joined to the
            # name, in one lexeme that reaches past the point where the two differ.
            first_calls.append(f"{self.lark.literal(call_format.opening + name + call_format.middle)} {rule}")
        first_call = "one_call" if call_format.marked else f"({' | '.join(first_calls)})"
        more = ""
        if call_format.between is not None and params.parallel_tool_calls and params.tool_choice.mode != "named":
            more = f"({self.lark.literal(call_format.between)} one_call){{0,{MAX_CALLS - 1}}}"
        closing = self.lark.literal(call_format.closing)
        rules = [f"calls: {first_call} {more} {closing}", f"one_call: {' | '.join(calls)}"]
        return "\n".join(rules + arguments.rules), arguments.parts


def _offered(params: TextParams) -> dict[str, Json]:
    functions = functions_of(params.tools)
    return {name: functions[name] for name in params.tool_choice.names or functions}


def signatures_of(params: TextParams) -> dict[str, Signature]:
    """Returns the signature of each function that a request lets the model call."""
    signatures = {}
    for name, function in _offered(params).items():
        parameters = function.get("parameters")
        enforced = bool(function.get("strict")) or demands_form(params)
        signatures[name] = Signature(parameters if isinstance(parameters, dict) else {}, enforced)
    return signatures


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
