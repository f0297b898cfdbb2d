"""Describes a request inside one stage. It is one object, which is in one state at a time."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from omni_backend.kv.pool import Reservation
from omni_backend.kv.sequences import SequenceSpec
from omni_backend.scheduler.states import SequenceStates


class State(Enum):
    PREPARING = "preparing"  # the worker is checking and tokenizing it
    WAITING = "waiting"
    LOADING = "loading"  # it has pages, which a read is filling
    READY = "ready"  # it has its pages, and waits for room in the batch
    RUNNING = "running"
    WAITING_FOR_CHUNK = "waiting_for_chunk"  # if it was running, it still counts towards the batch's size
    BLOCKED = "blocked"  # the next stage has not taken its chunks
    PREEMPTED = "preempted"
    DRAINING = "draining"  # it has ended, but a step or a read still touches its pages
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
    """Marks the prompt tokens of one media input, which an encoder must process before they can be computed."""

    start: int
    end: int
    blocks: int  # the number of the encoder's blocks
    block_cost: int  # the number of prompt tokens that take as long as one block


@dataclass(frozen=True)
class RequestSpec:
    """Holds all that the scheduler knows of a request's work, whatever the kind of stage."""

    rows: tuple[SequenceSpec, ...]  # its sequences, under the name that users' schedulers read
    imported: tuple[int, ...] | None = None  # for each sequence, the number of tokens that a handoff brings
    max_new_tokens: int = 0
    step_tokens: int = 0  # what a step costs once every token is computed, as in denoising
    steps: int = 0  # how many such steps it takes
    batch_key: str = ""  # requests share a step only if their keys are equal
    facts: dict[str, Any] = field(default_factory=dict)  # the family's metadata for the next stage
    grows: bool = False  # its sequence starts empty, and chunks bring the tokens
    encoder_inputs: tuple[EncoderInput, ...] = ()  # the first sequence's media inputs, in order
    # If not 0, it consists of parts, of which so many may run at once. Each part has a sequence as long as the one in
    # `rows`, and its first step costs `step_tokens`. All of a stage's requests have parts, or none.
    max_parts: int = 0

    @property
    def is_real_time(self) -> bool:
        """Tells whether it is ordered by a deadline, since it has neither tokens nor a known number of steps."""
        return not (self.rows or self.steps)


@dataclass(eq=False)
class SequenceState:
    spec: SequenceSpec
    tokens: list[int]  # the prompt, and then the generated tokens
    hashes: list[bytes] = field(default_factory=list)  # a hash for each of its full pages
    computed: int = 0  # the number of tokens whose keys and values are computed
    planned: int = 0  # what `computed` will be, once the steps in flight have ended
    block_table: bytes = b""
    states: SequenceStates | None = None  # in a model with recurrent layers, while it has pages


class Part(NamedTuple):
    """Holds the pages of one running part of a request."""

    pages: list[int]
    block_table: bytes


@dataclass(eq=False)
class Request:
    id: str
    priority: int
    arrival: float  # when it reached the pipeline, so that a retry is not put at the back of the queue
    state: State = State.PREPARING
    job: RequestSpec = RequestSpec(())
    seqs: list[SequenceState] = field(default_factory=list)

    # Its pages.
    reservation: Reservation | None = None
    final_pages: int = 0  # the most that it can hold at once
    cached_tokens: int = 0  # the tokens that its first admission found in the prefix cache

    # Its steps.
    in_flight: int = 0  # the number of its steps that are planned and not complete
    decoding: bool = False  # its next step computes the one token that its last step sampled
    overlaps: bool = True  # it may be scheduled while it is in a step in flight
    discarded_steps: int = 0  # the number of its steps in flight whose results are of no use
    waits: int = 0  # calls to `suspend` minus calls to `resume`; negative if `resume` came first
    encoder_blocks_done: int = 0  # counted through all of its encoder inputs, once the steps in flight have ended

    # Its parts, if `job.max_parts` is set.
    parts: dict[int, Part] = field(default_factory=dict)  # those that run, by their number
    parts_started: int = 0
    has_next_part: bool = False  # a further part could start now

    # Its position in the queue.
    key: tuple[Any, ...] = ()  # the sort key in its queue
    since: float = 0.0  # the time at which it began to wait for the batch, or to drain
    passed_over: int = 0  # how often a request behind it in its queue was taken first
    starved: int = 0  # the number of consecutive steps whose budget had no room for its span
    work_left: float = 0.0  # the denoising tokens that it has left, less a credit for waiting
    due: float = 0.0  # for a real-time request, the time at which its client will have played all output so far

    @property
    def pages(self) -> list[list[int]]:
        """Returns a list of pages for each group of layers, sequence after sequence."""
        assert self.reservation is not None
        return self.reservation.seqs

    @property
    def num_pages(self) -> int:
        return self.reservation.size if self.reservation else 0

    def pages_of(self, index: int) -> list[list[int]]:
        """Returns one sequence's list of pages for each group of layers."""
        pages = self.pages
        groups = len(pages) // len(self.seqs)
        return pages[index * groups : (index + 1) * groups]

    @property
    def unplanned(self) -> int:
        """Counts the tokens that no step has been planned for."""
        return sum(len(seq.tokens) - seq.planned for seq in self.seqs)

    def move(self, state: State) -> None:
        if state not in TRANSITIONS[self.state]:
            raise RuntimeError(f"request {self.id} cannot go from {self.state.value} to {state.value}")
        self.state = state
        self.passed_over = 0
