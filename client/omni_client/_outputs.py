"""Decodes the further outputs that a pipeline file's `outputs` adds to a response."""

import base64
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from tritonclient.utils import triton_to_np_dtype

_DECODERS: dict[str, Callable[[Any], Any]] = {
    "text": lambda value: value.decode() if isinstance(value, bytes) else value,
    "json": json.loads,
    "image": base64.b64decode,
    "video": base64.b64decode,
    "audio": base64.b64decode,
}


def further_outputs(stats: Mapping[str, Any], output: Callable[[str], Sequence[Any]]) -> dict[str, list[Any]]:
    """Returns each output by name, as a list with a value for each of the request's `n`."""
    found = {}
    for name, kind in stats.get("outputs", {}).items():
        if kind == "tensor":
            found[name] = list(_as_array(output(name), stats, name))
        else:
            found[name] = [_DECODERS[kind](value) for value in output(name)]
    return found


def _as_array(values: Any, stats: Mapping[str, Any], name: str) -> Any:
    if isinstance(values, np.ndarray):
        return values.copy()  # tritonclient's array is read-only
    # Triton's generate endpoints send a flat list.
    form = stats["tensors"][name]
    if form["datatype"] == "BYTES":
        values = [value.encode() for value in values]
    return np.array(values, triton_to_np_dtype(form["datatype"])).reshape(form["shape"])
