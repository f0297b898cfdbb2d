"""Defines the executor, through which an engine drives its worker.

Under Triton the worker is in a child process. In tests and benchmarks it is in the engine's own process.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from omni_backend.config.roles import Role
from omni_backend.config.settings import PipelineConfig
from omni_backend.errors import RequestError
from omni_backend.executor.result import Result
from omni_backend.kv.layout import Layout
from omni_backend.messages import Add, Payload, Report
from omni_backend.scheduler.limits import Limits
from omni_backend.scheduler.output import ScheduledRequest
from omni_backend.scheduler.request import RequestSpec
from omni_backend.transfer.connector import PageMover
from omni_backend.transfer.ticket import Shard


class WorkerLost(BaseException):
    """Says that the worker has died or was killed.

    It is not an Exception, so that no handler mistakes it for the fault of one request.
    """


@dataclass(frozen=True)
class WorkerSpec:
    """Tells a new worker process which replica of which stage to load."""

    pipeline: PipelineConfig
    stage: str
    replica: int
    server_pid: int
    repository: Path
    known_on_cpu: bool = False  # set for a function whose earlier worker got no GPU

    @property
    def model(self) -> str:
        return self.pipeline.stage_model(self.stage, self.replica)


@dataclass(frozen=True)
class Identity:
    """Describes a running stage to the stages that exchange pages or chunks with it."""

    engine_id: str
    incarnation: int  # grows with each start of the engine
    role: Role
    fingerprint: str
    layout: Layout
    shards: tuple[Shard, ...] = ()  # the page pool of each rank
    cpu: str = ""  # the host's name if the stage uses all of its cores, and otherwise empty; see `CpuTurns`


@dataclass(frozen=True)
class WorkerInfo:
    """Holds what a worker reports once it has loaded its model."""

    identity: Identity
    pages: int
    limits: Limits
    labels: Mapping[str, str]  # the device, dtype and kernels, for the metrics
    fallbacks: Mapping[str, bool]  # says of each kernel whether it failed its check

    @property
    def fingerprint(self) -> str:
        return self.identity.fingerprint


class Prepared(NamedTuple):
    """Holds the outcome of checking and tokenizing a request."""

    job: RequestSpec | None  # None if there is nothing to compute, and `report` answers the request
    needs_input: bool  # whether the first step has to wait for a chunk
    report: Report | None = None


class Listener(Protocol):
    """Receives an executor's callbacks.

    Except for `resumed`, they come from the executor's own threads, and never from inside a call to it.
    """

    def prepared(self, request_id: str, outcome: Prepared | RequestError) -> None: ...

    def rendered(self, request_id: str, outcome: Payload | RequestError, seconds: float) -> None: ...

    def resumed(self, request_id: str) -> None:
        """Says that the future in a result's `waits_for` is done.

        It is called once for each such result. The call may come before that result, and from inside `step`.
        """

    def read_ended(self, transfer_id: str, error: str | None) -> None: ...

    def fail(self, cause: str) -> None:
        """Reports a fault that requires a restart of the worker."""


class Executor(PageMover, Protocol):
    """Runs a stage's work on its worker.

    `step`, `feed` and `export` wait for the worker, and may raise WorkerLost. The other methods return at once.
    """

    info: WorkerInfo

    def start(self, listener: Listener) -> None: ...

    def adopt_thread(self) -> None:
        """Sets up the calling thread as the one that calls `step`."""

    def prepare(self, add: Add) -> None:
        """Starts to check and tokenize a request. The listener's `prepared` gets the outcome."""

    def step(self, planned: Sequence[Sequence[ScheduledRequest]]) -> list[Result]:
        """Submits the steps that were planned since the last call, and returns the results of the oldest in flight.

        A call with no step in flight tells the worker that the stage is idle, which ends a profiler's trace.
        """

    def cancel(self, request_id: str) -> None:
        """Leaves a request out of the steps that have been submitted but not yet launched."""

    def feed(self, request_id: str, data: bytes, last: bool) -> tuple[Sequence[int], bool, bool]:
        """Gives a request a chunk.

        Returns the tokens to append to its sequence, and then `needs_input` and `spare_input`, which mean the same as
        in `Result`.
        """

    def render(self, request_id: str) -> None:
        """Starts to render the request's oldest deferred output. The listener's `rendered` gets the outcome."""

    def drop_renders(self, request_id: str) -> None: ...

    def forget(self, request_ids: Sequence[str]) -> None:
        """Drops the state of requests that have left the scheduler. Their outputs go on being rendered."""

    def disconnect(self, address: bytes) -> None:
        """Closes the connector's connection to a producer's page pool."""

    def close(self) -> None: ...
