"""Decides how to treat a request field that OpenAI or vLLM has, but that this server does not implement.

Each request model lists such fields in `UNUSED`. A field is ignored, accepted with a warning, or refused.
"""

from collections.abc import Collection, Mapping
from functools import cache, partial
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import PydanticCustomError

from omni_backend.config.structured import MAX_TOOLS
from omni_backend.errors import shown, warn

T = TypeVar("T")
Json = dict[str, Any]
# Validation stops at the first bad item, since an error for each item of a long list would take long.
FailFastList = Annotated[list[T], Field(fail_fast=True)]


class FieldPolicy(NamedTuple):
    """Says what happens when a request sets a field that is not implemented."""

    cause: str = ""  # the text of the warning or the error; without one, the field is ignored
    neutral: tuple[object, ...] = ()  # values that ask for nothing, like an empty list, object or string
    refused: bool = False  # if False, the field is accepted with a warning


def ignored(*names: str) -> dict[str, FieldPolicy]:
    """Returns the policies for hints and labels, which cannot change a result and so get no warning."""
    return dict.fromkeys(names, FieldPolicy())


def no_effect(cause: str, *neutral: object) -> FieldPolicy:
    """Returns the policy for a field that gets a warning, unless it has one of the neutral values."""
    return FieldPolicy(f"has no effect: {cause}", neutral)


def refused(cause: str, *neutral: object) -> FieldPolicy:
    """Returns the policy for a field that fails the request, unless it has one of the neutral values."""
    return FieldPolicy(cause, neutral, refused=True)


def only_tools_of(types: Collection[str], tools: Any) -> Any:
    """Keeps the tools of the given types, and drops others, such as `web_search`. The default type is `function`."""
    if not isinstance(tools, list):
        return tools
    if len(tools) > MAX_TOOLS:
        raise ValueError(f"must be a list of at most {MAX_TOOLS} tools")
    kept = []
    left_out = set()
    for tool in tools:
        match tool:
            case {"type": str(kind)} if kind not in types:
                left_out.add(kind)
            case dict():
                kept.append({"type": "function"} | tool)
            case _:
                kept.append(tool)
    if left_out:
        warn("tools", f"those of the types {shown(sorted(left_out))} are left out, since this server cannot run them")
    return kept


# These annotate a request model's field `tools`.
ONLY_FUNCTIONS = BeforeValidator(partial(only_tools_of, ("function",)))
ONLY_CLIENT_TOOLS = BeforeValidator(partial(only_tools_of, ("function", "custom", "namespace")))


def _refusal(field: str, cause: str) -> PydanticCustomError:
    return PydanticCustomError("refused", "{cause}", {"field": field, "cause": cause})


class StrictModel(BaseModel):
    """Refuses an unknown field, and treats a null as the field's default. All request models derive from it."""

    model_config = ConfigDict(extra="forbid")
    UNUSED: ClassVar[Mapping[str, FieldPolicy]] = {}

    @classmethod
    @cache
    def unused(cls) -> Mapping[str, FieldPolicy]:
        """Merges the `UNUSED` of this class and its bases, without the fields that this class implements."""
        policies: dict[str, FieldPolicy] = {}
        for base in reversed(cls.__mro__):
            policies.update(vars(base).get("UNUSED", {}))
        return {name: policy for name, policy in policies.items() if name not in cls.model_fields}

    @model_validator(mode="before")
    @classmethod
    def _apply_field_policies(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        policies = cls.unused()
        implemented = cls.model_fields
        kept = {}
        for name, value in fields.items():
            if value is None:
                continue
            if name in implemented:
                kept[name] = value
                continue
            # Only the first unknown field is reported. pydantic would make an error for each, which takes long.
            if name not in policies:
                raise _refusal(name, "is not supported")
            policy = policies[name]
            if not policy.cause or value in policy.neutral or value in ([], {}, ""):
                continue
            if policy.refused:
                raise _refusal(name, policy.cause)
            warn(name, policy.cause)
        return kept
