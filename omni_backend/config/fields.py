"""Checks single values. A field names its check in its annotation, and `parse_fields` runs the checks."""

import difflib
import functools
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from typing import Any, get_type_hints

from omni_backend.errors import shown

Check = Callable[[object], Any]
_SUFFIXES = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}


class FieldError(ValueError):
    def __init__(self, field: str, cause: str) -> None:
        super().__init__(f"{field}: {cause}")
        self.field = field
        self.cause = cause


def _as_number(value: object) -> int | float | None:
    """Returns a finite number, or None. Triton's request parameters and YAML's `1e9` both give numbers as strings."""
    if isinstance(value, str):
        for convert in (int, float):
            try:
                return _as_number(convert(value))
            except ValueError:
                pass
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return value if isinstance(value, int) or math.isfinite(value) else None


def integer(low: int, high: int) -> Check:
    def check(value: object) -> int:
        parsed = _as_number(value)
        if parsed is None or parsed != int(parsed) or not low <= parsed <= high:
            raise ValueError(f"must be an integer from {low} to {high}, not {shown(value)}")
        return int(parsed)

    return check


def token_count(low: int, high: int) -> Check:
    """Checks an integer that may have a suffix, as in vLLM: 32k is 32,000, and 32K is 32,768."""

    def check(value: object) -> int:
        if match := re.fullmatch(r"(\d{1,12}(?:\.\d{1,12})?)([kKmM])", str(value)):
            amount = Decimal(match[1]) * _SUFFIXES[match[2]]
            if amount == int(amount):
                value = int(amount)
        return int(integer(low, high)(value))

    return check


def number(low: float, high: float, *, above: bool = False) -> Check:
    def check(value: object) -> float:
        parsed = _as_number(value)
        if parsed is None or not low <= parsed <= high or (above and parsed == low):
            bounds = f"above {low:g} and at most {high:g}" if above else f"from {low:g} to {high:g}"
            raise ValueError(f"must be a number {bounds}, not {shown(value)}")
        return float(parsed)

    return check


def boolean(value: object) -> bool:
    if isinstance(value, bool):
        return value
    if isinstance(value, str) and value.lower() in ("true", "false"):
        return value.lower() == "true"
    raise ValueError(f"must be true or false, not {shown(value)}")


def text(max_bytes: int) -> Check:
    def check(value: object) -> str:
        if not isinstance(value, str):
            raise ValueError(f"must be a string, not {shown(value)}")
        try:
            size = len(value.encode())
        except UnicodeEncodeError:
            raise ValueError("is not valid Unicode") from None
        if size > max_bytes:
            raise ValueError(f"has {size} bytes, and the limit is {max_bytes}")
        return value

    return check


def matching(pattern: str, meaning: str) -> Check:
    def check(value: object) -> str:
        if not isinstance(value, str) or not re.fullmatch(pattern, value):
            raise ValueError(f"must be {meaning}, not {shown(value)}")
        return value

    return check


def choice(*options: str) -> Check:
    return matching("|".join(map(re.escape, options)), "one of " + ", ".join(options))


def byte_size(value: object) -> int:
    match = re.fullmatch(r"(.*?)\s*(?:([KMGT])(i?))?B?", str(value).strip(), re.IGNORECASE)
    amount = _as_number(match[1]) if match else None
    if match is None or amount is None or not 0 < amount < 2**60:
        raise ValueError(f"must be a size such as 4GiB, 500MB or 1e9, not {shown(value)}")
    _, prefix, binary = match.groups()
    if not prefix:
        return int(amount)
    base = 1024 if binary else 1000
    exponent = "KMGT".index(prefix.upper()) + 1
    return int(amount * base**exponent)


@functools.cache
def checks_of(cls: type) -> dict[str, Check]:
    hints = get_type_hints(cls, include_extras=True)
    return {name: hint.__metadata__[0] for name, hint in hints.items() if hasattr(hint, "__metadata__")}


def unknown(key: str, known: Iterable[str], hints: Mapping[str, str] | None = None) -> FieldError:
    """Returns the error for an unknown name, which suggests a known one. `hints` maps wrong names to right ones."""
    field = key if re.fullmatch(r"[\w.-]{1,80}", key) else shown(key)
    return FieldError(field, f"unknown name; {_advice(key, known, hints)}")


def unknown_in(field: str, name: str, known: Iterable[str]) -> FieldError:
    """Returns the error for an unknown name in a request field's value. It is quoted, so the log leaves it out."""
    return FieldError(field, f"unknown name {shown(name)}; {_advice(name, known)}")


def _advice(name: str, known: Iterable[str], hints: Mapping[str, str] | None = None) -> str:
    known = sorted(known)
    near = [hints[name]] if hints and name in hints else difflib.get_close_matches(name[:80], known, 1)
    return f"did you mean {near[0]}?" if near else f"the known ones are {', '.join(known)}"


def parse_fields(
    checks: Mapping[str, Check], values: Mapping[str, object], hints: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """Runs each value's check, and returns the results. A null stands for the default, so it is left out."""
    parsed = {}
    for key, value in values.items():
        if key not in checks:
            raise unknown(key, checks, hints)
        if value is not None:
            try:
                parsed[key] = checks[key](value)
            except ValueError as error:
                raise FieldError(key, str(error)) from None
    return parsed


def parse_json(field: str, source: str) -> object:
    def unique(pairs: list[tuple[str, object]]) -> dict[str, object]:
        result: dict[str, object] = {}
        for key, value in pairs:
            if key in result:
                raise ValueError(f"{shown(key)} is given twice")
            result[key] = value
        return result

    try:
        return json.loads(source, object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        raise FieldError(field, f"is not valid JSON: {error}") from None
