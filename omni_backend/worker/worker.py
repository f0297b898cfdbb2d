"""Launches steps and collects their results. A request that causes an error fails without the rest of its batch."""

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
from omni_backend.sampling.sampler import Pending, SamplerOutput
from omni_backend.scheduler.output import ScheduledRequest, ScheduledSequence


@dataclass
class _Step:
    """Holds a step from its submission until it is collected."""

    planned: Batch[Any]
    # The results of the previous step by request id, if that step was still in flight when this one was planned.
    previous: dict[str, Result] = field(default_factory=dict)
    launched: Batch[Any] | None = None  # the requests in the forward pass; None until the step is launched
    encoder_faults: dict[str, Result] = field(default_factory=dict)  # the errors of `advance_encoder`, by request id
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
            step.outputs = self._bisect_failed_batch(batch, error)
        else:
            step.wait = self._stream.fence()

    @torch.inference_mode()
    def collect(self) -> list[Result]:
        """Waits for the oldest step, and returns a result for each of its requests.

        NIXL's transfers do not synchronize with CUDA streams. So another stage may read or write the step's pages only
        after this has returned.
        """
        self.launch()
        step = self._steps.popleft()
        assert step.launched is not None
        results = step.outputs  # after a failed launch, these are already results
        if step.wait:
            if self._steps and self._stream.asynchronous:
                self._launch_overlapped(step, self._steps[0])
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
        """Runs the media encoders that the step schedules, and returns the other requests, which compute tokens.

        It may be called twice for one step, since `advance_encoder` does not repeat work.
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

    def _launch_overlapped(self, running: _Step, step: _Step) -> None:
        """Launches `step` before `running` has finished. Its pending input tokens are read on the device."""
        assert isinstance(self.runner, OverlappingRunner)
        # A request whose mask was late will repeat the running step, whose recurrent state this one would overwrite.
        repeating = _with_late_masks(running)
        batch = self._run_encoders(step)
        if repeating:
            batch = [(scheduled, task) for scheduled, task in batch if scheduled.request_id not in repeating]
        if not batch:
            return
        pending = _pending_tokens(running, batch)
        try:
            step.outputs = self.runner.launch(batch, self.cache, pending)
        except Exception:
            # `launch` tries the step again once it is the oldest, and then handles the error.
            return
        step.launched = batch
        step.wait = self._stream.fence()

    def _bisect_failed_batch(self, batch: Batch[Any], error: Exception) -> list[Result]:
        """Runs each half of a failed batch again, until only the requests that cause the fault fail."""
        self._wait_for_device()  # raises if the error has corrupted the CUDA context, which needs a restart
        if len(batch) == 1:
            return [Result(error=as_request_error(error))]
        error.with_traceback(None)  # frees the tensors in its frames, since it may be an out-of-memory error
        middle = len(batch) // 2
        results = []
        for half in (batch[:middle], batch[middle:]):
            try:
                outputs = self.runner.forward(half, self.cache)
            except Exception as half_error:
                results += self._bisect_failed_batch(half, half_error)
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
    """Returns the requests that have finished, failed, moved on to a new `RequestSpec`, or must wait for a future.

    A step that was planned before these results were known must give those requests no result.
    """
    return {
        request_id
        for request_id, result in results.items()
        if result.done or result.error or result.then or result.waits_for
    }


def _with_late_masks(step: _Step) -> set[str]:
    """Returns the requests whose grammar's mask was late for a step. That is known as soon as the step is launched."""
    outputs = step.outputs
    if not isinstance(outputs, SamplerOutput):
        return set()
    assert step.launched is not None
    return {step.launched[outputs.wanted[row]][0].request_id for row in outputs.late_masks}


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
    filled = ScheduledSequence(
        index=0, block_table=seq.block_table, start=seq.start, tokens=(token,), adapter=seq.adapter, states=seq.states
    )
    return ScheduledRequest(request_id=scheduled.request_id, seqs=(filled,), cost=1, catches_up=True)
