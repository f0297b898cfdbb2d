"""Defines the messages between the first rank and the rank workers. Tensors go through collectives instead.

A rank worker gets `Load`, `Join`, `Measure` and `Allocate` in this order, and answers each.
Passes and reads may come at any time after `Join`.
"""

from dataclasses import dataclass

from omni_backend.config.settings import PipelineConfig
from omni_backend.transfer.connector import Moves
from omni_backend.transfer.ticket import Ticket


@dataclass(frozen=True)
class ServedReplica:
    """Says for which Triton model of which server a rank loads its weights."""

    server_pid: int
    model: str
    shared_bytes: tuple[int, ...] = ()  # on GPUs, the part of each rank's budget that is for shared weights


@dataclass(frozen=True)
class Load:
    """Tells the rank to load its shard. It answers with its page layout, and the kernels that failed their check."""

    pipeline: PipelineConfig
    stage: str
    rank: int
    gpu: int | None = None
    budget: int | None = None  # its bytes of that GPU's memory
    served: ServedReplica | None = None


@dataclass(frozen=True)
class Join:
    """Tells the rank to join the process group."""

    store: str  # the file in which the ranks find each other
    # The kernels that failed their check on any rank. All ranks avoid them, since their graphs must agree.
    fallbacks: dict[str, str]


@dataclass(frozen=True)
class Measure:
    """Asks for the bytes that the rank's pool can have, and those of one page."""


@dataclass(frozen=True)
class Allocate:
    """Tells the rank to allocate its pool. It answers with its connector's address."""

    pages: int
    connects: bool  # the stage takes part in a handoff of keys and values


@dataclass(frozen=True)
class Read:
    """Tells the rank to read its layers and heads of these pages. It answers with `ReadEnded`."""

    ticket: Ticket
    pages: Moves


@dataclass(frozen=True)
class Disconnect:
    """Tells the rank to close its connection to a producer's pool."""

    address: bytes


@dataclass(frozen=True)
class ReadEnded:
    transfer_id: str
    error: str | None


@dataclass(frozen=True)
class Heartbeat:
    """Tells the first rank that this one is alive."""
