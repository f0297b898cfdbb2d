"""Recognizes and converts the types of torch, pydantic and numpy that a function may take or return.

Only a function's own module imports torch or pydantic. If it has not, no value can have one of their types.
"""

import inspect
import sys
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray


def _is_subclass(candidate: Any, module: str, name: str) -> bool:
    base = getattr(sys.modules.get(module), name, None)
    return base is not None and inspect.isclass(candidate) and issubclass(candidate, base)


def is_torch_tensor(annotation: Any) -> bool:
    return _is_subclass(annotation, "torch", "Tensor")


def is_torch_module(target: type) -> bool:
    return _is_subclass(target, "torch.nn", "Module")


def _is_pydantic_model(annotation: Any) -> bool:
    return _is_subclass(annotation, "pydantic", "BaseModel")


def to_torch(array: NDArray[Any]) -> Any:
    return sys.modules["torch"].from_numpy(array)


def to_numpy(value: Any) -> Any:
    """Turns a torch tensor or a numpy scalar into an array, and returns any other value as it is."""
    if isinstance(value, np.generic):
        return np.asarray(value)
    if not is_torch_tensor(type(value)):
        return value
    if value.dtype == sys.modules["torch"].bfloat16:  # numpy has no such dtype
        value = value.float()
    return value.numpy(force=True)


# These three are msgspec's hooks for the types that it does not know.


def json_schema(annotation: type) -> dict[str, Any]:
    if not (annotation is object or _is_pydantic_model(annotation)):
        raise NotImplementedError
    return {"type": "object"}


def to_json(value: Any) -> Any:
    if _is_pydantic_model(type(value)):
        return value.model_dump(mode="json", by_alias=True)
    value = to_numpy(value)
    if not isinstance(value, np.ndarray):
        raise TypeError(f"JSON cannot hold a {type(value).__name__}")
    return value.tolist()


def from_json(annotation: Any, value: Any) -> Any:
    """Builds a pydantic model. The error leaves out the value, which pydantic's own would quote."""
    if annotation is object:
        return value
    try:
        return annotation.model_validate_json(msgspec.json.encode(value))
    except sys.modules["pydantic"].ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, (annotation.__name__, *first["loc"])))
        raise ValueError(f"{place}: {first['msg']}") from None
