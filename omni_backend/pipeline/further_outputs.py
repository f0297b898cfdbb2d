"""Turns a request's further outputs into tensors. The first axis of each has an element for each of the `n` outputs."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from omni_backend.config.signature import Type
from omni_backend.config.values import Files, Json, Tensor, Text, Value
from omni_backend.errors import invalid


class FurtherTensors(NamedTuple):
    tensors: dict[str, NDArray[Any]]
    stats: dict[str, Any]  # tells a client how to read them


def further_tensors(outputs: Sequence[Mapping[str, Value]]) -> FurtherTensors:
    """Stacks the values of the request's `n` outputs, by name.

    An optional output that none of the `n` has is left out. If only some have it, the others' elements are empty.
    """
    tensors = {}
    types = {}
    tensor_specs = {}
    for name in dict.fromkeys(name for values in outputs for name in values):
        column = [values.get(name) for values in outputs]
        first = next(value for value in column if value is not None)
        types[name] = _type_of(first).value
        if isinstance(first, Tensor):
            tensors[name] = _stacked(name, first, column)
            tensor_specs[name] = {"datatype": first.datatype, "shape": tensors[name].shape}
        else:
            missing = b"null" if isinstance(first, Json) else b""
            tensors[name] = np.array([missing if each is None else _encoded(each) for each in column], dtype=object)
    stats = {"outputs": types, "tensors": tensor_specs}
    return FurtherTensors(tensors, {key: value for key, value in stats.items() if value})


def _type_of(value: Value) -> Type:
    if isinstance(value, Files):
        return value.type
    if isinstance(value, Tensor):
        return Type.TENSOR
    return Type.TEXT if isinstance(value, Text) else Type.JSON


def _encoded(value: Value) -> bytes:
    if isinstance(value, Files):
        return base64.b64encode(value.files[0])
    assert isinstance(value, Text | Json)
    return (value.text if isinstance(value, Text) else value.source).encode()


def _stacked(name: str, first: Tensor, column: Sequence[Value | None]) -> NDArray[Any]:
    arrays = []
    for value in column:
        if not isinstance(value, Tensor) or (value.datatype, value.shape) != (first.datatype, first.shape):
            raise invalid("n", f"the output {name} has no one shape for all, so it needs a request for each")
        arrays.append(value.array)
    return np.stack(arrays)
