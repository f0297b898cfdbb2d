"""Moves values that hold tensors into shared memory, and builds them again from their descriptions."""

import io
import os
import pickle
import secrets
import weakref
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from omni_backend.sharing.cuda_segment import CudaSegment
from omni_backend.sharing.origin import derive, with_origin
from omni_backend.sharing.protocol import Entry
from omni_backend.sharing.segment import HostSegment, Segment, round_up

ALIGNMENT = 512  # in bytes, of each tensor, as in torch's CUDA allocator
# Small entries are packed into segments of this size. Each segment takes a file descriptor, and whole pages of 2 MiB.
SEGMENT_BYTES = 128 << 20
LARGEST_PACKED_BYTES = SEGMENT_BYTES // 8


class _Place(NamedTuple):
    """Says where a tensor lies within its entry's bytes."""

    start: int
    stop: int
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]


class _Description(NamedTuple):
    pickled: bytes  # the value, with a number in place of each tensor
    places: list[_Place]
    offset: int  # of the entry in its segment
    size: int
    segment_size: int


class SharedMemory:
    """Holds the segments that one process has mapped on one device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._segment_class: type[Segment] = CudaSegment if device.type == "cuda" else HostSegment
        self.segments: dict[str, Segment] = {}
        self._filled: dict[str, int] = {}  # the bytes in use of each segment that this process has allocated
        self._storages: dict[str, weakref.WeakSet[Any]] = defaultdict(weakref.WeakSet)  # of each key's live tensors
        self._sizes: dict[str, int] = {}  # by key

    def write(self, value: object) -> Entry:
        """Copies a value's tensors into a segment."""
        file = io.BytesIO()
        pickler = _Pickler(file)
        pickler.dump(value)
        places = _lay_out(pickler.tensors)
        size = round_up(places[-1].stop, ALIGNMENT) if places else 0
        if not size:
            return Entry(pickle.dumps(_Description(file.getvalue(), places, 0, 0, 0)), segment=None)
        name, offset = self._reserve(size)
        segment = self.segments[name]
        with segment.writing(offset, offset + size):
            for tensor, place in zip(pickler.tensors, places, strict=True):
                self._tensor(segment, offset, place).copy_(tensor.detach())
        return Entry(pickle.dumps(_Description(file.getvalue(), places, offset, size, segment.size)), name)

    def read(self, key: str, entry: Entry, descriptor: int | None = None) -> Any:
        """Builds an entry's value, whose tensors point into its segment. It takes over the segment's descriptor."""
        description: _Description = pickle.loads(entry.description)
        segment = None
        if entry.segment:
            segment = self._mapped(entry.segment, description.segment_size, descriptor)
            segment.prefault(description.offset, description.offset + description.size)
        tensors = []
        for number, place in enumerate(description.places):
            tensor = self._tensor(segment, description.offset, place)
            self._storages[key].add(tensor.untyped_storage())
            tensors.append(with_origin(tensor, derive(key, number)))
        self._sizes[key] = description.size
        return _Unpickler(description.pickled, tensors).load()

    def is_in_use(self, key: str) -> bool:
        """Tells whether one of the tensors that `read` has returned for this key is still alive."""
        return bool(self._storages[key])

    def keep_only(self, names: Collection[str | None]) -> None:
        """Unmaps all other segments."""
        for name in self.segments.keys() - set(names):
            self.segments.pop(name).close()
            self._filled.pop(name, None)

    def size_of(self, key: str) -> int:
        return self._sizes[key]

    def bytes_of(self, entries: Mapping[str, Entry]) -> int:
        """Returns the memory that these entries take. The segments that this process has allocated count whole."""
        own = sum(self.segments[name].size for name in self._filled)
        return own + sum(self._sizes[key] for key, entry in entries.items() if entry.segment not in self._filled)

    def _reserve(self, size: int) -> tuple[str, int]:
        """Returns a segment's name, and the offset of `size` free bytes in it."""
        with_room = (name for name, filled in self._filled.items() if filled + size <= self.segments[name].size)
        is_packed = size <= LARGEST_PACKED_BYTES
        name = next(with_room, None) if is_packed else None
        if name is None:
            name = secrets.token_hex(8)
            self.segments[name] = self._segment_class.allocate(SEGMENT_BYTES if is_packed else size, self._device)
        offset = self._filled.get(name, 0)
        self._filled[name] = offset + size
        return name, offset

    def _mapped(self, name: str, size: int, descriptor: int | None) -> Segment:
        if name not in self.segments:
            assert descriptor is not None
            self.segments[name] = self._segment_class(descriptor, size, self._device)
        elif descriptor is not None:
            os.close(descriptor)
        return self.segments[name]

    def _tensor(self, segment: Segment | None, offset: int, place: _Place) -> Tensor:
        if segment is None or place.start == place.stop:
            return torch.empty(place.shape, dtype=place.dtype, device=self._device)
        memory = segment.view(offset + place.start, offset + place.stop)
        return memory.view(place.dtype).as_strided(place.shape, place.strides)


def _lay_out(tensors: list[Tensor]) -> list[_Place]:
    """Puts tensors one after another. Each keeps its order of axes in memory, such as `channels_last`."""
    places = []
    start = 0
    for tensor in tensors:
        strides = torch.empty_like(tensor, device="meta").stride()
        places.append(_Place(start, start + tensor.nbytes, tensor.dtype, tensor.shape, strides))
        start += round_up(tensor.nbytes, ALIGNMENT)
    return places


class _Pickler(pickle.Pickler):
    """Pickles a value without its tensors, and lists those."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, Tensor):
            return None
        self.tensors.append(value)
        return len(self.tensors) - 1


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, tensors: list[Tensor]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._tensors = tensors

    def persistent_load(self, number: int) -> Tensor:
        return self._tensors[number]
