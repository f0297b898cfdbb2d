"""NCCL's rules. The ranks are real processes, and gloo moves their tensors."""

import weakref
from functools import partial

import torch
from torch import distributed as dist
from torch.distributed import distributed_c10d
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._pytree import tree_leaves

from tests.simulated_cuda.state import fail, lock
from tests.simulated_cuda.streams import launch, thread
from tests.simulated_cuda.tensor import on_host

COLLECTIVES = ("all_gather", "all_reduce", "all_to_all_single", "broadcast", "recv", "reduce", "send")

_backend = None  # that the program has asked for; stages on the CPU ask for gloo
_graphs = weakref.WeakSet()  # those that have captured a collective
_init_process_group = dist.init_process_group
_init_device_mesh = DeviceMesh.__init__


def install():
    for name in COLLECTIVES:
        setattr(dist, name, partial(_collective, getattr(dist, name)))
    dist.init_process_group = _start_group
    dist.destroy_process_group = partial(_end_group, dist.destroy_process_group)
    distributed_c10d._abort_process_group = partial(_end_group, distributed_c10d._abort_process_group)
    DeviceMesh.__init__ = _start_mesh


def _start_group(backend, device_id=None, **options):
    global _backend
    _backend = backend
    _init_process_group("gloo", **options)


def _start_mesh(mesh, device_type, *args, **kwargs):
    _init_device_mesh(mesh, "cpu", *args, **kwargs)


def _collective(function, *args, **kwargs):
    if _backend != "nccl":
        return function(*args, **kwargs)
    tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
    for tensor in tensors:
        if tensor.device != torch.device("cuda", thread.device) or not tensor.is_contiguous():
            fail(f"NCCL's {function.__name__} takes only contiguous tensors on this rank's GPU")
    work = partial(function, *on_host(args), **kwargs)
    with lock:
        launch(function.__name__, thread.device, [], tensors, work)
    if thread.capture:
        thread.capture.has_collectives = True
        _graphs.add(thread.capture)
    else:
        work()


def _end_group(function):
    alive = [graph for graph in _graphs if graph.has_collectives]
    _graphs.clear()
    function()
    if alive:
        fail(f"NCCL would wait for ever for {len(alive)} graph(s) that still hold its collectives")
