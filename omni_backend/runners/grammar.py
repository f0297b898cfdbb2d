"""Holds an answer to a grammar, with llguidance: a demanded form, a demanded tool call, and a thought before either."""

import json
import re
from collections.abc import Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import Any

import llguidance
import llguidance.hf
from llguidance.gbnf_to_lark import any_to_lark

from omni_backend.config.params import TextParams
from omni_backend.config.structured import Form, functions_of
from omni_backend.errors import RequestError, invalid, warn
from omni_backend.runners.answer_parser import CallFormat

Json = dict[str, Any]

MAX_CALLS = 16  # in a demanded answer
# With free white space, a model can write it for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_builders = ThreadPoolExecutor(2, "omni-grammar")


class Guide:
    """Gives the tokens that may come next, as one bit each. It builds that beside the step that will need it."""

    def __init__(self, matcher: llguidance.LLMatcher, field: str, ends: Collection[int]) -> None:
        self._matcher, self._field, self._ends = matcher, field, ends
        self._taken: list[int] = []
        self._expected: tuple[int, int | None] | None = None
        self._mask: Future[bytes] | None = None

    def expect(self, written: Sequence[int], latest: int | None = None) -> Future[bytes]:
        """The mask after these tokens. `latest` has been drawn, and is not among the `written` yet."""
        count = len(written) + (latest is not None)
        last = written[-1] if latest is None and written else latest
        if self._mask is None or self._expected != (count, last):
            if self._mask:
                self._mask.result()
            # A step that was thrown away may have drawn the last token that the matcher has.
            kept = max(min(len(self._taken), count) - 1, 0)
            kept += kept < len(self._taken) and self._taken[kept] == (written[kept] if kept < len(written) else last)
            fresh = [*written[kept:], *[latest] * (latest is not None and kept < count)]
            self._expected, self._mask = (count, last), _builders.submit(self._build, kept, fresh)
        return self._mask

    def check(self) -> None:
        """Once it has ended. A matcher that has run into its limits allows nothing but the end."""
        if self._mask and self._mask.result() and self._matcher.is_error():
            raise _refusal(self._field, self._matcher)

    def _build(self, kept: int, fresh: list[Any]) -> bytes:
        if kept < len(self._taken):
            self._matcher.rollback(sum(token not in self._ends for token in self._taken[kept:]))
        self._matcher.consume_tokens([token for token in fresh if token not in self._ends])
        self._taken[kept:] = fresh
        return self._matcher.compute_bitmask()


def _refusal(field: str, matcher: llguidance.LLMatcher) -> RequestError:
    cause = " ".join(matcher.get_error().partition("<state>")[0].split())
    return invalid(field, f"cannot be enforced: {cause[:300]}")


class Grammars:
    def __init__(self, tokenizer: Any, vocabulary: int, eos: Collection[int]) -> None:
        self._tokenizer, self._vocabulary, self._eos = tokenizer, vocabulary, eos

    @cached_property
    def _tokens(self) -> llguidance.LLTokenizer:
        size = max(self._vocabulary, len(self._tokenizer))
        return llguidance.hf.from_tokenizer(self._tokenizer, size, sorted(self._eos))

    def guide(
        self, params: TextParams, calls: CallFormat | None, thought: tuple[str, str] | None, ends: Collection[int]
    ) -> Guide | None:
        """`thought` has the marks of one that may come first. Its first mark is empty if the prompt has that."""
        form, demanded = params.form, calls is not None and params.tool_choice.demands
        field = "tools" if demanded else "response_format" if params.response_format else "structured_outputs"
        if form and demanded:
            warn("response_format" if params.response_format else "structured_outputs", "the answer is a tool call")
        elif form and calls and not calls.marked:
            warn("tools", "this model's calls cannot be told from the demanded form, so it makes none")
        elif calls and not (form or demanded) and any(f.get("strict") for f in functions_of(params.tools).values()):
            warn("tools", "strict is enforced only where tool_choice demands a call")
        if not (form or demanded):
            return None
        if not self._eos:
            raise invalid(field, "this model has no token that ends an answer")
        parts, answers = {}, []
        if form and not demanded:
            parts["form"] = _form(field, form)
            answers.append("@form")
        if calls and (demanded or calls.marked):
            answers.append(self._calls(params, calls, parts))
        main = {"lark_grammar": self._start(thought, " | ".join(answers))}
        grammar = json.dumps({"grammars": [main, *(part | {"name": name} for name, part in parts.items())]})
        guide = Guide(matcher := llguidance.LLMatcher(self._tokens, grammar, log_level=0, limits=_LIMITS), field, ends)
        matcher.compute_bitmask()  # the first is the slowest, and must not hold up the threads that steps wait for
        if matcher.is_error():
            raise _refusal(field, matcher)
        for remark in matcher.get_grammar_warnings()[:8]:
            warn(field, remark[:300])
        guide.expect([])
        return guide

    def _start(self, thought: tuple[str, str] | None, answer: str) -> str:
        if thought is None:
            return f"start: {answer}"
        opening, closing = map(self._literal, thought)
        words = r"/(?s:.*)/ & ~/(?s:.*)" + re.escape(thought[1]).replace("/", r"\/") + "(?s:.*)/"
        if closing.startswith("<["):  # one token
            rules = f"thought: {opening} WORDS {closing}\nWORDS: {words}"
        else:
            rules = f"thought: {opening} words\nwords[suffix={closing}]: /(?s:.*)/"
        return f'start: (thought "\\n\\n"){"?" * bool(opening)} ({answer})\n{rules}'

    def _calls(self, params: TextParams, form: CallFormat, parts: dict[str, Json]) -> str:
        functions, calls = functions_of(params.tools), []
        for number, name in enumerate(params.tool_choice.names or functions):
            parts[f"tool{number}"] = _schema(
                _closed(functions[name].get("parameters") or {}), functions[name].get("strict")
            )
            calls.append(f"{json.dumps(name)} {self._literal(form.middle)} @tool{number}")
        call, more = f"({' | '.join(calls)})", ""
        if form.between is not None and params.parallel_tool_calls and params.tool_choice.mode != "named":
            more = f"({self._literal(form.between)} {call}){{0,{MAX_CALLS - 1}}}"
        return f"{self._literal(form.opening)} {call} {more} {self._literal(form.closing)}"

    def _literal(self, text: str) -> str:
        """A token that was added to the vocabulary does not match its text, and goes by its id."""
        added = {name: at for name, at in self._tokenizer.get_added_vocab().items() if name.strip() and name in text}
        pieces = (
            re.split(f"({'|'.join(map(re.escape, sorted(added, key=len, reverse=True)))})", text) if added else [text]
        )
        return " ".join(f"<[{added[each]}]>" if each in added else json.dumps(each) for each in pieces if each)


def _closed(parameters: Json) -> Json:
    """A call has only the arguments that its function names, unless that says otherwise."""
    plain = parameters.keys() <= {"type", "properties", "required", "description", "title", "$defs", "$schema"}
    required, properties = parameters.get("required", []), parameters.get("properties", {})
    named = isinstance(required, list) and isinstance(properties, dict) and set(map(str, required)) <= properties.keys()
    return {"type": "object"} | parameters | ({"additionalProperties": False} if plain and named else {})


def _schema(schema: Json, strict: object) -> Json:
    return {"json_schema": schema | {"x-guidance": _LAYOUT | {"lenient": not strict}}}


def _form(field: str, form: Form) -> Json:
    if form.kind == "json":
        return _schema(json.loads(form.source), strict=True)
    if form.kind == "regex":
        return json.loads(llguidance.LLMatcher.grammar_from_regex(form.source))["grammars"][0]
    if form.kind == "choice":
        choices = (json.dumps(each, ensure_ascii=False) for each in json.loads(form.source))
        return {"lark_grammar": f"start: CHOICE\nCHOICE: {' | '.join(choices)}"}
    try:
        return {"lark_grammar": any_to_lark(form.source)}
    except Exception as error:  # its parser raises plain ones
        raise invalid(field, f"is not a grammar in Lark's or GBNF's notation: {str(error)[:200]}") from None
