"""What a step gave one request."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from omni_backend.errors import RequestError
from omni_backend.messages import Payload, Report
from omni_backend.scheduler.request import RequestSpec

# A function stands for slow work, such as decoding an image, which is done off the engine's thread.
Render = Payload | Callable[[], Payload]


@dataclass(frozen=True)
class Deferred:
    """What the engine gets in place of such a function, or of a future."""


@dataclass(slots=True)
class Result:
    token: int | None = None
    done: bool = False
    output: Render | Deferred | None = None
    error: RequestError | None = None
    then: RequestSpec | None = None  # the request goes on as this, with new rows
    chunks: Sequence[Any] = ()  # for the next stage: text or arrays from a runner, and bytes from the worker
    needs_input: bool = False  # from the worker: its next step needs another chunk
    spare_input: bool = False  # and the step after that needs none
    report: Report | None = None
    # The step gave it nothing, for want of this. It sits steps out until that is done, and then takes the step again.
    waits_for: Future[Any] | Deferred | None = None
