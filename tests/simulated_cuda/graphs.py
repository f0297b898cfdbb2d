"""Capture and replay. A replay does the captured work on the captured memory, and runs none of the program's code."""

import weakref
from contextlib import contextmanager

import torch

from tests.simulated_cuda import streams
from tests.simulated_cuda.state import fail, lock
from tests.simulated_cuda.streams import thread


class MemoryPool:
    """The memory of the graphs that share a pool."""

    def __init__(self):
        self.storages = weakref.WeakKeyDictionary()  # of the allocations that were made in a capture and are in use

    def poison(self):
        """The graphs of a pool write over each other's outputs, so an output is good only until the next replay."""
        for storage in list(self.storages.values()):
            storage.fill_(255)


class CUDAGraph:
    def __init__(self):
        self.pool = None
        self.device = None
        self.reset()

    def reset(self):
        self.has_collectives = False
        self._work = []
        self._accesses = {}  # to memory from before the capture; each has the line that allocated that memory
        self._frozen = []  # each host tensor that an op took as a number, with its value at the capture

    def add(self, work, reads, writes):
        self._work.append(work)
        for tensors, writing in ((reads, False), (writes, True)):
            for tensor in tensors:
                allocation = tensor.allocation
                if not allocation.made_in_capture:
                    self._accesses[weakref.ref(allocation), tensor.byte_range(), writing] = allocation.line

    def freeze(self, host_tensor):
        """A kernel's arguments are captured by value, so a replay sees no later change of a number on the host."""
        value = host_tensor.clone()
        self._frozen.append((host_tensor, value))
        return value

    def replay(self):
        with lock, torch.inference_mode():
            if not self._work:
                fail("this graph is empty, or has been reset")
            if not all(host_tensor.equal(value) for host_tensor, value in self._frozen):
                fail("a number on the host has changed since a graph froze its value")
            streams.launch("graph replay", self.device, [], [], None)
            stream = streams.current_stream(self.device)
            for (reference, byte_range, writes), line in self._accesses.items():
                allocation = reference()
                if allocation is None:
                    fail(f"a graph uses the tensor that was made at {line}, which has been freed")
                streams.access(stream, allocation, byte_range, writes)
            self.pool.poison()
            for work in self._work:
                work()


@contextmanager
def capture(graph, pool=None, stream=None, capture_error_mode="global"):
    streams.synchronize()
    with streams.using_stream(stream or streams.Stream()):
        graph.device = thread.device
        graph.pool = pool or MemoryPool()
        thread.capture = graph
        try:
            yield
        finally:
            thread.capture = None
