"""Decides what `map` sends when, and keeps its results in order, for both clients.

It is used from one thread or task. A client runs the requests, and passes each outcome to `finish`.
"""

import os
from collections import deque
from collections.abc import Mapping, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
from tqdm import tqdm

from omni_client import _snapshot
from omni_client._types import FailedResult, OmniError, Result

DEFAULT_MODELS = {
    "image": "image",
    "video": "video",
    "text": "text",
    "speech": "speech",
    "embed": "embedding",
    "rerank": "embedding",
}
MAX_IN_FLIGHT = 2048
MAX_HELD_BYTES = 256 << 20  # of finished results that wait behind a slow request
RESULT_BYTES = 4096  # roughly what a result with its stats takes, without its outputs
LOGPROB_BYTES = 500  # and what one entry of its logprobs takes
SHORT_WAIT_MS = 1000  # a wait in the server's queues that is never too long
MAX_ATTEMPTS = 3  # for a request that the server was unavailable for
RESTART_SECONDS = 120.0  # how long a server that has gone away may take to come back
RESTART_POLL_SECONDS = 0.5
SLOW_READ_SECONDS = 0.02  # an iterable that blocks for longer than this is slow, and must not hold up results
# A client's method raises these for an item that it cannot send, such as the path of a file that does not exist.
ITEM_ERRORS = (OmniError, OSError, TypeError, ValueError)


@dataclass(eq=False)
class Item:
    """Holds one item's call, and later its result."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    attempts: int = 0
    result: Result | None = None
    held_bytes: int = 0


def check_items(items: object) -> None:
    if isinstance(items, str | bytes | os.PathLike | Mapping):
        raise TypeError(f"prompts: must be an iterable of prompts, not one {type(items).__name__}")


def pipeline_of(method: str, parameters: Mapping[str, Any]) -> str:
    """Returns the pipeline that a `map` calls. `method` is the name of a client's method, or else of a pipeline."""
    if method in ("stream", "conversation"):
        raise ValueError(f"method: must be a pipeline's name or one of {', '.join(DEFAULT_MODELS)}")
    return parameters.get("model", DEFAULT_MODELS.get(method, method))


def count_of(items: object) -> int | None:
    return len(items) if isinstance(items, Sized) else None


class Window:
    """Says how many requests to keep in flight: enough to fill every batch, and too few to wait long in a queue.

    A request's deadline runs while it is queued, so filling a slow server's queue would make requests time out.
    """

    def __init__(self, description: Mapping[str, Any]) -> None:
        batch_sizes = description["max_num_seqs"].values()
        # With twice a batch in flight, the next requests are already there when a batch ends.
        self.most = max(min(2 * sum(batch_sizes), description["capacity"], MAX_IN_FLIGHT), 1)
        self.size = max(min(2 * min(batch_sizes), self.most), 1)

    def note_result(self, result: Result) -> None:
        stages = (result.stats or {}).get("stages", {}).values()
        queue_ms = sum(stage["queue_ms"] for stage in stages)
        work_ms = sum(stage["total_ms"] for stage in stages) - queue_ms
        if queue_ms > max(SHORT_WAIT_MS, 2 * work_ms):
            self.shrink()
        else:
            self.size = min(self.size + 1, self.most)

    def shrink(self) -> None:
        self.size = max(self.size - 1, 1)


class MapState:
    def __init__(
        self, description: Mapping[str, Any], parameters: Mapping[str, Any], total: int | None, progress: bool
    ) -> None:
        """`description` is the pipeline's answer to `describe`. `parameters` go to every item's call."""
        self.window = Window(description)
        self.in_flight = 0
        self.must_check_health = False  # set when the server may be restarting
        self._parameters = parameters
        self._items: deque[Item] = deque()  # read from the iterable and not yet yielded, in order
        self._to_resend: deque[Item] = deque()
        self._held_bytes = 0
        self._exhausted = False
        self._iterable_error: BaseException | None = None
        self._failures = 0
        self._bar = tqdm(total=total, unit="request", disable=not progress, smoothing=0.05)

    @property
    def done(self) -> bool:
        return self._exhausted and not self._items

    @property
    def has_result(self) -> bool:
        """Tells whether the next result in order is there."""
        return bool(self._items) and self._items[0].result is not None

    @property
    def _has_room(self) -> bool:
        return self.in_flight < self.window.size and not self.must_check_health

    @property
    def wants_item(self) -> bool:
        """Tells whether to read the next item from the iterable now."""
        if self._exhausted or not self._has_room or self._held_bytes >= MAX_HELD_BYTES:
            return False
        # If the first result is there, the reader is what we wait for, and more results would only pile up.
        return not self.has_result or len(self._items) < 2 * self.window.size

    def add(self, value: Any) -> Item | None:
        """Takes the iterable's next value, and returns the call to start for it, or None if it has already failed."""
        model = self._parameters["model"]
        if isinstance(value, Mapping) and value.get("model", model) != model:
            raise ValueError("model: all items of a map go to one pipeline")
        item = Item(args=(), kwargs=dict(self._parameters))
        self._items.append(item)
        try:
            if isinstance(value, Mapping):
                item.kwargs |= _snapshot.of_prompt(value)
            else:
                item.args = (_snapshot.of_value(value),)
        except Exception as error:  # Pillow raises errors of many classes for a damaged file
            self._fail(item, _invalid(error))
            return None
        return self._start(item)

    def end_items(self, error: BaseException | None = None) -> None:
        """Notes the iterable's end. Its `error` is raised after the results of the items before it."""
        self._exhausted = True
        self._iterable_error = error

    def next_to_resend(self) -> Item | None:
        if self._to_resend and self._has_room:
            return self._start(self._to_resend.popleft())
        return None

    def finish(self, item: Item, outcome: Result | BaseException) -> None:
        self.in_flight -= 1
        if isinstance(outcome, Result):
            self.window.note_result(outcome)
            self._keep(item, outcome)
        elif not isinstance(outcome, ITEM_ERRORS):
            raise outcome
        elif not isinstance(outcome, OmniError):
            self._fail(item, _invalid(outcome))
        elif not _may_resend(item, outcome):
            self._fail(item, outcome)
        else:
            self._to_resend.append(item)
            if outcome.reason is None:
                self.must_check_health = True
            else:
                self.window.shrink()

    def next_result(self) -> Result:
        item = self._items.popleft()
        assert item.result is not None
        self._held_bytes -= item.held_bytes
        return item.result

    def raise_iterable_error(self) -> None:
        if self._iterable_error:
            raise self._iterable_error

    def close(self) -> None:
        self._bar.close()

    def _start(self, item: Item) -> Item:
        item.attempts += 1
        self.in_flight += 1
        return item

    def _fail(self, item: Item, error: OmniError) -> None:
        self._failures += 1
        self._bar.set_postfix(failed=self._failures, refresh=False)
        # Tracebacks would keep the request's files in memory.
        error.__context__ = None
        self._keep(item, FailedResult(error=error.with_traceback(None)))

    def _keep(self, item: Item, result: Result) -> None:
        item.result = result
        item.args = ()
        item.kwargs = {}
        item.held_bytes = _estimated_bytes(result)
        self._held_bytes += item.held_bytes
        self._bar.update()


def _invalid(cause: BaseException) -> OmniError:
    error = OmniError(str(cause), "INVALID_ARG")
    error.__cause__ = cause.with_traceback(None)
    return error


def _may_resend(item: Item, error: OmniError) -> bool:
    """Tells whether the server's load or a restart may have failed a request. A user's own timeout is final."""
    if error.code != "UNAVAILABLE" or item.attempts >= MAX_ATTEMPTS or "session_id" in item.kwargs:
        return False
    return error.reason is None or item.kwargs.get("timeout") is None


def _estimated_bytes(result: Result) -> int:
    if result.error:
        return RESULT_BYTES
    files = (*result.image_files, *result.video_files, *result.audio_files)
    size = RESULT_BYTES + result.embeddings.nbytes + sum(map(len, (*files, *result.texts, *result.reasonings)))
    for tokens in (*result.logprobs, result.prompt_logprobs):
        size += LOGPROB_BYTES * sum(len(entries or ()) for entries in tokens or ())
    return size + sum(map(_output_bytes, result.output_lists.values()))


def _output_bytes(value: Any) -> int:
    if isinstance(value, list):
        return sum(map(_output_bytes, value))
    if isinstance(value, np.ndarray):
        return sum(map(len, value.flat)) if value.dtype == object else value.nbytes
    return len(value) if isinstance(value, bytes) else len(str(value))
