"""What becomes of a field that OpenAI or vLLM has, and that does nothing here."""

from collections.abc import Collection, Mapping
from functools import cache, partial
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import PydanticCustomError

from omni_backend.config.structured import MAX_TOOLS
from omni_backend.errors import shown, warn

T = TypeVar("T")
Json = dict[str, Any]
Items = Annotated[list[T], Field(fail_fast=True)]  # a complaint about each item would take long


class Unused(NamedTuple):
    cause: str = ""  # none for a hint or a label, which could not change the result
    neutral: tuple[object, ...] = ()  # the values that ask for nothing, beside an empty list, object or string
    refused: bool = False  # else it is accepted, with a warning


def hints(*names: str) -> dict[str, Unused]:
    return dict.fromkeys(names, Unused())


def idle(cause: str, *neutral: object) -> Unused:
    return Unused(f"has no effect: {cause}", neutral)


def refused(cause: str, *neutral: object) -> Unused:
    return Unused(cause, neutral, refused=True)


def only_tools_of(types: Collection[str], tools: Any) -> Any:
    """Leaves out the tools of other types, such as `web_search`. A tool without a type is a function."""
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


class Strict(BaseModel):
    """A field that is not known is refused. A null stands for the default."""

    model_config = ConfigDict(extra="forbid")
    UNUSED: ClassVar[Mapping[str, Unused]] = {}

    @classmethod
    @cache
    def unused(cls) -> Mapping[str, Unused]:
        """Its own and its bases'."""
        found = {name: each for base in reversed(cls.__mro__) for name, each in vars(base).get("UNUSED", {}).items()}
        return {name: each for name, each in found.items() if name not in cls.model_fields}

    @model_validator(mode="before")
    @classmethod
    def _only_what_counts(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        fields = {name: value for name, value in fields.items() if value is not None}
        unused = cls.unused()
        known = cls.model_fields
        for name in [name for name in fields if name not in known]:
            # Only the first unknown field is reported. pydantic would make an error for each, which takes long.
            if name not in unused:
                raise _refusal(name, "is not supported")
            value = fields.pop(name)
            cause, neutral, refuses = unused[name]
            if cause and value not in (*neutral, [], {}, ""):
                if refuses:
                    raise _refusal(name, cause)
                warn(name, cause)
        return fields
