"""Turns a pipeline's further outputs, which are those beside its main result, into the JSON field `outputs`."""

import json
from typing import Any

import numpy as np
from starlette.responses import Response

from omni_backend.gateway import wire
from omni_backend.gateway.fields import Json
from omni_backend.media.media_type import media_type_of
from omni_client import Result

# nginx's default buffer for all of a response's headers is 4 KiB.
MAX_HEADER_BYTES = 2048


def outputs_field(result: Result, index: int = 0) -> Json:
    """Returns `{"outputs": {name: value}}` for one of a request's `n` outputs, or nothing if the result has none."""
    outputs = {}
    for name, output_type in (result.stats or {}).get("outputs", {}).items():
        value = result.output_lists[name][index]
        if output_type in ("image", "video", "audio"):
            value = _data_url(value)
        elif output_type == "tensor":
            value = _tensor_as_json(value)
        outputs[name] = value
    return {"outputs": outputs} if outputs else {}


def with_headers(response: Response, warnings: list[str], result: Result | None = None) -> Response:
    """Puts the warnings and the result's further outputs in headers, for a response whose body has no place for them.

    An output that does not fit is left out with a warning.
    """
    outputs = outputs_field(result).get("outputs", {}) if result else {}
    fitting: Json = {}
    too_large = []
    for name, value in outputs.items():
        if len(json.dumps(fitting | {name: value})) <= MAX_HEADER_BYTES:
            fitting[name] = value
        else:
            too_large.append(name)
    if too_large:
        cause = f"the header X-Outputs has no room for {', '.join(too_large)}; ask for a response in JSON"
        warnings = [*warnings, f"outputs: {cause}"]
    if fitting:
        response.headers["X-Outputs"] = json.dumps(fitting)
    if warnings:
        response.headers["X-Warnings"] = json.dumps(warnings)
    return response


def _data_url(file: bytes) -> str:
    return f"data:{media_type_of(file)};base64,{wire.to_base64(file)}"


def _tensor_as_json(tensor: Any) -> Any:
    """Returns a tensor as nested lists. A number that is not finite becomes null, since JSON has no such number."""
    if isinstance(tensor, bytes):
        try:
            return tensor.decode()
        except UnicodeDecodeError:
            return _data_url(tensor)
    array = np.asarray(tensor)
    if array.dtype == object:
        return [_tensor_as_json(element) for element in array]
    if array.dtype.kind == "f":
        return np.where(np.isfinite(array), array.astype(object), np.array(None)).tolist()
    return array.tolist()
