"""Schemas as pydantic and zod write them. Random walks through each grammar are checked by jsonschema."""

import json
import random
from enum import Enum
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer
from pydantic import UUID4, BaseModel, Field, StringConstraints, TypeAdapter

from omni_backend.errors import RequestError
from omni_backend.sampling.grammar_source import GrammarSpec, Part, write_grammar

BYTES = LLTokenizer("byte")
CLOSING = b'"]}'
LARGE = 1234567890123456789
PYDANTIC_DECIMAL = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: bool = True


class Dog(BaseModel):
    kind: Literal["dog", "hound"] = "dog"
    friend: "Pet | None" = None


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]
Dog.model_rebuild()


class Colour(Enum):
    RED = "red"
    BLUE = "blue"


def grammar_of(schema, strict=True, kind="json"):
    source = json.dumps(schema) if kind == "json" else schema
    return write_grammar(GrammarSpec("form", "start: @form", (Part("form", "form", kind, source, strict),), ()))


def walks(grammar, count=20):
    """Returns texts that the grammar accepts. They tend to close what is open, so that they end."""
    rng = random.Random(0)
    texts = []
    for _ in range(count):
        matcher = LLMatcher(BYTES, grammar.text, log_level=0)
        text = b""
        while len(text) < 400:
            allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
            closing = [token for token in allowed if token == BYTES.eos_token or token in list(CLOSING)]
            token = rng.choice(closing if closing and rng.random() < 0.5 else allowed)
            if token == BYTES.eos_token:
                assert not matcher.is_error()
                texts.append(text.decode())
                break
            matcher.consume_token(token)
            text += bytes([token])
    assert texts
    return texts


def accepts(grammar, value):
    matcher = LLMatcher(BYTES, grammar.text, log_level=0)
    return matcher.consume_tokens(list(json.dumps(value).encode())) and matcher.is_accepting()


@pytest.mark.parametrize(
    ("kind", "example"),
    [
        (Pet, {"kind": "dog", "friend": {"kind": "cat"}}),
        (dict[Colour, bool], {"red": True}),
        (dict[Literal["a", "b"], bool], {"b": False}),
        (dict[Annotated[str, StringConstraints(min_length=2, max_length=3)], bool], {"abc": True}),
        (UUID4, "9b1deb4d-3b7d-4bad-9bdd-2b0d7b3dcb6d"),
        (Annotated[int, Field(ge=-(2**63), le=2**63 - 1)], -LARGE),
        (Annotated[int, Field(gt=LARGE, lt=LARGE + 10_000)], LARGE + 5000),
        (Annotated[float, Field(ge=-3.4e38, le=3.4e38)], 1.5),
        (Literal[10**18], 10**18),
    ],
    ids=range(9),
)
def test_what_pydantic_describes_is_enforced_without_a_warning(kind, example):
    adapter = TypeAdapter(kind)
    schema = adapter.json_schema()
    grammar = grammar_of(schema)
    assert not grammar.warnings and accepts(grammar, example)
    for text in walks(grammar):
        adapter.validate_json(text)
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize("names", [{"type": "string"}, {"type": "string", "pattern": "^[a-c]+$"}])
def test_the_names_of_zods_records_are_enforced(names):
    schema = {"type": "object", "propertyNames": names, "additionalProperties": {"type": "boolean"}}
    grammar = grammar_of(schema)
    assert not grammar.warnings and accepts(grammar, {"abc": True})
    for text in walks(grammar):
        jsonschema.validate(json.loads(text), schema)


BOUNDS = st.sampled_from([-10, -1, -0.5, 0, 1e-7, 0.1, 0.25, 1, 1.05, 99.99])


@given(
    bounds=st.lists(BOUNDS, min_size=2, max_size=2, unique=True).map(sorted),
    lower=st.sampled_from(["minimum", "exclusiveMinimum"]),
    upper=st.sampled_from(["maximum", "exclusiveMaximum"]),
)
def test_a_number_is_within_its_bounds(bounds, lower, upper):
    schema = {"type": "number", lower: bounds[0], upper: bounds[1]}
    grammar = grammar_of(schema)
    for text in walks(grammar, count=6):
        jsonschema.validate(json.loads(text), schema)


UNENFORCEABLE = [
    ({"type": "string", "pattern": ZOD_EMAIL}, "pattern", "a@b.org"),
    ({"anyOf": [{"type": "number"}, {"type": "string", "pattern": PYDANTIC_DECIMAL}]}, "pattern", "1.5"),
    ({"enum": [LARGE]}, "enum", LARGE),
    ({"type": "array", "items": {"const": {"id": LARGE}}}, "const", [{"id": LARGE}]),
    ({"$ref": "#/$defs/id", "$defs": {"id": {"const": 2**64 - 1}}}, "const", 2**64 - 1),
    ({"type": "integer", "minimum": 10**20}, "minimum", 10**21),
    ({"type": "array", "uniqueItems": True}, "uniqueItems", [1]),
    ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf", 1.5),
    ({"type": "object", "propertyNames": {"not": {"const": "a"}}}, "propertyNames", {"b": 1}),
    ({"type": "object", "patternProperties": {"a": {}, "b": {}}}, "patternProperties", {"ab": 1}),
    ({"type": "object", "properties": {"a": {}, "b": {}}, "minProperties": 2}, "minProperties", {"a": 1, "b": 2}),
]


@pytest.mark.parametrize(("schema", "keyword", "example"), UNENFORCEABLE, ids=range(len(UNENFORCEABLE)))
def test_what_cannot_be_enforced_is_named_in_a_refusal_or_unless_strict_in_a_warning(schema, keyword, example):
    with pytest.raises(RequestError, match=f"^form: cannot be enforced: .*{keyword}") as refused:
        grammar_of(schema)
    assert "coerce" not in refused.value.message and "lenient" not in refused.value.message
    grammar = grammar_of(schema, strict=False)
    ((_, warning),) = grammar.warnings
    assert warning.startswith("is not enforced") and keyword in warning
    assert accepts(grammar, example)


def test_an_unknown_format_is_served_with_a_warning():
    grammar = grammar_of(TypeAdapter(Path).json_schema())
    assert grammar.warnings == (("form", "is not enforced: the format 'path'"),) and accepts(grammar, "a/b")


def test_a_definition_that_nothing_refers_to_is_no_reason_to_refuse():
    assert accepts(grammar_of({"type": "null", "$defs": {"unused": {"const": LARGE}}}), None)


def test_a_schema_inside_a_grammar_is_checked_too():
    assert walks(grammar_of('start: "n=" %json {"const": 5}', kind="grammar"), count=1) == ["n=5"]
    with pytest.raises(RequestError, match="const with the number"):
        grammar_of(f'start: "n=" %json {{"const": {LARGE}}}', kind="grammar")
