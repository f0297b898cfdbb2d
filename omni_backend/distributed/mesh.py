"""Joins this process to a replica's other ranks, with torch.distributed."""

import os
from collections.abc import Callable
from dataclasses import astuple
from datetime import timedelta
from weakref import WeakSet

import torch
from torch import distributed as dist
from torch.distributed import distributed_c10d
from torch.distributed.device_mesh import DeviceMesh

from omni_backend.config.parallel import ParallelConfig

COLLECTIVE_SECONDS = 600


class Rank:
    """Holds this process's position among a replica's ranks, and their process groups."""

    mesh: DeviceMesh
    # Only the first rank has these two.
    tell: Callable[[object], None]  # sends a command to all other ranks
    give_up: Callable[[str], None]  # ends the other ranks, and fails the stage

    def __init__(self, parallel: ParallelConfig, number: int) -> None:
        self.parallel = parallel
        self.number = number
        self.place = parallel.place(number)  # its index in each kind of parallelism
        self.graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()  # those that may have captured a collective

    def join(self, store: str, device: torch.device) -> None:
        """Returns when all ranks have joined. `store` is the file in which they find each other."""
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ[variable] = "lo"  # all ranks are on one host
        parallel = self.parallel
        on_gpu = device.type == "cuda"
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            init_method=f"file://{store}",
            rank=self.number,
            world_size=parallel.ranks,
            timeout=timedelta(seconds=COLLECTIVE_SECONDS),
            device_id=device if on_gpu else None,
        )
        # The expert and the tensor ranks together split the heads, so they form one axis.
        ranks = torch.arange(parallel.ranks).view(astuple(parallel)).flatten(-2)
        self.mesh = DeviceMesh(device.type, ranks, mesh_dim_names=("cfg", "pipeline", "sequence", "heads"))

    def leave(self) -> None:
        """Ends the process group without waiting for the other ranks, which may be dead."""
        for graph in self.graphs:  # NCCL does not end a communicator while a graph holds one of its collectives
            graph.reset()
        if hasattr(self, "mesh") and dist.is_initialized():
            distributed_c10d._abort_process_group()
