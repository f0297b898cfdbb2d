"""Writes the grammar that llguidance compiles, from a request's form and tools, and checks that it does compile.

All of this can be slow on hostile input, so it runs in a process of its own (see grammar_process.py).
"""

import json
import re
import time
from typing import Any, NamedTuple

from llguidance import LLMatcher
from llguidance.gbnf_to_lark import any_to_lark

from omni_backend.errors import RequestError, invalid
from omni_backend.sampling.json_schema import Json, SchemaAdapter

MAX_WARNINGS = 8
MAX_CAUSE_CHARACTERS = 300
# With free white space, a model can write it for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LONG_STRING = r'"(?:[^"\\]|\\.){256}'
_NO_FORCING = '%llguidance {"no_forcing": true}\n'
# llguidance's messages about a keyword, and what a user is told instead.
_KEYWORD_MESSAGES = (
    (r"Unimplemented keys: \[(.*?)\].*", r"the keyword \1"),
    (r"oneOf (constraints are )?not .*", "oneOf whose branches may overlap; give each a constant tag, or use anyOf"),
    (r"min/maxProperties only .*", "minProperties or maxProperties beside optional properties"),
)


class Part(NamedTuple):
    """Holds one named part of a grammar: a structured output, or a function's parameters."""

    name: str  # by which the start rule refers to it
    field: str  # the request's field that this part comes from
    kind: str  # json, regex, choice or grammar
    source: str
    strict: bool = True  # else a keyword that cannot be enforced is skipped, with a warning
    function: str = ""


class GrammarSpec(NamedTuple):
    field: str
    start: str  # in Lark's notation
    parts: tuple[Part, ...]
    added_tokens: tuple[str, ...]


class GrammarSource(NamedTuple):
    text: str
    warnings: tuple[tuple[str, str], ...]  # each with its field
    compile_seconds: float


def refusal(field: str, message: str, function: str = "") -> RequestError:
    """Returns the error for a message of llguidance's, or for a description of a keyword."""
    return invalid(field, f"cannot be enforced: {_explained(message, function)}")


def _explained(message: str, function: str) -> str:
    cause = " ".join(message.partition("<state>")[0].split())
    for pattern, replacement in _KEYWORD_MESSAGES:
        cause = re.sub(pattern, replacement, cause)
    cause = cause[:MAX_CAUSE_CHARACTERS]
    return f"in {function}, {cause}" if function else cause


def write_grammar(spec: GrammarSpec) -> GrammarSource:
    warnings: list[tuple[str, str]] = []
    grammars = [_grammar_of(part, warnings) | {"name": part.name} for part in spec.parts]
    start = spec.start if _may_force(spec, grammars) else _NO_FORCING + spec.start
    text = json.dumps({"grammars": [{"lark_grammar": start}, *grammars]})
    started = time.thread_time()
    if error := LLMatcher.validate_grammar(text):
        raise refusal(spec.field, error)
    seconds = time.thread_time() - started
    return GrammarSource(text, tuple(dict.fromkeys(warnings))[:MAX_WARNINGS], seconds)


def _may_force(spec: GrammarSpec, grammars: list[Json]) -> bool:
    """Tells whether llguidance may tokenize the text that the grammar leaves no choice in, and demand those tokens.

    That keeps a model to its usual tokens. But the text of an added token would become that token, which the grammar
    does not allow. And a regular expression, or a long string that is repeated, can leave no choice for a billion
    characters, all of which one mask would walk.
    """
    if any(part.kind in ("regex", "grammar") for part in spec.parts):
        return False
    schemas = [grammar["json_schema"] for grammar in grammars if "json_schema" in grammar]
    choices = [json.loads(part.source) for part in spec.parts if part.kind == "choice"]
    text = json.dumps([schemas, choices], ensure_ascii=False)
    if '"pattern": "' in text or '"patternProperties": ' in text or re.search(_LONG_STRING, text):
        return False
    return not any(token in text for token in spec.added_tokens)


def _grammar_of(part: Part, warnings: list[tuple[str, str]]) -> Json:
    if part.kind == "json":
        return {"json_schema": _enforceable(json.loads(part.source), part, warnings, _LAYOUT)}
    if part.kind == "regex":
        return json.loads(LLMatcher.grammar_from_regex(part.source))["grammars"][0]
    if part.kind == "choice":
        choices = (json.dumps(each, ensure_ascii=False) for each in json.loads(part.source))
        return {"lark_grammar": f"start: CHOICE\nCHOICE: {' | '.join(choices)}"}
    try:
        lark = any_to_lark(part.source)
    except Exception as error:  # its parser raises plain ones
        cause = str(error)[:MAX_CAUSE_CHARACTERS]
        raise invalid(part.field, f"is not a grammar in Lark's or GBNF's notation: {cause}") from None
    return {"lark_grammar": _with_enforceable_schemas(lark, part, warnings)}


def _with_enforceable_schemas(lark: str, part: Part, warnings: list[tuple[str, str]]) -> str:
    """Adapts the schemas that a Lark grammar holds after `%json`."""
    pieces = []
    copied = 0
    for directive in re.finditer(r"%json\s*(?=\{\s*\")", lark):
        if directive.start() < copied:
            continue
        try:
            schema, end = json.JSONDecoder().raw_decode(lark, directive.end())
        except ValueError:  # llguidance says what is wrong with it
            continue
        options = schema.get("x-guidance")
        adapted = _enforceable(schema, part, warnings, options if isinstance(options, dict) else {})
        pieces += [lark[copied : directive.end()], json.dumps(adapted)]
        copied = end
    return "".join(pieces) + lark[copied:]


def _enforceable(schema: Json, part: Part, warnings: list[tuple[str, str]], options: dict[str, Any]) -> Json:
    def note(keyword: str) -> None:
        warnings.append((part.field, f"is not enforced: {_explained(keyword, part.function)}"))

    def skip(keyword: str) -> None:
        if part.strict:
            raise refusal(part.field, keyword, part.function)
        note(keyword)

    SchemaAdapter(schema, part.field, skip=skip, note=note).adapt()
    schema["x-guidance"] = options | {"lenient": not part.strict}
    failed, messages = LLMatcher.validate_grammar_with_warnings(json.dumps({"grammars": [{"json_schema": schema}]}))
    if failed:
        raise refusal(part.field, messages[0], part.function)
    for message in messages:
        note(message)
    return schema
