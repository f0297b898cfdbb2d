"""Runs a program of kernels on a team of threads.

Every thread runs every kernel. A kernel is one or more phases, and the threads share out each phase's tasks. A phase
ends when its tasks are done, not when every thread has arrived, so a thread that has lost its core to another process
seldom holds up the rest. Such a thread goes through the finished phases later, and finds no task in them. Therefore a
phase's number of tasks must not depend on anything that a kernel writes.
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

SHARES_PER_THREAD = 3
SPINS_BEFORE_SLEEP = 4000
SLEEP_MICROSECONDS = 20
NO_TASK = -1
IS_X86 = llvm.get_process_triple().startswith("x86_64")

# These are indices into a worker's own state. Tasks are numbered through all phases of the program.
FIRST_TASK = 0  # of the current phase
END_TASK = 1
TAKEN = 2  # the tasks of the current phase that this thread has reserved
NEXT_RESERVED = 3  # the bounds of those that it has yet to run
END_RESERVED = 4
THREAD_INDEX = 5
STATE_SIZE = 6


class Worker(NamedTuple):
    """One thread of the team."""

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
    """Returns what was there, which is `expected` if the value was stored."""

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
    worker.state[FIRST_TASK] = worker.state[END_TASK]
    worker.state[END_TASK] += count
    worker.state[TAKEN] = 0


@jit
def _reserve(worker: Worker) -> None:
    """Reserves a share of the phase's remaining tasks, if there are any.

    An update of the shared counter can cost as much as a small task. So the shares start large, and they shrink to
    single tasks, which lets the threads finish together.
    """
    claimed = offset(worker.program, CLAIMED)
    first = worker.state[END_RESERVED]  # only a guess, since reading the counter would fetch its cache line twice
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
    """Returns a task of the current phase, or NO_TASK if none is left. One thread's tasks come in rising order."""
    if worker.state[NEXT_RESERVED] == worker.state[END_RESERVED]:
        _reserve(worker)
    task = worker.state[NEXT_RESERVED]
    if task == worker.state[END_RESERVED]:
        return NO_TASK
    worker.state[NEXT_RESERVED] = task + 1
    return task - worker.state[FIRST_TASK]


@jit
def close_phase(worker: Worker) -> None:
    """Waits until all of the phase's tasks are done."""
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
    """Yields this thread's share of a phase's tasks. The loop over it must not be left early."""
    open_phase(worker, count)
    task = claim(worker)
    while task != NO_TASK:
        yield task
        task = claim(worker)
    close_phase(worker)


@inline
def checked(worker: Worker, index: int, size: int) -> int:
    """Returns an index that was read from a tensor. One that is out of range becomes 0, and makes the program fail."""
    if 0 <= index < size:
        return index
    worker.program[FAILED] = 1
    return 0


def run_program(program: Ints) -> None:
    state = stack_ints(STATE_SIZE)
    state[END_TASK] = 0
    state[NEXT_RESERVED] = 0
    state[END_RESERVED] = 0
    state[THREAD_INDEX] = _atomic_add(offset(program, STARTED), 1)
    instruction = offset(program, HEADER_SIZE)
    for _ in range(program[INSTRUCTIONS]):
        _call_kernel(instruction[KERNEL_ADDRESS], program, state, offset(instruction, ARGUMENTS))
        instruction = offset(instruction, instruction[INSTRUCTION_SIZE])
