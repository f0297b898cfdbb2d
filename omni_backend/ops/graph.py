"""Captures a function as a CUDA graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from omni_backend.ops.device import Placement


class GraphPool:
    """Captures graphs that share their memory. So a graph's output is valid only until the next replay of any."""

    def __init__(self, placement: Placement) -> None:
        self._pool: Any = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(placement.device)
        self._rank = placement.rank

    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Returns a function that replays `function`, which must read only static buffers."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            function()  # kernels compile and libraries allocate at their first use, which a capture forbids
        torch.cuda.current_stream().wait_stream(self._stream)
        graph = torch.cuda.CUDAGraph()
        if self._rank:
            self._rank.graphs.add(graph)
        with torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"):
            output = function()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay
