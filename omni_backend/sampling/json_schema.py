"""Rewrites a JSON Schema into one that llguidance enforces exactly, and reports the keywords that it cannot."""

import json
import math
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any
from urllib.parse import unquote

from llguidance import LLMatcher

from omni_backend.errors import invalid, shown

Json = dict[str, Any]

MAX_PATTERN_PROPERTIES = 64  # in one object. llguidance compares each pair: 64 take 16 ms, and 256 over two seconds.
EXACT_UP_TO = 2**53  # llguidance reads every number as a float, and larger integers are then rounded
LARGEST_BOUND = 2**63 - 2048  # a float, and below the largest integer that llguidance can write a range for
EXCLUSIVE_MARGIN = Decimal("1e-12")  # relative to the bound
MARGIN_AT_ZERO = Decimal("1e-30")

_HOLD_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_ANNOTATIONS = {"title", "description", "default", "examples", "$comment"}
_UUID_PATTERN = "^[0-9a-f]{8}-[0-9a-f]{4}-VERSION[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"


def _compiles(schema: Json) -> bool:
    return not LLMatcher.validate_grammar(json.dumps({"grammars": [{"json_schema": schema}]}))


class SchemaAdapter:
    """Changes a schema in place. Whatever fits the result fits the original, but for the keywords that it reports."""

    def __init__(self, root: Json, field: str, skip: Callable[[str], None], note: Callable[[str], None]) -> None:
        """`skip` is told of each constraint that is left out, and `note` of each annotation that has no effect."""
        self._root = root
        self._field = field
        self._skip = skip
        self._note = note

    def adapt(self) -> None:
        pending = [self._root, *self._named_definitions()]
        seen = set()
        while pending:
            node = pending.pop()
            if not isinstance(node, dict) or id(node) in seen:
                continue
            seen.add(id(node))
            for keyword in _ANNOTATIONS:
                node.pop(keyword, None)
            self._adapt_union(node)
            self._adapt_property_names(node)
            self._adapt_pattern_properties(node)
            self._adapt_property_count(node)
            self._adapt_string(node)
            self._adapt_constants(node)
            self._adapt_bound(node, "minimum", "exclusiveMinimum", inward=1)
            self._adapt_bound(node, "maximum", "exclusiveMaximum", inward=-1)
            if node.get("uniqueItems") is False:
                del node["uniqueItems"]
            pending.extend(self._children(node))

    def _named_definitions(self) -> Iterator[Json]:
        """Yields the definitions that a `$ref` can reach by a name, and not only by a JSON pointer."""
        for keyword in ("$defs", "definitions"):
            for definition in _as_object(self._root.get(keyword)).values():
                if _as_object(definition).keys() & {"$anchor", "$id", "id"}:
                    yield definition

    def _children(self, node: Json) -> Iterator[Any]:
        for keyword in _HOLD_SCHEMAS:
            held = node.get(keyword)
            yield from held if isinstance(held, list) else [held]
        yield from _as_object(node.get("properties")).values()
        yield from _as_object(node.get("patternProperties")).values()
        yield self._target(node)

    def _target(self, node: Json) -> Any:
        """Returns what the node's `$ref` points to in this document, or None."""
        reference = node.get("$ref")
        if not isinstance(reference, str) or not reference.startswith("#/"):
            return None
        found: Any = self._root
        for step in unquote(reference).split("/")[1:]:
            if isinstance(found, list):
                found = {str(index): item for index, item in enumerate(found)}
            found = _as_object(found).get(step.replace("~1", "/").replace("~0", "~"))
        return found

    def _resolved(self, schema: Any) -> Json:
        """Returns the target of a schema that is only a `$ref`, and any other as it is."""
        node = _as_object(schema)
        if node.keys() - _ANNOTATIONS == {"$ref"}:
            return _as_object(self._target(node)) or node
        return node

    def _adapt_union(self, node: Json) -> None:
        """Turns a `oneOf` of tagged objects into an `anyOf`, which is the same once each branch must have its tag."""
        node.pop("discriminator", None)  # llguidance cannot follow a recursive `$ref` that has an unknown keyword near
        if not isinstance(node.get("oneOf"), list) or "anyOf" in node:
            return
        branches = [self._resolved(branch) for branch in node["oneOf"]]
        if not branches or not all(self._is_plain_object(branch) for branch in branches):
            return
        tags = [name for name in branches[0]["properties"] if self._tells_apart(name, branches)]
        definitions = self._root.setdefault("$defs", {})
        if not tags or not isinstance(definitions, dict):
            return
        del node["oneOf"]
        node["anyOf"] = []
        for branch in branches:
            # A copy, since others may refer to the original. It is a definition, since it may contain this union.
            name = f"omni-branch-{len(definitions)}"
            definitions[name] = branch | {"required": [*branch.get("required", []), tags[0]]}
            node["anyOf"].append({"$ref": f"#/$defs/{name}"})

    @staticmethod
    def _is_plain_object(branch: Json) -> bool:
        has_properties = isinstance(branch.get("properties"), dict)
        return branch.get("type") == "object" and has_properties and isinstance(branch.get("required", []), list)

    def _tells_apart(self, name: str, branches: list[Json]) -> bool:
        seen: list[Any] = []
        for branch in branches:
            values = _constants(self._resolved(branch["properties"].get(name)))
            if not values or any(value in seen for value in values):
                return False
            seen += values
        return True

    def _adapt_property_names(self, node: Json) -> None:
        """Expresses `propertyNames` by `properties` or `patternProperties`."""
        if "propertyNames" not in node:
            return
        written = node.pop("propertyNames")
        names = {key: value for key, value in self._resolved(written).items() if key not in _ANNOTATIONS}
        if names.get("type") == "string":
            del names["type"]
        if "format" in names:
            self._note(f"the format {shown(names.pop('format'))} in propertyNames")
        if not names and written is not False:
            return
        listed = _constants(names) if len(names) == 1 else []
        pattern = _name_pattern(names)
        declared = _as_object(node.get("properties"))
        values = node.get("additionalProperties", True)
        if "patternProperties" in node:
            self._skip("propertyNames beside patternProperties")
        elif listed and all(isinstance(name, str) for name in listed):
            node["properties"] = {name: declared.get(name, values) for name in listed}
            node["additionalProperties"] = False
        elif pattern and not declared:
            node["patternProperties"] = {pattern: values}
            node["additionalProperties"] = False
        else:
            self._skip(f"propertyNames {shown(written)}")

    def _adapt_pattern_properties(self, node: Json) -> None:
        patterns = _as_object(node.get("patternProperties"))
        if len(patterns) > MAX_PATTERN_PROPERTIES:
            cause = f"patternProperties has {len(patterns)} patterns, and the limit is {MAX_PATTERN_PROPERTIES}"
            raise invalid(self._field, cause)
        if patterns and not _compiles({"type": "object", "patternProperties": dict.fromkeys(patterns, True)}):
            self._skip("patternProperties whose patterns overlap, or have a look-around or a back-reference")
            del node["patternProperties"]
            node.pop("additionalProperties", None)

    def _adapt_property_count(self, node: Json) -> None:
        """Leaves out a count that llguidance would apply to the unnamed properties alone."""
        counts = {keyword: node[keyword] for keyword in ("minProperties", "maxProperties") if keyword in node}
        if not counts or not node.get("properties"):
            return
        outline = {
            "type": "object",
            "properties": dict.fromkeys(_as_object(node["properties"]), True),
            "required": node.get("required", []),
            "additionalProperties": node.get("additionalProperties") is not False or "patternProperties" in node,
        }
        if not _compiles(outline | counts):
            self._skip(f"{' and '.join(counts)} beside these properties")
            for keyword in counts:
                del node[keyword]

    def _adapt_string(self, node: Json) -> None:
        pattern = node.get("pattern")
        if isinstance(pattern, str) and not _compiles({"type": "string", "pattern": pattern}):
            self._skip(f"the pattern {shown(pattern)}, which is invalid or has a look-around or a back-reference")
            del node["pattern"]
        name = node.get("format")
        if not isinstance(name, str) or _compiles({"type": "string", "format": name}):
            return
        del node["format"]
        if re.fullmatch("uuid[1-8]", name) and "pattern" not in node:
            node["pattern"] = _UUID_PATTERN.replace("VERSION", name[-1])
        elif node.get("type") not in ("integer", "number"):  # such as OpenAPI's int32, which says nothing of a string
            self._note(f"the format {shown(name)}")

    def _adapt_constants(self, node: Json) -> None:
        for keyword in ("const", "enum"):
            rounded = [number for number in _numbers(node.get(keyword)) if not _is_exact(number)]
            if rounded:
                self._skip(f"{keyword} with the number {shown(rounded[0])}, which is too large; make it a string")
                del node[keyword]

    def _adapt_bound(self, node: Json, inclusive: str, exclusive: str, inward: int) -> None:
        """Moves a bound inward where llguidance would allow a number just outside it, or would refuse it."""
        if node.get(exclusive) is True and inclusive in node:  # draft 4's notation
            node[exclusive] = node.pop(inclusive)
        if _is_number(node.get(exclusive)) and node.get("type") != "integer":
            # llguidance allows an excluded whole number if the other bound is less than 1 away.
            bound = Decimal(repr(node.pop(exclusive)))
            inside = float(bound + inward * (abs(bound) * EXCLUSIVE_MARGIN or MARGIN_AT_ZERO))
            if not _is_number(node.get(inclusive)) or inward * node[inclusive] < inward * inside:
                node[inclusive] = inside
        for keyword in (inclusive, exclusive):
            limit = node.get(keyword)
            if not _is_number(limit) or abs(node[keyword]) < EXACT_UP_TO:
                continue
            if inward * node[keyword] >= LARGEST_BOUND:
                self._skip(f"{keyword} {shown(limit)}, which is too large")
                del node[keyword]
            elif abs(node[keyword]) > LARGEST_BOUND:
                node[keyword] = -inward * LARGEST_BOUND
            else:  # one step for reading it as a float, and one for writing that float's digits
                towards = inward * math.inf
                node[keyword] = math.nextafter(math.nextafter(node[keyword], towards), towards)


def _as_object(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def _constants(schema: Json) -> list[Any]:
    if "const" in schema:
        return [schema["const"]]
    listed = schema.get("enum")
    return listed if isinstance(listed, list) else []


def _name_pattern(names: Json) -> str | None:
    """Returns one pattern for the constraints on a property's name, if there is one that llguidance takes."""
    if names.keys() == {"pattern"}:
        pattern = names["pattern"]
    elif names and names.keys() <= {"minLength", "maxLength"}:
        pattern = rf"^[\s\S]{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
    else:
        return None
    return pattern if _compiles({"type": "string", "pattern": pattern}) else None


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _is_exact(number: float) -> bool:
    if abs(number) <= EXACT_UP_TO:
        return True
    return isinstance(number, int) and abs(number) <= LARGEST_BOUND and int(float(number)) == number


def _numbers(value: Any) -> Iterator[float]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _numbers(item)
    elif _is_number(value):
        yield value
