"""What passes between the first rank and the others, beside their collectives."""

from dataclasses import dataclass

from omni_backend.config.settings import PipelineConfig
from omni_backend.transfer.connector import Moves
from omni_backend.transfer.ticket import Ticket


# What it is asked to do, in this order, with passes and reads after Join. It answers the first four.
@dataclass(frozen=True)
class Load:
    pipeline: PipelineConfig
    stage: str
    rank: int
    gpu: int | None
    budget: int | None  # of that GPU's memory


@dataclass(frozen=True)
class Join:
    store: str
    fallbacks: dict[str, str]  # of all ranks, since their graphs must agree


@dataclass(frozen=True)
class Measure:
    """Asks for the bytes that its pool can have, and those of a page."""


@dataclass(frozen=True)
class Allocate:
    pages: int
    connects: bool


@dataclass(frozen=True)
class Read:
    ticket: Ticket
    pages: Moves


@dataclass(frozen=True)
class Disconnect:
    address: bytes


@dataclass(frozen=True)
class ReadEnded:
    transfer_id: str
    error: str | None


@dataclass(frozen=True)
class Beat:
    pass
