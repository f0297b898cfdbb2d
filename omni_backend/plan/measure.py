"""Times the real stages' steps, one at a time, as if each stage had a device to itself."""

import random
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from math import ceil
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
MIN_SECONDS_AT_EACH_SIZE = 2  # for images
_SKIPPED = RequestError(Code.CANCELLED, "only the prompt is being timed")


class _StepTimer:
    """Times one stage's steps, by wrapping the methods of its core and its worker."""

    def __init__(self, parts: Parts, core: StageCore, previous: StageCore | None, device_lock: threading.Lock) -> None:
        """`previous` is the stage before. All stages share `device_lock`, so that only one computes at a time."""
        self.parts = parts
        self.scheduler = core.scheduler
        self.samples: dict[str, list[tuple[int, float]]] = defaultdict(list)  # sizes and seconds, by kind of step
        self.skipping = False  # if set, the stage fails its requests without computing them
        self._previous = previous
        self._device_lock = device_lock
        self._last_seconds: dict[str, float] = {}
        self._batches: deque[Any] = deque()

        vars(core).update(plan=self._timed("plan", core.plan), complete=self._timed("complete", core.complete))
        self._submit = parts.worker.submit
        self._collect = self._timed("collect", parts.worker.collect)
        self._render = self._timed("render", parts.worker.render)
        vars(parts.worker).update(submit=self.submit, collect=self.collect, render=self.render)

    def _timed(self, name: str, action: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            started = time.perf_counter()
            result = action(*arguments)
            self._last_seconds[name] = time.perf_counter() - started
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
        # Wait for the stage before, so that a burst reaches this stage as one batch.
        while self._previous and self._previous.scheduler.requests and not self._previous.holds.full:
            time.sleep(0.01)
        with self._device_lock:
            results = self._collect()
        prompt_tokens, requests = size_of([scheduled for scheduled, _ in batch], self.parts.identity.role)
        seconds = sum(self._last_seconds.get(name, 0) for name in ("complete", "plan", "collect"))
        # A step that mixes prefill and decode fits neither curve.
        if not prompt_tokens:
            self.samples["step"].append((requests, seconds))
        elif not requests:
            self.samples["prefill"].append((prompt_tokens, seconds))
        return results

    def render(self, output: Any) -> Any:
        with self._device_lock:
            payload = self._render(output)
        self.samples["render"].append((1, self._last_seconds["render"]))
        return payload


def fit(samples: Sequence[tuple[int, float]]) -> Curve:
    """Averages samples of (size, seconds) into one point for each power of two."""
    groups = defaultdict(list)
    for size, seconds in sorted(samples, key=lambda sample: sample[1] / sample[0]):
        groups[(size - 1).bit_length()].append((size, seconds))
    points = []
    for _, group in sorted(groups.items()):
        kept = group[:-1] or group  # the slowest sample has usually paid for warming up
        sizes, times = zip(*kept, strict=True)
        points.append((round(mean(sizes)), round(mean(times), 6)))
    return tuple(points)


def measure(pipeline: PipelineConfig, prompt_tokens: int, parameters: Mapping[str, Any]) -> Times:
    stages = {name: replace(stage, num_replicas=1) for name, stage in pipeline.stages.items()}
    single = replace(pipeline, stages=stages)
    with LocalPipeline(single) as local:
        try:
            return _Measurement(single, local, parameters).run(prompt_tokens)
        except RequestError as error:
            raise StartError(f"the request failed: {error}") from None


class _Measurement:
    """Sends a pipeline bursts of requests that make steps of every size, and collects their times."""

    def __init__(self, pipeline: PipelineConfig, local: LocalPipeline, parameters: Mapping[str, Any]) -> None:
        self._pipeline = pipeline
        self._local = local
        self._parameters = parameters
        self._rng = random.Random(0)
        self._timers: list[_StepTimer] = []
        device_lock = threading.Lock()
        previous = None
        for stage in local.stages.values():
            self._timers.append(_StepTimer(stage.parts, stage.engine.core, previous, device_lock))
            previous = stage.engine.core

    def run(self, prompt_tokens: int) -> Times:
        # Two different prompts show which tokens all requests share.
        spec = self._request_spec(" ".join([WORDS[1]] * prompt_tokens))
        other = self._request_spec(" ".join([WORDS[2]] * prompt_tokens))
        seqs = []
        for seq, other_seq in zip(spec.rows, other.rows, strict=True):
            shared = _common_prefix_length(seq.tokens, other_seq.tokens)
            seqs.append(SequenceTokens(shared=shared, own=len(seq.tokens) - shared))

        last = self._timers[-1].scheduler
        max_batch = min(last.limits.max_num_seqs, last.pool.size // last.limits.final_pages(spec))
        if spec.steps:
            self._time_denoising(spec, prompt_tokens, max_batch)
        else:
            self._time_decoding(spec, prompt_tokens, max(max_batch, 1))
        self._time_prefill(prompt_tokens, len(spec.rows[0].tokens))

        placement = self._timers[-1].parts.worker.placement
        device = f"{placement.threads} CPU thread(s)" if placement.device.type == "cpu" else "a GPU"
        parameters = [f"{key}={value}" for key, value in self._parameters.items()]
        return Times(
            version=1,
            source=f"measured on {device} for each rank, in {placement.dtype_name}",
            request=", ".join([f"{prompt_tokens} prompt tokens", *parameters]),
            block_size=last.limits.block_size,
            rows=tuple(seqs),
            steps=spec.steps or spec.max_new_tokens,
            stages=tuple(map(self._stage_times, self._pipeline.stages, self._timers)),
            step_tokens=spec.step_tokens,
        )

    def _request_spec(self, prompt: str) -> RequestSpec:
        """Returns a request as the last stage's scheduler sees it. Raises if any stage would refuse it."""
        query = Query(self._pipeline.params(**self._parameters), 0, prompt)
        spec = RequestSpec(())
        for timer in self._timers:
            spec, _ = timer.parts.worker.runner.prepare(Add("trial", query, 0.0, seqs=spec.rows))
            timer.scheduler.limits.check(spec, timer.scheduler.pool.size)
        return spec

    def _burst(self, prompt_tokens: int, overrides: Sequence[Mapping[str, Any]]) -> None:
        """Sends one request for each of `overrides`, all at once, and waits for them."""
        room = min(stage.max_num_seqs + stage.max_queue_size for stage in self._pipeline.stages.values())
        requests = [(random_prompt(self._rng, prompt_tokens), {**self._parameters, **each}) for each in overrides]
        pending = [self._local.submit(prompt, **parameters) for prompt, parameters in requests[:room]]
        for responses in pending:
            try:
                responses.last()
            except RequestError as error:
                if error.code is not Code.CANCELLED:  # the code of _SKIPPED
                    raise

    def _time_denoising(self, spec: RequestSpec, prompt_tokens: int, max_batch: int) -> None:
        limits = self._timers[-1].scheduler.limits
        max_tokens = limits.max_num_batched_tokens
        if limits.saturation:  # well beyond it, a step's time only grows in proportion
            max_tokens = min(max_tokens, int(1.5 * limits.saturation))
        self._burst(prompt_tokens, [{"num_inference_steps": 1}])
        for size in _doubling(min(max_batch, max_tokens // spec.step_tokens)):
            end = time.monotonic() + MIN_SECONDS_AT_EACH_SIZE
            while time.monotonic() < end:
                self._burst(prompt_tokens, [{}] * size)

    def _time_decoding(self, spec: RequestSpec, prompt_tokens: int, max_batch: int) -> None:
        """Sends one full batch, of which half ends every few steps.

        Its sequences are about as long as a real one is half way through its answer.
        """
        limits = self._timers[0].scheduler.limits
        typical_length = prompt_tokens + spec.max_new_tokens // 2
        prefill_steps = 2 + max_batch * typical_length // limits.max_num_batched_tokens
        overrides = []
        for index in range(max_batch):
            sizes_seen = (max_batch - 1).bit_length() + 1 - index.bit_length()
            max_tokens = prefill_steps + STEPS_AT_EACH_SIZE * sizes_seen
            overrides.append({"ignore_eos": True, "fit_max_tokens": True, "max_tokens": max_tokens})
        self._burst(max(typical_length - prefill_steps - STEPS_AT_EACH_SIZE, prompt_tokens), overrides)

    def _time_prefill(self, prompt_tokens: int, templated_tokens: int) -> None:
        first = self._timers[0]
        last = self._timers[-1]
        last.skipping = last is not first
        first.samples["prefill"].clear()
        brief = {} if self._pipeline.kind == "image" else {"max_tokens": 1}
        for _ in range(3):
            self._burst(1, [brief])
            self._burst(prompt_tokens, [brief])
        limits = first.scheduler.limits
        sizes = _doubling(min(limits.max_num_seqs, ceil(limits.max_num_batched_tokens / templated_tokens)))
        for size in sizes[::-2]:
            self._burst(prompt_tokens, [brief] * (size + 1))  # the first to arrive runs alone, and the others together

    def _stage_times(self, name: str, timer: _StepTimer) -> StageTimes:
        config = self._pipeline.stages[name]
        limits = timer.scheduler.limits
        layouts = [timer.parts.worker.cache.layout]
        if timer.parts.rank_workers:
            layouts += timer.parts.rank_workers.layouts
        render = fit(timer.samples["render"])
        return StageTimes(
            name=name,
            model=self._pipeline.model_of(name),
            pages=timer.scheduler.pool.size,
            # With CFG parallelism, a sequence's pages are in only one group of ranks.
            page_bytes=sum(layout.page_bytes for layout in layouts) // config.parallel.cfg,
            max_num_batched_tokens=limits.max_num_batched_tokens,
            settings=fixed_settings(config),
            prefill=() if self._pipeline.role(name).consumes else fit(timer.samples["prefill"]),
            step=fit(timer.samples["step"]),
            render_seconds=render[0][1] if render else 0.0,
            saturation=limits.saturation,
            windows=limits.windows if any(limits.windows) else (),
            state_pages=limits.state_pages,
        )


def _common_prefix_length(tokens: Sequence[int], others: Sequence[int]) -> int:
    length = 0
    for token, other in zip(tokens, others, strict=False):
        if token != other:
            break
        length += 1
    return length


def _doubling(most: int) -> list[int]:
    """Returns the powers of two below `most`, and then `most` itself. That is at least 1."""
    sizes = []
    size = 1
    while size < most:
        sizes.append(size)
        size *= 2
    return [*sizes, max(most, 1)]
