"""What an engine asks of its worker, which is in a child process under Triton, and in the same one elsewhere."""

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
    """Not an Exception, so that nothing takes it for one request's fault."""


@dataclass(frozen=True)
class WorkerSpec:
    pipeline: PipelineConfig
    stage: str
    replica: int
    server_pid: int
    repository: Path

    @property
    def model(self) -> str:
        return self.pipeline.stage_model(self.stage, self.replica)


@dataclass(frozen=True)
class Identity:
    engine_id: str
    incarnation: int
    role: Role
    fingerprint: str
    layout: Layout
    shards: tuple[Shard, ...] = ()  # its ranks' pools
    cpu: str = ""  # its host, if it uses all of the cores there


@dataclass(frozen=True)
class WorkerInfo:
    identity: Identity
    pages: int
    limits: Limits
    labels: Mapping[str, str]  # its device, dtype and kernels
    fallbacks: Mapping[str, bool]  # for each kernel: whether it was left out


class Prepared(NamedTuple):
    job: RequestSpec | None  # None if the report is the whole answer
    needs_input: bool
    report: Report | None = None


class Listener(Protocol):
    """Called from the executor's own threads, never from inside a call to it."""

    def prepared(self, request_id: str, outcome: Prepared | RequestError) -> None: ...

    def rendered(self, request_id: str, outcome: Payload | RequestError, seconds: float) -> None: ...

    def resumed(self, request_id: str) -> None:
        """Comes once for each result that `waits_for` something. It may come first, also from inside `step`."""

    def read_ended(self, transfer_id: str, error: str | None) -> None: ...

    def fail(self, cause: str) -> None:
        """Only a new worker can put things right."""


class Executor(PageMover, Protocol):
    """`step`, `feed` and `export` wait for the worker, and may raise WorkerLost. The others return at once."""

    info: WorkerInfo

    def start(self, listener: Listener) -> None: ...

    def adopt_thread(self) -> None:
        """From the thread that will call `step`."""

    def prepare(self, add: Add) -> None: ...

    def step(self, planned: Sequence[Sequence[ScheduledRequest]]) -> list[Result]:
        """Takes the steps that have been planned since the last call, and gives the results of the oldest in flight.

        With none in flight, it says that there is a pause.
        """

    def cancel(self, request_id: str) -> None:
        """A step that has not been launched yet leaves it out."""

    def feed(self, request_id: str, data: bytes, last: bool) -> tuple[Sequence[int], bool, bool]:
        """The tokens by which its row grows, and then its `needs_input` and `spare_input`."""

    def render(self, request_id: str) -> None:
        """The oldest of its outputs that a step has deferred."""

    def drop_renders(self, request_id: str) -> None: ...

    def forget(self, request_ids: Sequence[str]) -> None:
        """They have left the scheduler. What is being rendered for them goes on."""

    def disconnect(self, address: bytes) -> None: ...

    def close(self) -> None: ...
