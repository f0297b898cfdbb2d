"""The scheduler suite: a step's bookkeeping must not grow with the queue."""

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

RUNNING, STEPS, ENDING = 256, 256, 2  # so many end in each step, and as many join the batch and the queue


def _steps(waiting: int, number: int) -> Timed:
    limits = Limits(16, RUNNING, 1 << 20, 4096, waiting, 1)
    scheduler, rng, arrivals = Scheduler[Request](PagePool(1 << 14), limits), random.Random(number), count()

    def arrive() -> None:
        arrival = next(arrivals)
        request = Request(str(arrival), rng.randrange(3), arrival)
        scheduler.accept(request)
        scheduler.enqueue(request, RequestSpec((SequenceSpec((arrival,) * 128),), max_new_tokens=512), 0)

    for _ in range(RUNNING + waiting):
        arrive()
    sizes, started = [], 0.0
    for step in range(STEPS + 1):
        plan = scheduler.plan(0)
        for scheduled in plan.scheduled:
            scheduler.complete(scheduler.requests[scheduled.request_id], scheduled, token=1)
        for scheduled in rng.sample(plan.scheduled, ENDING):
            scheduler.finish(scheduler.requests[scheduled.request_id])
            arrive()
        sizes.append(len(plan.scheduled))
        started = started if step else time.perf_counter()
    return Timed(time.perf_counter() - started, set(sizes))


def _compare(ours: list[set[int]], theirs: list[set[int]]) -> str:
    if not ours[-1] == theirs[-1] == {RUNNING}:
        raise Disagreement(f"steps had {ours[-1]} and {theirs[-1]} requests")
    return f"{ENDING} end and {ENDING} arrive in each step"


def run(options: Options) -> Iterator[Figure]:
    runners = {OURS: partial(_steps, 10_000), "100 waiting": partial(_steps, 100)}
    yield contest(
        "scheduler", f"a step, {RUNNING} running, 10,000 waiting", "ms", STEPS, runners, _compare, options.rounds
    )
