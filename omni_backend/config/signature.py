"""Defines how a stage declares its named, typed inputs and outputs."""

import re
from collections.abc import Mapping
from enum import Enum
from typing import Annotated, Self

from msgspec import Struct

from omni_backend.config.fields import Check, boolean, choice, matching
from omni_backend.errors import shown

MAX_PORTS = 64
DATATYPES = (
    *("BOOL", "BYTES", "FP16", "FP32", "FP64"),
    *("INT8", "INT16", "INT32", "INT64", "UINT8", "UINT16", "UINT32", "UINT64"),
)
# A gate refuses a request unless its output of this name, in upper or lower case, is true.
PASSED = "passed"

port_name = matching(r"\w[\w.:/-]{0,127}", "up to 128 letters, digits and _.:/-")


class Type(Enum):
    """Lists what can pass from one stage to another."""

    # These are values. They pass through the public model, and any number of stages can take them.
    TEXT = "text"
    IMAGE = "image"
    VIDEO = "video"
    AUDIO = "audio"
    MESSAGES = "messages"
    JSON = "json"
    TENSOR = "tensor"

    # These go directly from one stage to exactly one other.
    KV = "kv"
    EMBEDDINGS = "embeddings"  # of a diffusion model's prompt
    LATENTS = "latents"
    HIDDEN_STATES = "hidden_states"
    CODES = "codes"

    @property
    def is_value(self) -> bool:
        return self not in (Type.KV, Type.EMBEDDINGS, Type.LATENTS, Type.HIDDEN_STATES, Type.CODES)


_VALUE_NAMES = [each.value for each in Type if each.is_value]
_PORT = re.compile(
    r"(?P<optional>optional )?(?P<streamed>streamed )?"
    rf"(?:(?P<type>{'|'.join(_VALUE_NAMES)})|(?P<datatype>{'|'.join(DATATYPES)})(?:\[(?P<dims>[-\d, ]{{0,128}})\])?)"
)


class Port(Struct, frozen=True):
    """Describes one input or output. As text it is, for example, `image`, `optional text` or `UINT8[-1,-1,3]`."""

    type: Type
    datatype: str = ""  # a tensor's, by Triton's name, if it is known
    dims: tuple[int, ...] | None = None  # a tensor's, if they are known. -1 is any length.
    optional: bool = False
    streams: bool = False  # whether the value comes, or can be taken, in pieces

    @classmethod
    def parse(cls, text: object) -> Self:
        match = _PORT.fullmatch(text) if isinstance(text, str) else None
        if match is None:
            kinds = ", ".join(_VALUE_NAMES)
            raise ValueError(f"must be one of {kinds}, or a tensor such as FP32[-1,3], not {shown(text)}")
        dims = None
        if match["dims"] is not None:
            dims = tuple(int(length) for length in match["dims"].replace(",", " ").split())
        return cls(
            type=Type(match["type"] or "tensor"),
            datatype=match["datatype"] or "",
            dims=dims,
            optional=bool(match["optional"]),
            streams=bool(match["streamed"]),
        )

    @property
    def type_name(self) -> str:
        if not self.datatype:
            return self.type.value
        if self.dims is None:
            return self.datatype
        return f"{self.datatype}[{','.join(map(str, self.dims))}]"

    def __str__(self) -> str:
        optional = "optional " if self.optional else ""
        streamed = "streamed " if self.streams else ""
        return optional + streamed + self.type_name

    def accepts(self, output: "Port") -> bool:
        """Tells whether this input can take that output. An unknown datatype or length is checked at run time."""
        if self.type is not output.type:
            return False
        if self.datatype and output.datatype and self.datatype != output.datatype:
            return False
        return output.dims is None or self._fits(output.dims)

    def can_carry(self, content: Type) -> bool:
        """Tells whether this tensor of a Triton model can hold a value of another type, such as an image."""
        if self.datatype == "BYTES":
            return content.is_value and content is not Type.TENSOR
        if self.datatype == "UINT8" and content is Type.IMAGE:
            return self._fits((-1, -1, 3))
        return False

    def _fits(self, dims: tuple[int, ...]) -> bool:
        if self.dims is None:
            return True
        if len(self.dims) != len(dims):
            return False
        return all(own == other or -1 in (own, other) for own, other in zip(self.dims, dims, strict=True))


def by_name(check: Check) -> Check:
    """Makes the check for a mapping from the names of inputs, outputs or parameters."""

    def check_mapping(value: object) -> dict[str, object]:
        if not isinstance(value, dict) or len(value) > MAX_PORTS:
            raise ValueError(f"must be a mapping of up to {MAX_PORTS} names, not {shown(value)}")
        return {port_name(name): check(each) for name, each in value.items()}

    return check_mapping


def _port_text(value: object) -> str:
    return str(Port.parse(value))


class Signature(Struct, frozen=True, omit_defaults=True):
    """Holds the declaration of a function or of a Triton model, as a pipeline file stores it.

    An export has it, so that Triton's own processes need not import the function or find the model's config.
    """

    inputs: Annotated[dict[str, str], by_name(_port_text)] = {}
    outputs: Annotated[dict[str, str], by_name(_port_text)] = {}
    # The request's parameters that a function takes, with their types.
    parameters: Annotated[dict[str, str], by_name(choice("boolean", "integer", "number", "string"))] = {}
    # Whether a function takes lists, or a Triton model's tensors have a batch axis before their `dims`.
    batched: Annotated[bool, boolean] = False
    takes_device: Annotated[bool, boolean] = False  # whether a class's constructor asks for `device`

    @property
    def input_ports(self) -> dict[str, Port]:
        return _parsed(self.inputs)

    @property
    def output_ports(self) -> dict[str, Port]:
        return _parsed(self.outputs)


def _parsed(ports: Mapping[str, str]) -> dict[str, Port]:
    return {name: Port.parse(text) for name, text in ports.items()}
