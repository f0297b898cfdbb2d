"""Times the real stages' steps, one at a time, as if each stage had a device to itself."""

import random
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from operator import eq
from statistics import mean
from typing import Any

from msgspec.structs import replace

from omni_backend.config.query import Query
from omni_backend.config.settings import PipelineConfig
from omni_backend.engine.core import StageCore
from omni_backend.errors import Code, RequestError, StartError
from omni_backend.executor.result import Result
from omni_backend.local_pipeline import LocalPipeline
from omni_backend.messages import Add
from omni_backend.plan.prompts import WORDS, random_prompt
from omni_backend.plan.times import Curve, SequenceTokens, StageTimes, Times, fixed_settings, size_of
from omni_backend.scheduler.request import RequestSpec
from omni_backend.worker.build import Parts

STEPS_AT_EACH_SIZE = 10
IMAGE_SECONDS = 2  # the least, at each batch size
_SKIPPED = RequestError(Code.CANCELLED, "only the prompt is being timed")


class _Stopwatch:
    """Stands between an engine and its worker."""

    def __init__(self, parts: Parts, core: StageCore, before: StageCore | None, alone: threading.Lock) -> None:
        self.parts, self.scheduler, self._before, self._alone = parts, core.scheduler, before, alone
        self.samples: dict[str, list[tuple[int, float]]] = defaultdict(list)
        self.skipping = False
        self._spent: dict[str, float] = {}
        for owner, name in ((core, "plan"), (core, "complete"), (parts.worker, "collect"), (parts.worker, "render")):
            setattr(owner, name, self._timed(name, getattr(owner, name)))
        self._batches: deque[Any] = deque()
        self._submit, self._collect, self._render = parts.worker.submit, parts.worker.collect, parts.worker.render
        vars(parts.worker).update(submit=self.submit, collect=self.collect, render=self.render)

    def _timed(self, name: str, action: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            started = time.perf_counter()
            result = action(*arguments)
            self._spent[name] = time.perf_counter() - started
            return result

        return timed

    def submit(self, batch: Any) -> None:
        self._batches.append(batch)
        self._submit([] if self.skipping else batch)

    def collect(self) -> list[Result]:
        batch = self._batches.popleft()
        if self.skipping:
            self._collect()
            return [Result(error=_SKIPPED)] * len(batch)
        while self._before and self._before.scheduler.requests and not self._before.holds.full:
            time.sleep(0.01)  # so that a burst comes to this stage as one batch
        with self._alone:
            results = self._collect()
        tokens, requests = size_of([work for work, _ in batch], self.parts.identity.role)
        if not (tokens and requests):
            seconds = sum(self._spent.get(name, 0) for name in ("complete", "plan", "collect"))
            self.samples["prefill" if tokens else "step"].append((tokens or requests, seconds))
        return results

    def render(self, output: Any) -> Any:
        with self._alone:
            payload = self._render(output)
        self.samples["render"].append((1, self._spent["render"]))
        return payload


def fit(samples: Sequence[tuple[int, float]]) -> Curve:
    """A point for each power of two. Its slowest sample is left out, since a first use pays for warming up."""
    groups = defaultdict(list)
    for size, seconds in sorted(samples, key=lambda sample: sample[1] / sample[0]):
        groups[(size - 1).bit_length()].append((size, seconds))
    kept = (zip(*(group[:-1] or group), strict=True) for _, group in sorted(groups.items()))
    return tuple((round(mean(sizes)), round(mean(seconds), 6)) for sizes, seconds in kept)


def measure(pipeline: PipelineConfig, prompt_tokens: int, parameters: Mapping[str, Any]) -> Times:
    single = replace(pipeline, stages={name: replace(each, num_replicas=1) for name, each in pipeline.stages.items()})
    with LocalPipeline(single) as local:
        try:
            return _Trial(single, local, parameters).run(prompt_tokens)
        except RequestError as error:
            raise StartError(f"the request failed: {error}") from None


class _Trial:
    def __init__(self, pipeline: PipelineConfig, local: LocalPipeline, parameters: Mapping[str, Any]) -> None:
        self._pipeline, self._local, self._parameters, self._rng = pipeline, local, parameters, random.Random(0)
        alone, cores = threading.Lock(), [stage.engine.core for stage in local.stages.values()]
        self._watches = [
            _Stopwatch(stage.parts, core, before, alone)
            for stage, core, before in zip(local.stages.values(), cores, [None, *cores], strict=False)
        ]

    def run(self, length: int) -> Times:
        job, other = (self._job(" ".join([word] * length)) for word in WORDS[1:3])
        pairs = zip(job.rows, other.rows, strict=True)
        shared = [sum(takewhile(bool, map(eq, one.tokens, two.tokens))) for one, two in pairs]
        last = self._watches[-1].scheduler
        most = min(last.limits.max_num_seqs, last.pool.size // last.limits.final_pages(job))
        (self._draw if job.steps else self._write)(job, length, most)
        self._prefill(length, len(job.rows[0].tokens))
        place = self._watches[-1].parts.worker.placement
        device = f"{place.threads} CPU thread(s)" if place.device.type == "cpu" else "a GPU"
        return Times(
            1,
            f"measured on {device} for each rank, in {place.dtype_name}",
            ", ".join([f"{length} prompt tokens", *(f"{key}={value}" for key, value in self._parameters.items())]),
            last.limits.block_size,
            tuple(SequenceTokens(same, len(seq.tokens) - same) for same, seq in zip(shared, job.rows, strict=True)),
            job.steps or job.max_new_tokens,
            tuple(map(self._stage_times, self._pipeline.stages, self._watches)),
            job.step_tokens,
        )

    def _job(self, prompt: str) -> RequestSpec:
        """As the last stage gets it."""
        query, job = Query(self._pipeline.params(**self._parameters), 0, prompt), RequestSpec(())
        for watch in self._watches:
            job, _ = watch.parts.worker.runner.prepare(Add("trial", query, 0.0, seqs=job.rows))
            watch.scheduler.limits.check(job, watch.scheduler.pool.size)
        return job

    def _burst(self, length: int, changes: Sequence[Mapping[str, Any]]) -> None:
        room = min(stage.max_num_seqs + stage.max_queue_size for stage in self._pipeline.stages.values())
        requests = [(random_prompt(self._rng, length), {**self._parameters, **each}) for each in changes]
        for responses in [self._local.submit(prompt, **parameters) for prompt, parameters in requests[:room]]:
            try:
                responses.last()
            except RequestError as error:
                if error.code is not Code.CANCELLED:  # as _SKIPPED is
                    raise

    def _draw(self, job: RequestSpec, length: int, most: int) -> None:
        limits = self._watches[-1].scheduler.limits
        tokens = min(limits.max_num_batched_tokens, int(1.5 * (limits.saturation or limits.max_num_batched_tokens)))
        self._burst(length, [{"num_inference_steps": 1}])
        for size in _doubling(min(most, tokens // job.step_tokens)):
            end = time.monotonic() + IMAGE_SECONDS
            while time.monotonic() < end:
                self._burst(length, [{}] * size)

    def _write(self, job: RequestSpec, length: int, most: int) -> None:
        """One burst, whose rows are as long as half way through an answer. Every few steps, half of it ends."""
        limits, most = self._watches[0].scheduler.limits, max(most, 1)
        middle = length + job.max_new_tokens // 2
        joining = 2 + most * middle // limits.max_num_batched_tokens
        halvings = ((most - 1).bit_length() + 1 - index.bit_length() for index in range(most))
        common = {"ignore_eos": True, "fit_max_tokens": True}
        changes = [common | {"max_tokens": joining + STEPS_AT_EACH_SIZE * count} for count in halvings]
        self._burst(max(middle - joining - STEPS_AT_EACH_SIZE, length), changes)

    def _prefill(self, length: int, tokens: int) -> None:
        first, last = self._watches[0], self._watches[-1]
        limits, last.skipping = first.scheduler.limits, last is not first
        brief = {} if self._pipeline.kind == "image" else {"max_tokens": 1}
        first.samples["prefill"].clear()
        sizes = _doubling(min(limits.max_num_seqs, -(-limits.max_num_batched_tokens // tokens)))
        for words, size in [(1, 1), (length, 1)] * 3 + [(length, size + 1) for size in sizes[::-2]]:
            self._burst(words, [brief] * size)  # the first to come runs alone, and the others together

    def _stage_times(self, name: str, watch: _Stopwatch) -> StageTimes:
        config, scheduler, role = self._pipeline.stages[name], watch.scheduler, self._pipeline.role(name)
        render, rank_workers = fit(watch.samples["render"]), watch.parts.rank_workers
        layouts = [watch.parts.worker.cache.layout, *(rank_workers.layouts if rank_workers else ())]
        return StageTimes(
            name,
            self._pipeline.model_of(name),
            scheduler.pool.size,
            sum(layout.page_bytes for layout in layouts) // config.parallel.cfg,  # a row lies in one lane
            scheduler.limits.max_num_batched_tokens,
            fixed_settings(config),
            () if role.consumes else fit(watch.samples["prefill"]),
            fit(watch.samples["step"]),
            render[0][1] if render else 0.0,
            scheduler.limits.saturation,
        )


def _doubling(most: int) -> list[int]:
    return [1 << power for power in range(max(most - 1, 0).bit_length())] + [max(most, 1)]
