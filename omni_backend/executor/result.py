"""Defines the result of one step for one request."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from omni_backend.errors import RequestError
from omni_backend.messages import Payload, Report
from omni_backend.scheduler.parts import PartsUpdate
from omni_backend.scheduler.request import RequestSpec

# An output may be a function that renders it. That keeps slow work, such as decoding an image, out of the steps.
Render = Payload | Callable[[], Payload]


@dataclass(frozen=True)
class Deferred:
    """Stands in for a render function or a future, which cannot leave the worker's process."""


@dataclass(slots=True)
class Result:
    token: int | None = None
    done: bool = False
    output: Render | Deferred | None = None
    error: RequestError | None = None
    then: RequestSpec | None = None  # The request continues as this job, with new sequences.
    chunks: Sequence[Any] = ()  # for the next stage. A runner gives text or arrays, and the worker makes them bytes.
    needs_input: bool = False  # set by the worker: the request's next step needs another chunk
    spare_input: bool = False  # set by the worker: the step after the next needs no further chunk
    report: Report | None = None
    parts: PartsUpdate | None = None  # of a request in parts, unless the step has changed nothing about them
    # Set if the step gave the request nothing because this future is not done. The request is not scheduled until
    # the future is done, and then repeats the step.
    waits_for: Future[Any] | Deferred | None = None
