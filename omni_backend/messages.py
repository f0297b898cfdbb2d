"""What passes between a public model and a stage: commands one way, events the other."""

from enum import Enum
from typing import Any, Self

from msgspec import Struct

from omni_backend.config.query import Query
from omni_backend.errors import NO_DETAILS, Code, ErrorDetails, RequestError
from omni_backend.kv.sequences import SequenceSpec
from omni_backend.transfer.ticket import Ticket

BYTES_PER_SAMPLE = 2


class _Message(Struct, frozen=True, tag=True, omit_defaults=True):
    pass


class Add(_Message, frozen=True):
    id: str  # new for each attempt
    query: Query
    arrival: float
    index: int = 0  # which of the query's `n`
    delivered: tuple[int, ...] = ()  # tokens from earlier attempts, which this one goes on from
    transfer_id: str = ""  # for a producer, unless the request ends there
    seqs: tuple[SequenceSpec, ...] = ()  # for a consumer, with the ticket
    ticket: Ticket | None = None
    facts: dict[str, Any] = {}  # what else the producer's family tells it
    streams: bool = False  # the next stage wants its chunks
    source: bytes | None = None  # the address of the stage whose chunks it takes
    spoken: tuple[bytes, ...] = ()  # the codes of each audio that earlier attempts delivered


class Abort(_Message, frozen=True):
    id: str


class Extend(_Message, frozen=True):
    """Renews the lease of a ticket that no consumer has accepted."""

    transfer_id: str


class Release(_Message, frozen=True):
    transfer_id: str


class Detach(_Message, frozen=True):
    """The next stage has finished, and takes no more chunks."""

    id: str


Command = Add | Abort | Detach | Extend | Release


class Stats(Struct):
    queue_ms: float = 0.0
    transfer_ms: float = 0.0
    compute_ms: float = 0.0
    cached_tokens: int = 0
    total_ms: float = 0.0  # from its arrival at the stage to its last output


class Logprob(Struct, frozen=True, omit_defaults=True):
    logprob: float
    rank: int
    decoded_token: str
    bytes: tuple[int, ...] = ()  # if they are not whole characters


class CallDelta(Struct, frozen=True):
    """What is new of a tool call. Only its first has the name."""

    index: int
    name: str
    arguments: str


class Delta(_Message, frozen=True):
    """Is the base of outputs that can be merged with the next one while they wait to be sent."""

    def then(self, later: Self) -> "Delta":
        """Returns one output that has this one's content followed by `later`'s."""
        raise NotImplementedError


class Playable(_Message, frozen=True):
    """Is the base of outputs that a client plays in real time, so that the next one is due when this one ends."""

    @property
    def seconds(self) -> float:
        raise NotImplementedError


class TextOutput(Delta, frozen=True):
    """The tokens since the one before."""

    tokens: list[int]
    text: str  # what is new, in whole characters
    prompt_tokens: int
    finish_reason: str | None = None
    logprobs: list[dict[int, Logprob]] | None = None  # for each token
    reasoning: str = ""
    calls: tuple[CallDelta, ...] = ()
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None  # in the first

    def then(self, later: "TextOutput") -> "TextOutput":
        logprobs = self.logprobs and later.logprobs and self.logprobs + later.logprobs
        tokens = self.tokens + later.tokens
        text = self.text + later.text
        parsed = self.reasoning + later.reasoning, self.calls + later.calls
        return TextOutput(
            tokens, text, self.prompt_tokens, later.finish_reason, logprobs, *parsed, self.prompt_logprobs
        )


class Progress(_Message, frozen=True):
    step: int
    steps: int
    preview: bytes | None = None


class ImageOutput(_Message, frozen=True):
    file: bytes  # an image, or a video


class AudioOutput(Playable, frozen=True):
    """There is one for each chunk that has data, so that a new attempt knows how many to leave out."""

    samples: bytes  # 16-bit, mono
    rate: int
    codes: bytes = b""  # what it was decoded from

    @property
    def seconds(self) -> float:
        return len(self.samples) / BYTES_PER_SAMPLE / self.rate


class Transcript(_Message, frozen=True):
    texts: tuple[str, ...]  # for each message that has audio


class Report(_Message, frozen=True):
    """For the response's `stats`."""

    warnings: tuple[str, ...] = ()
    facts: dict[str, Any] = {}


Payload = TextOutput | Progress | ImageOutput | AudioOutput | Transcript | Report


class Output(_Message, frozen=True):
    id: str
    payload: Payload | None
    stats: Stats | None = None  # marks a stage's last one
    gaps: list[float] = []  # for each of its tokens, the seconds since the one before


class Handoff(_Message, frozen=True):
    id: str
    seqs: tuple[SequenceSpec, ...]
    ticket: Ticket
    stats: Stats
    facts: dict[str, Any] = {}


class Accepted(_Message, frozen=True):
    """The consumer has taken over the ticket."""

    id: str


class Opened(_Message, frozen=True):
    """The producer is ready to be asked for its chunks."""

    id: str
    address: bytes


class Retry(Enum):
    LOST = "lost"
    PREEMPTED = "preempted"


class Failed(_Message, frozen=True):
    id: str
    code: Code
    message: str
    retry: Retry | None = None  # why it may help to start again at the producer
    details: ErrorDetails = NO_DETAILS

    @classmethod
    def of(cls, request_id: str, error: RequestError, retry: Retry | None = None) -> Self:
        return cls(request_id, error.code, error.message, retry, error.details)

    @property
    def error(self) -> RequestError:
        return RequestError(self.code, self.message, self.details)


Event = Output | Handoff | Accepted | Opened | Failed


class Commands(_Message, frozen=True):
    caller: str
    number: int
    commands: list[Command]


class Poll(_Message, frozen=True):
    caller: str
    received: int  # how many events the caller has had
    opening: bool = False
    hurried: bool = False  # it is answered at once


Call = Commands | Poll


class Status(Enum):
    SERVING = "serving"
    RETIRING = "retiring"  # it finishes what it has, to make room for its successor
    STARTING = "starting"
    FAILING = "failing"  # its worker has failed to start several times


class Reply(_Message, frozen=True):
    incarnation: int
    known: bool  # False if this is another life than the caller's, or has given the caller up
    events: list[Event] = []
    status: Status = Status.SERVING
    died: bool = False  # while it had requests of this caller's
    requests: int = 0  # that the stage has, from all callers
    room: int = 0  # the most that it takes
    cache_tokens: int = 0  # the most that its prefix cache can hold
    fingerprint: str = ""


class Piece(_Message, frozen=True):
    """Part of a large call or reply. One without data asks for the part that starts at `offset`."""

    id: str
    offset: int = 0
    size: int = 0  # of the whole
    data: bytes = b""
