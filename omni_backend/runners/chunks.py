"""Serializes the chunks that one stage streams to the next. A chunk is text, or a dict of numpy arrays."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from omni_backend.config.settings import StageConfig
from omni_backend.errors import Code, RequestError

log = logging.getLogger(__name__)

Arrays = dict[str, NDArray[Any]]
Processor = Callable[[Any], Any]


def pack(processor: Processor, chunk: str | Arrays) -> bytes:
    """Applies the edge's processor to a chunk, and serializes the result."""
    try:
        result = processor(chunk)
        if not isinstance(result, type(chunk)):
            raise TypeError(f"it gave {type(result).__name__} for {type(chunk).__name__}")
        if isinstance(result, str):
            return result.encode()
        return safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in result.items()})
    except Exception as error:  # a user's processor can raise anything
        log.exception("a processor failed")
        name = getattr(processor, "__name__", "it")
        cause = f"failed with {type(error).__name__}; the server's log has more"
        raise RequestError(Code.INTERNAL, f"processor: {name} {cause}") from None


def unpack_arrays(data: bytes) -> Arrays:
    return safetensors.numpy.load(data) if data else {}


def next_chunk_size(stage: StageConfig, sent: int, *, default_first: int, default_largest: int) -> int:
    """Makes each chunk as large as all before it together, so that it is ready before they have been played."""
    first = stage.first_chunk_size or default_first
    if not sent:
        return first
    largest = stage.chunk_size or default_largest
    return min(max(first, sent), largest)
