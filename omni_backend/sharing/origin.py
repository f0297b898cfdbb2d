"""Says where a tensor's values come from, without reading them. Shared weights are keyed by that.

An origin is a hash. Two tensors with the same origin have the same values, in every process. It is noted on a tensor's
storage, so a view has an origin too. The result of a computation has none, unless the code that computes it gives one.
"""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch import Tensor

Origin = str | None  # None if it is unknown. Such a weight is not shared.

_ORIGIN = "omni_origin"
_READ = "omni_read"


def derive(*parts: object) -> Origin:
    """Returns the origin of a value that depends only on `parts`, or None if any of them is None.

    A part is an origin, a tensor of indices, or any value whose `repr` tells it from the others.
    """
    if any(part is None for part in parts):
        return None
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            part = hashlib.sha256(part.numpy().tobytes()).digest(), part.dtype, part.shape
        digest.update(f"{part!r}\n".encode())
    return digest.hexdigest()


def origin_of_files(paths: Iterable[Path]) -> Origin:
    """Identifies files as they are now. Any write changes a file's ctime, also one that restores its mtime."""
    return derive([_file_status(path) for path in sorted(paths)])


def _file_status(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def with_origin(tensor: Tensor, origin: Origin) -> Tensor:
    """Notes the origin of a tensor, and returns the tensor. A view of a tensor that has an origin keeps its own."""
    if origin_of(tensor) is None:
        setattr(tensor.untyped_storage(), _ORIGIN, origin)
    return tensor


def origin_of(tensor: Tensor) -> Origin:
    whole = getattr(tensor.untyped_storage(), _ORIGIN, None)
    return derive(whole, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())


def select(tensor: Tensor, index: slice | Tensor) -> Tensor:
    """Returns `tensor[index]`, which has an origin also if it is a copy."""
    return with_origin(tensor[index], derive(origin_of(tensor), index))


def deferred(origin: Origin, shape: torch.Size, dtype: torch.dtype, read: Callable[[], Tensor]) -> Tensor:
    """Returns a tensor on the device `meta` that stands for what `read` returns. `values_of` reads it."""
    tensor = torch.empty(shape, dtype=dtype, device="meta")
    setattr(tensor.untyped_storage(), _READ, read)
    return with_origin(tensor, origin)


def is_deferred(tensor: Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), _READ)


def values_of(tensor: Tensor) -> Tensor:
    """Reads a deferred tensor, or a view of one. Any other tensor is returned as it is."""
    if not is_deferred(tensor):
        return tensor
    whole: Tensor = getattr(tensor.untyped_storage(), _READ)()
    if whole.shape == tensor.shape and tensor.is_contiguous():
        return whole
    whole = whole.contiguous()
    return whole.as_strided(tensor.shape, tensor.stride(), whole.storage_offset() + tensor.storage_offset())
