"""Runs the requests of a stage that is another model in the same Triton: limits the calls, and retries them."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from http import HTTPStatus

from omni_backend.config.settings import PipelineConfig
from omni_backend.config.values import Tensor
from omni_backend.errors import Code, RequestError, cancelled, unavailable
from omni_backend.functions.triton_endpoint import POLL_SECONDS, Endpoint, ModelError
from omni_backend.functions.triton_tensors import TensorConverter
from omni_backend.messages import Add, Values

log = logging.getLogger(__name__)

Wanted = Callable[[], bool]

CONVERSIONS = 2  # how many requests decode or encode their files at once, in each direction
MAX_BYTES_IN_FLIGHT = 1 << 27  # of all calls' inputs. A single larger call is sent alone.
WAIT_SECONDS = 60.0  # how long a request waits for a model that is not loaded, or whose queue is full
FIRST_RETRY_SECONDS = 0.05
MAX_RETRY_SECONDS = 1.0
MAX_DEATHS = 3  # The request itself may be what kills the model, so it is not sent more often than this.
RESTART_SECONDS = 3.0  # the wait before a request is sent again after a death
FIRST_PROBE_SECONDS = 1.0
MAX_PROBE_SECONDS = 30.0
MAX_MESSAGE_CHARACTERS = 2000


class TritonModelCaller:
    """Makes one call to the model for each request. Calls from several threads fill the model's own batches."""

    def __init__(self, pipeline: PipelineConfig, stage: str, server_pid: int) -> None:
        config = pipeline.stages[stage]
        assert config.triton_model
        self._model = config.triton_model
        self._endpoint = Endpoint(server_pid, self._model)
        self._converter = TensorConverter(pipeline, stage)
        self._converting_inputs = threading.Semaphore(CONVERSIONS)
        self._converting_outputs = threading.Semaphore(CONVERSIONS)
        self._budget = _ByteBudget()
        self._breaker = _CircuitBreaker(config.max_num_seqs)

    def call(self, add: Add, wanted: Wanted) -> Values:
        """Returns the model's outputs for a request. Raises RequestError, also once the request is not `wanted`."""
        with ExitStack() as stack:
            # A request keeps its turn until there is room for its tensors, so that few large ones wait in memory.
            with _turn(self._converting_inputs, wanted):
                inputs = self._converter.inputs(add)
                stack.enter_context(self._budget.reserved(sum(map(_size, inputs.values())), wanted))
            outputs = self._infer(inputs, wanted)
            del inputs
        with _turn(self._converting_outputs, wanted):
            return Values(self._converter.values(outputs, add))

    def _infer(self, inputs: dict[str, Tensor], wanted: Wanted) -> dict[str, Tensor]:
        """Calls the model, and calls it again while it is not loaded, is busy, or has died."""
        give_up_at = time.monotonic() + WAIT_SECONDS
        pause = FIRST_RETRY_SECONDS
        deaths = 0
        while True:
            try:
                with self._breaker.calling(wanted):
                    return self._endpoint.infer(inputs, self._converter.requested_outputs, wanted)
            except ModelError as error:
                if _has_died(error):
                    deaths += 1
                    if deaths == MAX_DEATHS:
                        raise unavailable(f"the process of the model {self._model} has died") from None
                    _sleep(RESTART_SECONDS, wanted)
                elif _is_unavailable(error) and time.monotonic() < give_up_at:
                    if pause == FIRST_RETRY_SECONDS:
                        log.warning("waiting for the model %s: %r", self._model, _shortened(error))
                    _sleep(pause, wanted)
                    pause = min(2 * pause, MAX_RETRY_SECONDS)
                else:
                    raise self._for_client(error, inputs) from None

    def _for_client(self, error: ModelError, inputs: dict[str, Tensor]) -> RequestError:
        """Passes on the message of a refusal. That of any other error may have a traceback, and goes to the log."""
        if error.status == HTTPStatus.BAD_REQUEST:
            return RequestError(Code.INVALID_ARG, _shortened(error))
        log.error("the model %s failed: %s", self._model, _shortened(error))
        if _is_unavailable(error):
            return unavailable(f"the model {self._model} has not been loaded, or has been busy, for {WAIT_SECONDS:g} s")
        if "Failed to increase the shared memory pool" in error.message:
            megabytes = sum(map(_size, inputs.values())) / 1e6
            cause = f"the server's /dev/shm has no room for this call, whose inputs have {megabytes:.1f} MB"
            return unavailable(f"the model {self._model} failed: {cause}")
        return RequestError(Code.INTERNAL, f"the model {self._model} failed; the server's log has more")


# The next two errors are Triton's own. They have the same codes as a model's errors, so only their text tells.


def _has_died(error: ModelError) -> bool:
    is_internal = error.status == HTTPStatus.INTERNAL_SERVER_ERROR
    return is_internal and any(text in error.message for text in ("is not healthy", "health mutex"))


def _is_unavailable(error: ModelError) -> bool:
    is_not_loaded = error.status == HTTPStatus.NOT_FOUND and "Request for unknown model" in error.message
    return is_not_loaded or error.status == HTTPStatus.SERVICE_UNAVAILABLE


def _shortened(error: ModelError) -> str:
    return error.message[:MAX_MESSAGE_CHARACTERS]


def _size(tensor: Tensor) -> int:
    return len(tensor.data) + sum(map(len, tensor.elements))


def _sleep(seconds: float, wanted: Wanted) -> None:
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        _check(wanted)
        time.sleep(POLL_SECONDS)


def _check(wanted: Wanted) -> None:
    if not wanted():
        raise cancelled()


@contextmanager
def _turn(semaphore: threading.Semaphore, wanted: Wanted) -> Iterator[None]:
    while not semaphore.acquire(timeout=POLL_SECONDS):
        _check(wanted)
    try:
        _check(wanted)
        yield
    finally:
        semaphore.release()


class _ByteBudget:
    """Bounds the size of the calls in flight. A Python model keeps its inputs in /dev/shm, which is often small."""

    def __init__(self) -> None:
        self._reserved = 0
        self._changed = threading.Condition()
        self._first_in_line = threading.Semaphore()  # keeps small calls from passing a large one for ever

    @contextmanager
    def reserved(self, size: int, wanted: Wanted) -> Iterator[None]:
        with _turn(self._first_in_line, wanted), self._changed:
            while self._reserved and self._reserved + size > MAX_BYTES_IN_FLIGHT:
                _check(wanted)
                self._changed.wait(POLL_SECONDS)
            self._reserved += size
        try:
            yield
        finally:
            with self._changed:
                self._reserved -= size
                self._changed.notify_all()


class _CircuitBreaker:
    """Holds calls back from a model that has stopped answering.

    Triton keeps a call in the model's queue after we have given it up. So once `limit` calls in a row have got no
    answer, only single calls go through, at growing intervals, until one is answered.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._unanswered = 0
        self._next_probe_at = 0.0
        self._probe_seconds = FIRST_PROBE_SECONDS
        self._changed = threading.Condition()

    @contextmanager
    def calling(self, wanted: Wanted) -> Iterator[None]:
        self._wait(wanted)
        try:
            yield
        except ModelError:
            self._note_answer()
            raise
        except RequestError:
            with self._changed:
                self._unanswered += 1
            raise
        self._note_answer()

    def _wait(self, wanted: Wanted) -> None:
        with self._changed:
            while self._unanswered >= self._limit:
                _check(wanted)
                if time.monotonic() >= self._next_probe_at:
                    self._next_probe_at = time.monotonic() + self._probe_seconds
                    self._probe_seconds = min(2 * self._probe_seconds, MAX_PROBE_SECONDS)
                    return
                self._changed.wait(POLL_SECONDS)

    def _note_answer(self) -> None:
        with self._changed:
            self._unanswered = 0
            self._next_probe_at = 0.0
            self._probe_seconds = FIRST_PROBE_SECONDS
            self._changed.notify_all()
