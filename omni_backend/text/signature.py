"""Reads from a function's JSON schema what is needed to parse and to constrain arguments that are not JSON."""

from enum import Enum
from typing import Any

MAX_DEPTH = 4  # of the references and unions that are followed to find a parameter's types
MAX_BRANCHES = 16
_ANNOTATIONS = {"title", "description", "default", "examples"}
_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def json_type(value: object) -> str:
    return _JSON_TYPES.get(type(value), "null")


class ValueForm(Enum):
    """Says how a grammar makes the model write an argument's value."""

    TEXT = "text"  # any string, without JSON's quotes and escapes
    CHOICE = "choice"  # one of an enum's strings, in the same way
    BOOLEAN = "boolean"  # in JSON's or Python's spelling
    JSON = "json"


class Signature:
    def __init__(self, schema: dict[str, Any], enforced: bool = False) -> None:
        """Takes a function's `parameters`. `enforced` says that a grammar holds its calls to that schema."""
        self.schema = schema
        self.enforced = enforced
        properties = schema.get("properties")
        self.properties: dict[str, Any] = properties if isinstance(properties, dict) else {}

    def types(self, key: str) -> set[str]:
        """Returns the JSON types that a parameter may have. The set is empty if the schema does not say."""
        types = set()
        for branch in self._branches(self.properties.get(key)):
            named = branch.get("type")
            values = [branch["const"]] if "const" in branch else branch.get("enum")
            if isinstance(values, list):
                types |= set(map(json_type, values))
            elif isinstance(named, str | list):
                types |= set(map(str, named)) if isinstance(named, list) else {named}
            else:
                return set()
        return types | {"integer"} if "number" in types else types

    def form(self, key: str) -> ValueForm:
        schema = self._resolved(self.properties.get(key))
        keywords = schema.keys() - _ANNOTATIONS
        types = self.types(key)
        has_only_types = keywords in ({"type"}, {"anyOf"}) and all(
            branch.keys() - _ANNOTATIONS == {"type"} for branch in self._branches(schema)
        )
        if has_only_types and types in ({"string"}, {"string", "null"}):
            return ValueForm.TEXT
        if has_only_types and types == {"boolean"}:
            return ValueForm.BOOLEAN
        is_enum = keywords - {"type"} == {"enum"} and schema.get("type", "string") == "string"
        is_enum = is_enum and isinstance(schema["enum"], list)
        # A "<" might begin the tag that closes the value.
        if is_enum and types == {"string"} and not any("<" in choice for choice in self.choices(key)):
            return ValueForm.CHOICE
        return ValueForm.JSON

    def choices(self, key: str) -> list[str]:
        return self._resolved(self.properties.get(key))["enum"]

    def _resolved(self, schema: object) -> dict[str, Any]:
        """Follows a reference to one of the function's definitions, as pydantic writes it for an enum or a model."""
        if not isinstance(schema, dict):
            return {}
        if schema.keys() - _ANNOTATIONS != {"$ref"}:
            return schema
        section, _, name = str(schema["$ref"]).removeprefix("#/").partition("/")
        definitions = self.schema.get(section)
        target = definitions.get(name) if isinstance(definitions, dict) else None
        return target if isinstance(target, dict) else schema

    def _branches(self, schema: object) -> list[dict[str, Any]]:
        """Returns the alternatives of a union, or else the schema alone. A very large union counts as any value."""
        branches = [self._resolved(schema)]
        for _ in range(MAX_DEPTH):
            branches = [self._resolved(each) for branch in branches for each in _alternatives(branch)]
            if len(branches) > MAX_BRANCHES:
                return [{}]
        return branches


def _alternatives(schema: dict[str, Any]) -> list[object]:
    union = schema.get("anyOf") or schema.get("oneOf")
    return union[: MAX_BRANCHES + 1] if isinstance(union, list) else [schema]
