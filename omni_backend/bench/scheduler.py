"""Checks that the scheduler's time for a step does not grow with the length of the queue."""

import random
import time
from collections.abc import Iterator
from functools import partial
from itertools import count

from omni_backend.bench.contest import OURS, Disagreement, Figure, Timed, contest
from omni_backend.bench.options import Options
from omni_backend.kv.pool import PagePool
from omni_backend.kv.sequences import SequenceSpec
from omni_backend.scheduler.limits import Limits
from omni_backend.scheduler.request import Request, RequestSpec
from omni_backend.scheduler.scheduler import Scheduler

RUNNING = 256
STEPS = 256
ENDING = 2  # this many requests end in each step, and as many join the batch and the queue


def _steps(waiting: int, number: int) -> Timed:
    """Times the scheduler's steps beside a queue of `waiting` requests. The output is the set of batch sizes."""
    limits = Limits(
        block_size=16,
        max_num_seqs=RUNNING,
        max_num_batched_tokens=1 << 20,
        max_model_len=4096,
        max_queue_size=waiting,
        max_rows_per_request=1,
    )
    scheduler = Scheduler[Request](PagePool(1 << 14), limits)
    rng = random.Random(number)
    arrivals = count()

    def arrive() -> None:
        arrival = next(arrivals)
        request = Request(str(arrival), rng.randrange(3), arrival)
        scheduler.accept(request)
        scheduler.enqueue(request, RequestSpec((SequenceSpec((arrival,) * 128),), max_new_tokens=512), 0)

    def step() -> int:
        plan = scheduler.plan(0)
        for scheduled in plan.scheduled:
            scheduler.complete(scheduler.requests[scheduled.request_id], scheduled, token=1)
        for scheduled in rng.sample(plan.scheduled, ENDING):
            scheduler.finish(scheduler.requests[scheduled.request_id])
            arrive()
        return len(plan.scheduled)

    for _ in range(RUNNING + waiting):
        arrive()
    sizes = {step()}  # the first step admits the whole batch, and is not timed
    started = time.perf_counter()
    for _ in range(STEPS):
        sizes.add(step())
    return Timed(time.perf_counter() - started, sizes)


def _compare(ours: list[set[int]], theirs: list[set[int]]) -> str:
    if not ours[-1] == theirs[-1] == {RUNNING}:
        raise Disagreement(f"steps had {ours[-1]} and {theirs[-1]} requests")
    return f"{ENDING} end and {ENDING} arrive in each step"


def run(options: Options) -> Iterator[Figure]:
    runners = {OURS: partial(_steps, 10_000), "100 waiting": partial(_steps, 100)}
    work = f"a step, {RUNNING} running, 10,000 waiting"
    yield contest("scheduler", work, "ms", STEPS, runners, _compare, options.rounds)
