"""The simulated hardware, and the record of what a program has done on it."""

import sys
import threading
from collections import Counter
from dataclasses import dataclass, field

PRODUCT = "/omni_backend/"
FAULT_PREFIX = "simulated CUDA: "
HARDWARE_VARIABLE = "SIMULATED_CUDA"  # for child processes: JSON with the fields of `Hardware`
H100_BYTES = 81_079 << 20  # what CUDA reports of an "80 GB" card
# These only pass a call on, so a record names their caller.
HELPERS = ("/ops/device.py", "/ops/kernels/launch.py")


@dataclass
class Hardware:
    gpus: int = 2
    capability: tuple = (9, 0)
    memory_bytes: int = H100_BYTES
    used_by_others: int = 0  # bytes of the first GPU
    # An H100 has 132. Kernels size their grids by this number, and the interpreter takes time for each program.
    multiprocessors: int = 2


@dataclass(frozen=True)
class Wait:
    thread: int
    functions: tuple  # the product's that were running, the innermost first, such as "worker/worker.py:collect"


@dataclass
class Record:
    faults: list = field(default_factory=list)  # every error, since a stage catches most of what its steps raise
    waits: list = field(default_factory=list)  # a Wait for each time that the host has waited for a device
    launches: list = field(default_factory=list)  # the name of each op, kernel, copy and graph replay
    compiled: dict = field(default_factory=dict)  # each kernel variant, and the line that first launched it
    cudnn_plans: Counter = field(default_factory=Counter)  # the uses of each (thread, op, shapes and strides)

    def clear(self):
        for entries in vars(self).values():
            entries.clear()


hardware = Hardware()
record = Record()
lock = threading.RLock()  # one op runs at a time, whichever thread launches it


class CudaError(RuntimeError):
    """The program has broken one of CUDA's rules."""


def fail(message):
    """Records a fault and raises it. It is also printed, so that it shows in a server's log."""
    fault = f"{FAULT_PREFIX}{message} (at {product_line()})"
    record.faults.append(fault)
    print(fault, file=sys.stderr, flush=True)
    raise CudaError(fault)


def product_frames():
    """Yields the file and the frame of each of the product's functions that is running, the innermost first."""
    frame = sys._getframe(1)
    while frame:
        path = frame.f_code.co_filename
        if PRODUCT in path and not path.endswith(HELPERS):
            yield path.rpartition(PRODUCT)[2], frame
        frame = frame.f_back


def product_line():
    """Returns the innermost line of the product that is running, such as `runners/graphs.py:97`."""
    for file, frame in product_frames():
        return f"{file}:{frame.f_lineno}"
    return "a line outside the product"


def record_wait():
    functions = tuple(f"{file}:{frame.f_code.co_name}" for file, frame in product_frames())
    record.waits.append(Wait(threading.get_ident(), functions))
