"""Defines the values that pass between stages through the public model. Each kind of value has a class."""

from typing import Any, Self

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from omni_backend.config.chat import Message
from omni_backend.config.signature import Type

# By Triton's name. The elements of a BYTES tensor are Python's bytes.
NUMPY_TYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    "BYTES": np.dtype(object),
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
DATATYPE_OF = {dtype: name for name, dtype in NUMPY_TYPES.items()}


class _Value(Struct, frozen=True, tag_field="form", omit_defaults=True):
    pass


class Text(_Value, frozen=True):
    text: str


class Json(_Value, frozen=True):
    source: str


class Files(_Value, frozen=True):
    """Holds encoded images, videos, or the pieces of one recording.

    A request may have several files, in any format. A stage gives exactly one file. If that is audio, it is a 16-bit
    mono WAV file.
    """

    type: Type
    files: tuple[bytes, ...]


class Chat(_Value, frozen=True):
    messages: tuple[Message, ...]


class Tensor(_Value, frozen=True):
    datatype: str
    shape: tuple[int, ...]
    data: bytes = b""  # the numbers, in row-major order
    elements: tuple[bytes, ...] = ()  # in place of `data`, if the datatype is BYTES

    @classmethod
    def of(cls, array: NDArray[Any]) -> Self:
        datatype = DATATYPE_OF[array.dtype]
        if datatype == "BYTES":
            return cls(datatype, array.shape, elements=tuple(array.flat))
        return cls(datatype, array.shape, data=array.tobytes())

    @property
    def array(self) -> NDArray[Any]:
        """Returns the tensor as an array. The array is read-only unless the datatype is BYTES."""
        if self.datatype == "BYTES":
            return np.array(self.elements, dtype=object).reshape(self.shape)
        return np.frombuffer(self.data, NUMPY_TYPES[self.datatype]).reshape(self.shape)


Value = Text | Json | Files | Chat | Tensor


def size_of(value: Value) -> int:
    """Returns about how many bytes a value takes."""
    match value:
        case Text(text) | Json(text):
            return len(text)
        case Files():
            return sum(map(len, value.files))
        case Chat():
            return sum(message.size for message in value.messages)
        case Tensor():
            return len(value.data) + sum(map(len, value.elements))
