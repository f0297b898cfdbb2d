"""Runs a program of kernels on an OpenMP team of threads, and divides each kernel's work among them.

Every thread calls every kernel. A kernel consists of one or more phases. A phase is a parallel loop over independent
tasks, which the threads claim from a shared counter.

A phase ends when all its tasks are done. Unlike a barrier, it does not wait for every thread to arrive. So a thread
that the OS has preempted delays the others only if it holds a task. When that thread resumes, it passes through the
finished phases and finds no tasks left in them.

A phase's number of tasks must not depend on anything that a kernel writes. All threads must compute the same number,
and a late thread computes it after later kernels may have overwritten the data.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from llvmlite import binding as llvm
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from omni_backend.ops.native.arguments import (
    ARGUMENTS,
    CLAIMED,
    FAILED,
    FINISHED,
    HEADER_SIZE,
    INSTRUCTION_SIZE,
    INSTRUCTIONS,
    KERNEL_ADDRESS,
    STARTED,
    THREADS,
    Ints,
)
from omni_backend.ops.native.kernels.language import inline, jit, offset, stack_ints

SHARES_PER_THREAD = 3  # a thread reserves 1 / (SHARES_PER_THREAD * threads) of the remaining tasks at a time
SPINS_BEFORE_SLEEP = 4000
SLEEP_MICROSECONDS = 20
NO_TASK = -1
IS_X86 = llvm.get_process_triple().startswith("x86_64")

# These are indices into `Worker.state`. Task numbers there do not restart at a phase: they count through the program.
FIRST_TASK = 0  # the first task of the current phase
END_TASK = 1  # one past the last task of the current phase
TAKEN = 2  # how many tasks of the current phase this thread has reserved
NEXT_RESERVED = 3  # the next task that this thread has reserved and not yet started
END_RESERVED = 4  # one past the last task that this thread has reserved
THREAD_INDEX = 5
STATE_SIZE = 6


class Worker(NamedTuple):
    """Represents one thread of the team. All threads share `program`, and each has its own `state`."""

    program: Ints
    state: Ints


_usleep = types.ExternalFunction("usleep", types.int32(types.uint32))


@intrinsic
def _atomic_load(_: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda context, builder, signature, args: builder.load_atomic(args[0], "acquire", 8)


@intrinsic
def _atomic_add(_: Any, pointer: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", args[0], args[1], "acq_rel")

    return types.int64(pointer, types.int64), generate


@intrinsic
def _compare_and_swap(_: Any, pointer: Any, expected: Any, value: Any) -> Any:
    """Atomically stores `value` if the pointer's target equals `expected`. Returns the target's previous value."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(args[0], args[1], args[2], "acq_rel", "acquire"), 0)

    return types.int64(pointer, types.int64, types.int64), generate


@intrinsic
def _pause(_: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if IS_X86:
            kind = ir.FunctionType(ir.VoidType(), [])
            builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.sse2.pause"), [])

    return types.none(), generate


@intrinsic
def _call_kernel(_: Any, address: Any, program: Any, state: Any, arguments: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [pointer.type for pointer in args[1:]])
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), args[1:])

    return types.none(address, program, state, arguments), generate


@inline
def thread_index(worker: Worker) -> int:
    return worker.state[THREAD_INDEX]


@inline
def open_phase(worker: Worker, count: int) -> None:
    """Starts a phase of `count` tasks. The caller must `claim` tasks until none is left, and then `close_phase`."""
    worker.state[FIRST_TASK] = worker.state[END_TASK]
    worker.state[END_TASK] += count
    worker.state[TAKEN] = 0


@jit
def _reserve(worker: Worker) -> None:
    """Reserves a share of the phase's remaining tasks, if there are any.

    This works like OpenMP's guided schedule. The first shares are large, because an update of the shared counter can
    cost as much as a small task. The last shares are single tasks, so that the threads finish at about the same time.
    """
    claimed = offset(worker.program, CLAIMED)
    # Guess that the counter is where this thread left it. If not, the compare-and-swap fails and returns the true
    # value. Reading the counter first would fetch its cache line twice, once to read and once to write.
    first = worker.state[END_RESERVED]
    end = first
    while first < worker.state[END_TASK]:
        remaining = worker.state[END_TASK] - first
        end = first + max(remaining // (SHARES_PER_THREAD * worker.program[THREADS]), 1)
        found = _compare_and_swap(claimed, first, end)
        if found == first:
            break
        first = found
        end = found
    worker.state[NEXT_RESERVED] = first
    worker.state[END_RESERVED] = end
    worker.state[TAKEN] += end - first


@inline
def claim(worker: Worker) -> int:
    """Returns the index within the phase of this thread's next task, or NO_TASK if none is left.

    A thread gets its tasks in increasing order.
    """
    if worker.state[NEXT_RESERVED] == worker.state[END_RESERVED]:
        _reserve(worker)
    task = worker.state[NEXT_RESERVED]
    if task == worker.state[END_RESERVED]:
        return NO_TASK
    worker.state[NEXT_RESERVED] = task + 1
    return task - worker.state[FIRST_TASK]


@jit
def close_phase(worker: Worker) -> None:
    """Reports this thread's tasks as done, and waits until all of the phase's tasks are done."""
    finished = offset(worker.program, FINISHED)
    if worker.state[TAKEN]:
        _atomic_add(finished, worker.state[TAKEN])
    spins = 0
    while _atomic_load(finished) < worker.state[END_TASK]:
        _pause()
        spins += 1
        if spins > SPINS_BEFORE_SLEEP:  # the thread that we wait for may need this core
            _usleep(SLEEP_MICROSECONDS)


@jit
def tasks(worker: Worker, count: int) -> Iterator[int]:
    """Runs a phase of `count` tasks, and yields the indices of those that this thread claims.

    Do not `break` or `return` from the loop. The phase would never be closed, and the other threads would wait forever.
    """
    open_phase(worker, count)
    task = claim(worker)
    while task != NO_TASK:
        yield task
        task = claim(worker)
    close_phase(worker)


@inline
def checked(worker: Worker, index: int, size: int) -> int:
    """Bounds-checks an index that was read from a tensor, and returns it.

    A kernel cannot raise. So for an index that is out of range, this returns 0 and sets the program's FAILED flag.
    `launch.py` then raises a ValueError after the program has ended.
    """
    if 0 <= index < size:
        return index
    worker.program[FAILED] = 1
    return 0


def run_program(program: Ints) -> None:
    """Calls the program's kernels in order. This is the entry point that `launch.py` runs on every thread."""
    state = stack_ints(STATE_SIZE)
    state[END_TASK] = 0
    state[NEXT_RESERVED] = 0
    state[END_RESERVED] = 0
    state[THREAD_INDEX] = _atomic_add(offset(program, STARTED), 1)
    instruction = offset(program, HEADER_SIZE)
    for _ in range(program[INSTRUCTIONS]):
        _call_kernel(instruction[KERNEL_ADDRESS], program, state, offset(instruction, ARGUMENTS))
        instruction = offset(instruction, instruction[INSTRUCTION_SIZE])
