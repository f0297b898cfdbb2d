"""Copies a call's arguments, for `map`, which sends a request after the iterable has gone on to its next prompt.

By then the iterable may have changed a list, moved an image to its next frame, or written over a file.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from PIL import Image

from omni_client._wire import content_of

# The values that are paths, for each argument that takes files. Among `inputs`, a str is a text.
_PATH_TYPES: dict[str, tuple[type, ...]] = {
    "images": (str, os.PathLike),
    "mask": (str, os.PathLike),
    "audio": (str, os.PathLike),
    "ref_audio": (str, os.PathLike),
    "videos": (str, os.PathLike),
    "inputs": (os.PathLike,),
}


def of_prompt(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Copies one prompt's arguments. Encoding an image is slow, and is left to the request's own thread."""
    return {name: _copied(value, _PATH_TYPES.get(name, ()), _copy_image) for name, value in arguments.items()}


def of_shared(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Copies the arguments that all prompts share. An image is encoded once, since threads cannot share one."""
    return {name: _copied(value, _PATH_TYPES.get(name, ()), content_of) for name, value in arguments.items()}


def of_value(value: Any) -> Any:
    """Copies a prompt that is a method's first argument, such as a list of messages."""
    return _copied(value, (), _copy_image)


def _copied(value: Any, path_types: tuple[type, ...], copy_image: Callable[[Image.Image], Any]) -> Any:
    if isinstance(value, Image.Image):
        return copy_image(value)
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, Mapping):
        return {key: _copied(each, path_types, copy_image) for key, each in value.items()}
    if isinstance(value, list | tuple | Iterator):
        return [_copied(each, path_types, copy_image) for each in value]
    if isinstance(value, path_types):
        return content_of(value)  # type: ignore[arg-type]
    return value


def _copy_image(image: Image.Image) -> Image.Image:
    copy = image.copy()
    copy.info["exif"] = image.getexif().tobytes()  # It has the orientation, and `copy` loses changes to it.
    return copy
