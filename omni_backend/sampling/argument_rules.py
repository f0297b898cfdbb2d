"""Writes the grammar rules for a tool call's arguments, in the format that the model was trained on.

llguidance enforces a schema only on JSON. For the other formats, the rules here list a function's parameters, and leave
each value that is not a plain string to llguidance. A schema that is more than a list of parameters cannot be split up
in that way. Its arguments are then written as one JSON object, which the readers of all formats accept.
"""

import json
import re

from omni_backend.sampling.grammar_source import Part
from omni_backend.sampling.json_schema import Json
from omni_backend.sampling.lark import ANY_TEXT, LarkWriter, text_without
from omni_backend.text.call_format import LiteralArguments, TaggedArguments
from omni_backend.text.signature import Signature, ValueForm

# Each parameter's schema is compiled by itself, with a copy of the function's definitions. These bound that work.
MAX_PARAMETERS = 64
MAX_COPIED_CHARACTERS = 1 << 15
_KEY = "[A-Za-z0-9_-]{1,128}"
_DEFINITIONS = ("$defs", "definitions")
_LIST_KEYWORDS = {"type", "properties", "required", "additionalProperties", "title", "description", "$schema"}
_BOOLEAN = '("true" | "false" | "True" | "False")'


class ArgumentRules:
    """Collects the rules and the JSON schemas for the functions of one request."""

    def __init__(self, lark: LarkWriter, arguments: TaggedArguments | LiteralArguments | None) -> None:
        self._lark = lark
        self._format = arguments
        self.rules: list[str] = []
        self.parts: list[Part] = []
        self._string = self._define_string()

    def rule(self, function: str, schema: Json | None, must_enforce: bool) -> str:
        """Returns the expression for a function's arguments. Without a schema, any arguments match.

        Unless `must_enforce` is set, a keyword that cannot be enforced is skipped with a warning.
        """
        if self._format is None:
            return self._json(function, schema or {"type": "object"}, must_enforce)
        if schema is None:
            return self._enclosed(self._any_members(function))
        signature = Signature(schema)
        if _is_parameter_list(signature):
            return self._enclosed(self._members(function, signature, must_enforce))
        terminator = self._format.terminator if isinstance(self._format, TaggedArguments) else ""
        return f"{self._json(function, schema, must_enforce)} {self._lark.literal(terminator)}"

    def _define(self, expression: str, attribute: str = "") -> str:
        name = f"argument_rule_{len(self.rules)}"
        self.rules.append(f"{name}{attribute}: {expression}")
        return name

    def _json(self, function: str, schema: Json, must_enforce: bool) -> str:
        name = f"tool{len(self.parts)}"
        source = json.dumps(schema)
        self.parts.append(Part(name, field="tools", kind="json", source=source, strict=must_enforce, function=function))
        return f"@{name}"

    def _string_marks(self) -> tuple[str, str]:
        """Returns the texts before and after a string that has no escapes. Both are empty if there are none such."""
        if isinstance(self._format, TaggedArguments):
            return "", self._format.value_closing
        if isinstance(self._format, LiteralArguments):
            return self._format.quote, self._format.quote
        return "", ""

    def _define_string(self) -> str:
        """Returns the expression for any string without escapes, with its marks."""
        opening, closing = self._string_marks()
        tag = closing.strip()
        if not tag:
            return ""
        if self._lark.split_at_added_tokens(tag) == [tag] and tag not in self._lark.added_tokens:
            text = self._define(f"/{ANY_TEXT}/", attribute=f"[suffix={json.dumps(tag, ensure_ascii=False)}]")
            return f"{self._lark.literal(opening)} {text}"
        self.rules.append(f"ARGUMENT_TEXT: {text_without(tag)}")
        return f"{self._lark.literal(opening)} ARGUMENT_TEXT? {self._lark.literal(tag)}"

    def _enclosed(self, members: str) -> str:
        if isinstance(self._format, LiteralArguments) and self._format.in_braces:
            return f'"{{" {members} "}}"'
        return members

    def _member(self, key: str, value: str) -> str:
        """Returns the expression for one argument, from those for its key and its value."""
        literal = self._lark.literal
        if isinstance(self._format, TaggedArguments):
            tags = self._format
            return f"{literal(tags.key_opening)} {key} {literal(tags.key_closing)} ({value}) {literal(tags.terminator)}"
        assert self._format is not None
        return f"{key} {literal(self._format.sign)} ({value})"

    def _separator(self) -> str:
        return self._lark.literal(self._format.separator) if isinstance(self._format, LiteralArguments) else ""

    def _closed(self, value: str) -> str:
        """Appends the tag that closes a value, in a format that has one."""
        if isinstance(self._format, TaggedArguments):
            return f"{value} {self._lark.literal(self._format.value_closing)}"
        return value

    def _any_members(self, function: str) -> str:
        values = [self._string] if self._string else []
        if isinstance(self._format, LiteralArguments):
            values += [self._json(function, {}, must_enforce=False), '"True" | "False" | "None"']
        member = self._define(self._member(f"/{_KEY}/", " | ".join(values)))
        return f"({member} ({self._separator()} {member})*)?"

    def _members(self, function: str, signature: Signature, must_enforce: bool) -> str:
        """Returns the expression for the parameters in order, of which the optional ones may be left out."""
        keys = list(signature.properties)
        if isinstance(self._format, LiteralArguments) and self._format.in_braces:
            keys.sort(key=str.lower)  # as Gemma's template does
        required = signature.schema.get("required", [])
        # These match the remaining parameters: `first` if none has been written yet, and `later` after one has.
        first = '""'
        later = '""'
        for key in reversed(keys):
            value = self._value(function, signature, key, must_enforce)
            member = self._define(self._member(json.dumps(key), value))
            if key in required:
                first = self._define(f"{member} {later}")
                later = self._define(f"{self._separator()} {member} {later}")
            else:
                first = self._define(f"{member} {later} | {first}")
                later = self._define(f"({self._separator()} {member})? {later}")
        return first

    def _value(self, function: str, signature: Signature, key: str, must_enforce: bool) -> str:
        form = signature.form(key)
        if form is ValueForm.BOOLEAN:
            return self._closed(_BOOLEAN)
        if form is ValueForm.TEXT and self._string:
            # Between tags, the text "null" is read as null.
            needs_null = "null" in signature.types(key) and isinstance(self._format, LiteralArguments)
            return f'{self._string} | "null" | "None"' if needs_null else self._string
        if form is ValueForm.CHOICE and self._string:
            opening, closing = map(self._lark.literal, self._string_marks())
            choices = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in signature.choices(key))
            return f"{opening} ({choices}) {closing}"
        schema = signature.properties[key]
        if "$ref" in json.dumps(schema):
            schema = schema | _definitions(signature)
        return self._closed(self._json(function, schema, must_enforce))


def _definitions(signature: Signature) -> Json:
    return {name: signature.schema[name] for name in _DEFINITIONS if name in signature.schema}


def _is_parameter_list(signature: Signature) -> bool:
    """Tells whether arguments are valid if they have the required parameters, and each is valid by itself."""
    schema = signature.schema
    properties = signature.properties
    required = schema.get("required", [])
    if not schema.keys() <= _LIST_KEYWORDS.union(_DEFINITIONS) or len(properties) > MAX_PARAMETERS:
        return False
    if schema.get("type") != "object" or schema.get("additionalProperties") is not False:
        return False
    if not isinstance(required, list) or not set(map(str, required)) <= properties.keys():
        return False
    if not all(re.fullmatch(_KEY, key) and isinstance(value, dict) for key, value in properties.items()):
        return False
    references = re.findall(r'"\$ref": "(#/\$defs/|#/definitions/)?', json.dumps(schema))
    copies = sum("$ref" in json.dumps(value) for value in properties.values())
    return all(references) and copies * len(json.dumps(_definitions(signature))) <= MAX_COPIED_CHARACTERS
