"""Launches steps and collects them, and keeps one request's fault from its neighbours."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from omni_backend.attention.cache import KVCache
from omni_backend.errors import as_request_error
from omni_backend.executor.result import Result
from omni_backend.messages import Payload
from omni_backend.ops.device import Placement, Stream
from omni_backend.runners.base import Batch, OverlappingRunner, Runner
from omni_backend.runners.chunks import Processor, pack
from omni_backend.sampling.sampler import Pending
from omni_backend.scheduler.output import ScheduledRequest, ScheduledSequence


@dataclass
class _Step:
    planned: Batch[Any]
    before: dict[str, Result] = field(default_factory=dict)  # of the step that was in flight when it was planned
    launched: Batch[Any] | None = None  # without the requests that had ended by then
    encoder_faults: dict[str, Result] = field(default_factory=dict)
    outputs: Iterable[Any] = ()
    wait: Callable[[], object] | None = None  # None if the launch failed


class Worker:
    """Steps are collected in the order of their submission. The second in line may be launched behind the first."""

    def __init__(
        self, runner: Runner[Any], cache: KVCache, placement: Placement, processor: Processor | None = None
    ) -> None:
        """`processor` takes the place of the runner's own."""
        self._processor = processor or runner.process
        self._stream = runner.spec.stream or Stream(placement)
        self._steps: deque[_Step] = deque()
        self.runner = runner
        self.cache = cache
        self.placement = placement
        self.adopt_thread = placement.adopt_thread
        self.cancelled: set[str] = set()  # no further step is launched for these requests

    def submit(self, batch: Batch[Any]) -> None:
        self._steps.append(_Step(batch))

    @torch.inference_mode()
    def launch(self) -> None:
        """The oldest step, unless that has been done."""
        if self._steps and (step := self._steps[0]).launched is None:
            batch = self._run_encoders(step)
            if step.before:
                batch = [(_with_token(scheduled, step.before), task) for scheduled, task in batch]
            step.launched = batch
            try:
                step.outputs = self.runner.forward(batch, self.cache) if batch else ()
            except Exception as error:
                step.outputs = self._after_fault(batch, error)
            else:
                step.wait = self._stream.fence()

    @torch.inference_mode()
    def collect(self) -> list[Result]:
        """Waits for the oldest step. NIXL knows no streams, so only now may a peer read its pages, or fill them."""
        self.launch()
        step = self._steps.popleft()
        assert step.launched is not None
        results = step.outputs
        if step.wait:
            if self._steps and self._stream.asynchronous:
                self._launch_behind(step, self._steps[0])
            step.wait()
            results = self._advance_all(step.launched, step.outputs, step.before)
        by_id = {scheduled.request_id: result for (scheduled, _), result in zip(step.launched, results, strict=True)}
        by_id |= step.encoder_faults
        if self._steps:
            self._steps[0].before = by_id
        return [by_id.get(scheduled.request_id) or Result() for scheduled, _ in step.planned]

    @torch.inference_mode()
    def render(self, output: Callable[[], Payload]) -> Payload:
        return output()

    def _without_ended(self, step: _Step) -> Batch[Any]:
        ended = self.cancelled | _ended(step.before)
        return [each for each in step.planned if each[0].request_id not in ended] if ended else step.planned

    def _run_encoders(self, step: _Step) -> Batch[Any]:
        """Does the step's work on encoder inputs, and returns the requests that have tokens to compute.

        A second call for the same step finds that work done.
        """
        batch = self._without_ended(step)
        encoding = [(scheduled, task) for scheduled, task in batch if scheduled.encoder_blocks_done]
        if not encoding:
            return batch
        for scheduled, task in encoding:
            if scheduled.request_id in step.encoder_faults:
                continue
            try:
                self.runner.advance_encoder(task, scheduled.seqs[0].start, scheduled.encoder_blocks_done)
            except Exception as error:
                step.encoder_faults[scheduled.request_id] = Result(error=as_request_error(error))
        return [(scheduled, task) for scheduled, task in batch if not scheduled.encoder_blocks_done]

    def _launch_behind(self, running: _Step, step: _Step) -> None:
        assert isinstance(self.runner, OverlappingRunner) and running.launched is not None and running.wait
        if not (batch := self._run_encoders(step)):
            return
        place_of = {scheduled.request_id: place for place, (scheduled, _) in enumerate(running.launched)}
        pending = [(at, place_of[each.request_id]) for at, (each, _) in enumerate(batch) if each.seqs[0].pending]
        try:
            requests, places = np.array(pending, np.int64).reshape(-1, 2).T
            before = Pending(running.outputs, requests, places, running.wait) if pending else None
            step.outputs = self.runner.launch(batch, self.cache, before)
        except Exception:  # it is launched again once it is the oldest, and the culprit is looked for then
            return
        step.launched = batch
        step.wait = self._stream.fence()

    def _after_fault(self, batch: Batch[Any], error: Exception) -> list[Result]:
        """The culprit is found by halving."""
        self._stream.fence()()  # raises if the fault has broken the GPU's context, which only a restart mends
        if len(batch) == 1:
            return [Result(error=as_request_error(error))]
        error.with_traceback(None)  # its frames hold the pass's tensors, and it may have been for want of memory
        results = []
        for half in (batch[: len(batch) // 2], batch[len(batch) // 2 :]):
            try:
                outputs = self.runner.forward(half, self.cache)
            except Exception as again:
                results += self._after_fault(half, again)
            else:
                self._stream.fence()()
                results += self._advance_all(half, outputs, {})
        return results

    def _advance_all(self, batch: Batch[Any], outputs: Iterable[Any], before: dict[str, Result]) -> list[Result]:
        ended = _ended(before)
        return [
            self._advance(task, output) if scheduled.catches_up and scheduled.request_id not in ended else Result()
            for (scheduled, task), output in zip(batch, outputs, strict=True)
        ]

    def _advance(self, task: object, output: object) -> Result:
        try:
            result = self.runner.advance(task, output)
            if result.chunks:
                result.chunks = [pack(self._processor, chunk) for chunk in result.chunks]
            return result
        except Exception as error:
            return Result(error=as_request_error(error))


def _ended(results: dict[str, Result]) -> set[str]:
    """Returns the requests whose job is over or must wait. A step that was planned before gives them nothing."""
    return {
        request_id
        for request_id, result in results.items()
        if result.done or result.error or result.then or result.waits_for
    }


def _with_token(scheduled: ScheduledRequest, before: dict[str, Result]) -> ScheduledRequest:
    seq = scheduled.seqs[0]
    if not seq.pending:
        return scheduled
    token = before[scheduled.request_id].token
    assert token is not None
    return ScheduledRequest(
        scheduled.request_id, (ScheduledSequence(0, seq.block_table, seq.start, (token,), seq.adapter),), 1, True
    )
