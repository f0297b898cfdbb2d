"""What becomes of a field that OpenAI or vLLM has, and that does nothing here."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic_core import PydanticCustomError

from omni_backend.errors import warn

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


class Strict(BaseModel):
    """A field that is not known is refused. A null stands for the default."""

    model_config = ConfigDict(extra="forbid")
    UNUSED: ClassVar[Mapping[str, Unused]] = {}

    @classmethod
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
        unused = {} if fields.keys() <= cls.model_fields.keys() else cls.unused()
        for name in [name for name in fields if name in unused]:
            value, (cause, neutral, refuses) = fields.pop(name), unused[name]
            if cause and value not in (*neutral, [], {}, ""):
                if refuses:
                    raise PydanticCustomError("refused", "{cause}", {"field": name, "cause": cause})
                warn(name, cause)
        return fields
