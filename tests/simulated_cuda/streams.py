"""Streams and events.

Work runs as soon as it is launched, so its order is checked and not played out. Each stream has a vector clock, which
says how many launches of every stream are certain to be over before its next one starts. Two accesses to the same
bytes race if one of them writes and the clocks do not order them.
"""

import threading
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import torch

from tests.simulated_cuda.state import fail, lock, record, record_wait


class _ThreadState(threading.local):
    def __init__(self):
        self.device = 0  # as in CUDA, every new thread starts on the first GPU
        self.streams = {}  # the current stream of each device, where it is not the default one
        self.capture = None  # the graph that this thread is capturing


class _Completion(NamedTuple):
    """What becomes visible to the host once it has waited for one launch."""

    stream: "Stream"
    launch_number: int
    action: Callable


thread = _ThreadState()
_host_clock = Counter()  # the launches of each stream that the host has waited for
_completions = []
_all_streams = weakref.WeakSet()
_sync_debug_mode = "default"


def set_sync_debug_mode(mode):
    global _sync_debug_mode
    _sync_debug_mode = mode


def device_index(device=None):
    if device is not None and not isinstance(device, int):
        device = torch.device(device).index
    return thread.device if device is None else device


def set_device(device):
    thread.device = device_index(device)


class Event:
    def __init__(self, **options):
        self.clock = Counter()

    def record(self, stream=None):
        with lock:
            self.clock = Counter((stream or current_stream()).clock)

    def synchronize(self):
        if thread.capture:
            fail("the host cannot wait for the device while a graph is being captured")
        with lock, torch.inference_mode():
            record_wait()
            _host_clock.update(self.clock - _host_clock)
            due = [each for each in _completions if each.launch_number <= _host_clock[each.stream]]
            _completions[:] = [each for each in _completions if each.launch_number > _host_clock[each.stream]]
            for completion in due:
                completion.action()


class Stream:
    def __init__(self, device=None, **options):
        self.device = torch.device("cuda", device_index(device))
        self.clock = Counter()
        _all_streams.add(self)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        with lock:
            self.clock |= event.clock

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def synchronize(self):
        if _sync_debug_mode == "error":
            fail("this operation makes the host wait for the device")
        self.record_event().synchronize()


_default_stream = cache(Stream)


def current_stream(device=None):
    index = device_index(device)
    return thread.streams.get(index) or _default_stream(index)


@contextmanager
def using_device(device):
    before = thread.device
    set_device(device)
    try:
        yield
    finally:
        thread.device = before


@contextmanager
def using_stream(stream):
    before = thread.streams
    thread.streams = before | {stream.device.index: stream}
    try:
        with using_device(stream.device):
            yield
    finally:
        thread.streams = before


def synchronize(device=None):
    """Waits for all streams of one device."""
    event = Event()
    with lock:
        for stream in _all_streams:
            if stream.device.index == device_index(device):
                event.clock |= stream.clock
    event.synchronize()


def launch(name, device, reads, writes, work):
    """Puts work on the device's current stream, or into the graph that is being captured.

    The caller computes the result itself. `work` computes it again, and is only for a graph's replays.
    """
    if thread.capture:
        thread.capture.add(work, reads, writes)
        return
    stream = current_stream(device)
    stream.clock |= _host_clock
    stream.clock[stream] += 1
    record.launches.append(name)
    for tensor in reads:
        access(stream, tensor.allocation, tensor.byte_range(), writes=False)
    for tensor in writes:
        access(stream, tensor.allocation, tensor.byte_range(), writes=True)


def access(stream, allocation, byte_range, writes):
    """Notes that the stream's latest launch uses these bytes, and fails if that races with another stream."""
    start, end = byte_range
    for other, accesses in allocation.accesses.items():
        if other is stream:
            continue
        for (other_start, other_end, other_writes), launch_number in accesses.items():
            overlaps = other_start < end and start < other_end
            unordered = launch_number > stream.clock[other]
            if overlaps and unordered and (writes or other_writes):
                fail(f"two streams race for the tensor that was made at {allocation.line}")
    allocation.accesses.setdefault(stream, {})[start, end, writes] = stream.clock[stream]


def on_completion(device, action):
    """Runs `action` when the host has waited for the latest launch on the device's current stream."""
    stream = current_stream(device)
    _completions.append(_Completion(stream, stream.clock[stream], action))
