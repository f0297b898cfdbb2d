"""A request inside one stage: one object, in one state."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from omni_backend.kv.pool import Reservation
from omni_backend.kv.sequences import SequenceSpec


class State(Enum):
    PREPARING = "preparing"  # being tokenized
    WAITING = "waiting"
    LOADING = "loading"  # has pages, which a read is filling
    READY = "ready"  # has its pages, and waits for a place in the batch
    RUNNING = "running"
    WAITING_FOR_CHUNK = "waiting_for_chunk"  # keeps its place in the batch, if it had one
    BLOCKED = "blocked"  # the next stage has not taken its chunks
    PREEMPTED = "preempted"
    DRAINING = "draining"  # has ended, but a step or a read still touches its pages
    FINISHED = "finished"


TRANSITIONS = {
    State.PREPARING: {State.WAITING, State.FINISHED},
    State.WAITING: {State.LOADING, State.RUNNING, State.WAITING_FOR_CHUNK, State.FINISHED},
    State.LOADING: {State.READY, State.DRAINING, State.FINISHED},
    State.READY: {State.RUNNING, State.PREEMPTED, State.FINISHED},
    State.RUNNING: {
        State.WAITING_FOR_CHUNK,
        State.BLOCKED,
        State.PREEMPTED,
        State.WAITING,
        State.DRAINING,
        State.FINISHED,
    },
    State.WAITING_FOR_CHUNK: {State.WAITING, State.RUNNING, State.FINISHED},
    State.BLOCKED: {State.WAITING, State.READY, State.FINISHED},
    State.PREEMPTED: {State.RUNNING, State.FINISHED},
    State.DRAINING: {State.FINISHED},
    State.FINISHED: set[State](),
}


@dataclass(frozen=True)
class EncoderInput:
    """An image or a recording in a prompt. It goes through an encoder's blocks before its tokens can be computed."""

    start: int
    end: int
    blocks: int
    block_cost: int  # in tokens that take as long


@dataclass(frozen=True)
class RequestSpec:
    """All that the scheduler knows of a request's work, whatever the kind of stage."""

    rows: tuple[SequenceSpec, ...]  # its sequences, under the name that users' schedulers read
    imported: tuple[int, ...] | None = None  # for each row, the tokens that a handoff brings
    max_new_tokens: int = 0
    step_tokens: int = 0  # what a step costs once every token is computed, as in denoising
    steps: int = 0  # how many of those it takes
    batch_key: str = ""  # requests share a step only if theirs are equal
    facts: dict[str, Any] = field(default_factory=dict)  # that go with a handoff
    grows: bool = False  # its row starts empty, and chunks bring the tokens
    encoder_inputs: tuple[EncoderInput, ...] = ()  # of the first row, in order


@dataclass(eq=False)
class SequenceState:
    spec: SequenceSpec
    tokens: list[int]
    hashes: list[bytes] = field(default_factory=list)
    computed: int = 0
    planned: int = 0  # as many, once the steps in flight have ended
    block_table: bytes = b""  # its pages, packed


@dataclass(eq=False)
class Request:
    id: str
    priority: int
    arrival: float  # at the pipeline's door, so that a request which starts again keeps its place
    state: State = State.PREPARING
    job: RequestSpec = RequestSpec(())
    seqs: list[SequenceState] = field(default_factory=list)
    reservation: Reservation | None = None
    final_pages: int = 0  # once it has written all that it may
    in_flight: int = 0  # how many steps that have it are planned, and not complete
    decoding: bool = False  # its next step computes the one token that its last has sampled
    overlaps: bool = True  # whether it may be planned while it is in flight
    void_steps: int = 0  # of those in flight, how many give it nothing
    waits: int = 0  # for how many things of the worker's; below 0 if the worker's notice has overtaken its result
    since: float = 0.0  # when it began to wait for the batch, or to drain
    key: tuple[Any, ...] = ()  # its place in the line that it is in
    passed_over: int = 0
    starved: int = 0  # the steps in a row whose budget had no room for its span
    rank: float = 0.0  # the denoising tokens that it has left, less a credit for waiting
    due: float = 0.0  # when its listener will have played all its audio so far
    cached_tokens: int = 0
    encoder_blocks_done: int = 0  # counted through all of its encoder inputs, once the steps in flight have ended

    @property
    def pages(self) -> list[list[int]]:
        assert self.reservation is not None
        return self.reservation.seqs

    @property
    def num_pages(self) -> int:
        return self.reservation.size if self.reservation else 0

    def pages_of(self, index: int) -> list[list[int]]:
        """Returns a sequence's list of pages for each group of layers."""
        groups = len(self.pages) // len(self.seqs)
        return self.pages[index * groups : (index + 1) * groups]

    @property
    def unplanned(self) -> int:
        return sum(len(seq.tokens) - seq.planned for seq in self.seqs)

    def move(self, state: State) -> None:
        if state not in TRANSITIONS[self.state]:
            raise RuntimeError(f"request {self.id} cannot go from {self.state.value} to {state.value}")
        self.state = state
        self.passed_over = 0
