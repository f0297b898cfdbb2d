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
    """Holds a step from its submission until it is collected."""

    planned: Batch[Any]
    previous: dict[str, Result] = field(default_factory=dict)  # of the step that was in flight when it was planned
    launched: Batch[Any] | None = None  # without the requests that had ended by then
    encoder_faults: dict[str, Result] = field(default_factory=dict)
    outputs: Iterable[Any] = ()
    wait: Callable[[], object] | None = None  # waits for the device; None if the launch failed


class Worker:
    """Runs a runner's steps in the order of their submission.

    On an asynchronous device, it launches the next step while the oldest is still running.
    """

    def __init__(
        self, runner: Runner[Any], cache: KVCache, placement: Placement, processor: Processor | None = None
    ) -> None:
        """`processor` turns a chunk into the next stage's input, in place of the runner's `process`."""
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
        """Launches the oldest step, unless that has been done."""
        if not self._steps or self._steps[0].launched is not None:
            return
        step = self._steps[0]
        batch = self._run_encoders(step)
        if step.previous:
            batch = [(_with_sampled_token(scheduled, step.previous), task) for scheduled, task in batch]
        step.launched = batch
        try:
            step.outputs = self.runner.forward(batch, self.cache) if batch else ()
        except Exception as error:
            step.outputs = self._after_fault(batch, error)
        else:
            step.wait = self._stream.fence()

    @torch.inference_mode()
    def collect(self) -> list[Result]:
        """Waits for the oldest step, and returns a result for each of its requests.

        NIXL knows nothing of CUDA's streams, so only after this may a peer read the step's pages, or fill them.
        """
        self.launch()
        step = self._steps.popleft()
        assert step.launched is not None
        results = step.outputs  # after a failed launch, these are already results
        if step.wait:
            if self._steps and self._stream.asynchronous:
                self._launch_behind(step, self._steps[0])
            step.wait()
            results = self._advance_all(step.launched, step.outputs, step.previous)
        by_id = {scheduled.request_id: result for (scheduled, _), result in zip(step.launched, results, strict=True)}
        by_id |= step.encoder_faults
        if self._steps:
            self._steps[0].previous = by_id
        return [by_id.get(scheduled.request_id) or Result() for scheduled, _ in step.planned]

    @torch.inference_mode()
    def render(self, output: Callable[[], Payload]) -> Payload:
        return output()

    def _without_ended(self, step: _Step) -> Batch[Any]:
        ended = self.cancelled | _ended(step.previous)
        if not ended:
            return step.planned
        return [(scheduled, task) for scheduled, task in step.planned if scheduled.request_id not in ended]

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
        """Launches a step while the one before it runs. It takes its input tokens from that one, on the device."""
        assert isinstance(self.runner, OverlappingRunner)
        batch = self._run_encoders(step)
        if not batch:
            return
        pending = _pending_tokens(running, batch)
        try:
            step.outputs = self.runner.launch(batch, self.cache, pending)
        except Exception:  # the step is launched again once it is the oldest, and `_after_fault` then handles it
            return
        step.launched = batch
        step.wait = self._stream.fence()

    def _after_fault(self, batch: Batch[Any], error: Exception) -> list[Result]:
        """Runs each half of a failed batch again, until only the requests that cause the fault fail."""
        self._wait_for_device()  # raises if the fault has broken the GPU's context, which only a restart mends
        if len(batch) == 1:
            return [Result(error=as_request_error(error))]
        error.with_traceback(None)  # its frames hold the pass's tensors, and the fault may be a lack of memory
        middle = len(batch) // 2
        results = []
        for half in (batch[:middle], batch[middle:]):
            try:
                outputs = self.runner.forward(half, self.cache)
            except Exception as half_error:
                results += self._after_fault(half, half_error)
            else:
                self._wait_for_device()
                results += self._advance_all(half, outputs, {})
        return results

    def _wait_for_device(self) -> None:
        wait = self._stream.fence()
        wait()

    def _advance_all(self, batch: Batch[Any], outputs: Iterable[Any], previous: dict[str, Result]) -> list[Result]:
        ended = _ended(previous)
        results = []
        for (scheduled, task), output in zip(batch, outputs, strict=True):
            if scheduled.catches_up and scheduled.request_id not in ended:
                results.append(self._advance(task, output))
            else:
                results.append(Result())
        return results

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


def _pending_tokens(running: _Step, batch: Batch[Any]) -> Pending | None:
    """Finds the batch's requests whose input token the running step is sampling."""
    assert running.launched is not None and running.wait is not None
    indices = [index for index, (scheduled, _) in enumerate(batch) if scheduled.seqs[0].pending]
    if not indices:
        return None
    running_index = {scheduled.request_id: index for index, (scheduled, _) in enumerate(running.launched)}
    running_indices = [running_index[batch[index][0].request_id] for index in indices]
    return Pending(running.outputs, np.array(indices, np.int64), np.array(running_indices, np.int64), running.wait)


def _with_sampled_token(scheduled: ScheduledRequest, previous: dict[str, Result]) -> ScheduledRequest:
    """Fills in the input token of a request that was planned before the previous step had sampled it."""
    seq = scheduled.seqs[0]
    if not seq.pending:
        return scheduled
    token = previous[scheduled.request_id].token
    assert token is not None
    filled = ScheduledSequence(0, seq.block_table, seq.start, (token,), seq.adapter)
    return ScheduledRequest(scheduled.request_id, (filled,), 1, catches_up=True)
