"""Defines the messages between a public model and a stage.

The public model sends commands and polls for events. Each of its calls gets one `Reply`.
"""

from enum import Enum
from typing import Any, Self

from msgspec import Struct

from omni_backend.config.query import Query
from omni_backend.config.values import Value
from omni_backend.errors import NO_DETAILS, Code, ErrorDetails, RequestError
from omni_backend.kv.sequences import SequenceSpec
from omni_backend.transfer.ticket import Ticket

BYTES_PER_SAMPLE = 2


class _Message(Struct, frozen=True, tag=True, omit_defaults=True):
    pass


class Add(_Message, frozen=True):
    """Adds a request to a stage."""

    id: str  # Each attempt has a new one.
    query: Query
    arrival: float  # when the public model received the request
    index: int = 0  # which of the query's `n` outputs this is
    delivered: tuple[int, ...] = ()  # the tokens that earlier attempts delivered, after which this one resumes
    transfer_id: str = ""  # set if the stage is to hand its pages to the next one
    seqs: tuple[SequenceSpec, ...] = ()  # the sequences that `ticket` has pages for
    ticket: Ticket | None = None  # set if the stage is to read the previous stage's pages
    facts: dict[str, Any] = {}  # the family's own metadata, from the previous stage
    streams: bool = False  # whether the next stage takes this stage's chunks
    source: bytes | None = None  # the address of the stage whose chunks this stage takes
    # Whether the client's text follows in segments, which the task gets as its chunks. The query's text is then empty.
    text_follows: bool = False
    spoken: tuple[bytes, ...] = ()  # the `codes` of each AudioOutput that earlier attempts delivered
    transcribed: tuple[bytes, ...] = ()  # the `progress` of each TranscriptDelta that earlier attempts delivered
    recording_number: int = 0  # If it is set, only the first Add with this number carries the voice's recording.

    # The rest is for a stage that is a function or a Triton model. Its `query` has no prompt and no files.
    inputs: dict[str, Value] = {}  # An optional input may be missing.
    arguments: dict[str, Any] = {}  # the function's parameters that the request or the pipeline has set
    formats: dict[str, str] = {}  # by output: the format of its file, if the client has asked for one

    @property
    def takes_chunks(self) -> bool:
        """Tells whether the request's task is a `runners.base.Intake`."""
        return self.source is not None or self.text_follows


class Abort(_Message, frozen=True):
    """Stops a request and frees its pages."""

    id: str


class Extend(_Message, frozen=True):
    """Renews the lease of a ticket that no consumer has accepted."""

    transfer_id: str


class Release(_Message, frozen=True):
    """Frees the pages of a ticket that no consumer will read."""

    transfer_id: str


class Detach(_Message, frozen=True):
    """Tells a stage that the next stage has finished the request, and takes no more chunks."""

    id: str


class Feed(_Message, frozen=True):
    """Gives a request that was added with `text_follows` more of its text."""

    id: str
    text: str
    last: bool = False


Command = Add | Abort | Detach | Extend | Feed | Release


class Stats(Struct):
    queue_ms: float = 0.0
    transfer_ms: float = 0.0
    compute_ms: float = 0.0
    cached_tokens: int = 0
    total_ms: float = 0.0  # from the request's arrival at the stage to its last output


class Logprob(Struct, frozen=True, omit_defaults=True):
    logprob: float
    rank: int
    decoded_token: str
    bytes: tuple[int, ...] = ()  # set only if the token is not made of whole characters


class CallDelta(Struct, frozen=True):
    """Holds the new part of a tool call. Only the first delta of a call has the name."""

    index: int
    name: str
    arguments: str


class Delta(_Message, frozen=True):
    """Is the base of outputs that can be merged with the next one while they wait to be sent."""

    def then(self, later: Any) -> "Payload":
        """Returns one output that has this one's content followed by that of `later`, which has the same class."""
        raise NotImplementedError


class Playable(_Message, frozen=True):
    """Is the base of outputs that a client plays in real time, so that the next one is due when this one ends."""

    @property
    def seconds(self) -> float:
        raise NotImplementedError


class TextOutput(Delta, frozen=True):
    """Holds the tokens that were generated since the request's previous output."""

    tokens: list[int]
    text: str  # the new text, in whole characters
    prompt_tokens: int
    finish_reason: str | None = None
    logprobs: list[dict[int, Logprob]] | None = None  # one entry for each token
    reasoning: str = ""
    calls: tuple[CallDelta, ...] = ()
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None  # set only in the first output

    def then(self, later: "TextOutput") -> "TextOutput":
        return TextOutput(
            tokens=self.tokens + later.tokens,
            text=self.text + later.text,
            prompt_tokens=self.prompt_tokens,
            finish_reason=later.finish_reason,
            logprobs=self.logprobs and later.logprobs and self.logprobs + later.logprobs,
            reasoning=self.reasoning + later.reasoning,
            calls=self.calls + later.calls,
            prompt_logprobs=self.prompt_logprobs,
        )


class Progress(_Message, frozen=True):
    step: int
    steps: int
    preview: bytes | None = None


class ImageOutput(_Message, frozen=True):
    file: bytes  # an image, or a video


class AudioOutput(Playable, frozen=True):
    """Holds the audio of one chunk.

    Each chunk with data gives exactly one output, so that a new attempt knows how many chunks to skip.
    """

    samples: bytes  # 16-bit, mono
    rate: int
    codes: bytes = b""  # the codec's codes, from which the samples were decoded

    @property
    def seconds(self) -> float:
        return len(self.samples) / BYTES_PER_SAMPLE / self.rate


class EmbeddingOutput(_Message, frozen=True):
    """Holds an embedding or a score for each of a request's texts."""

    values: bytes  # float32, text after text
    width: int  # the number of values for each text
    prompt_tokens: int  # of all texts together


class TranscriptDelta(Delta, frozen=True):
    """Holds the next part of a transcript, which is never revised. It is for a request that sets `transcribe`.

    Joined, the parts are a prefix of the stage's last output, the `Transcript`. The public model sends the rest.
    """

    text: str
    progress: tuple[bytes, ...] = ()  # the family's own records, from which a new attempt goes on after this part

    def then(self, later: "TranscriptDelta") -> "TranscriptDelta":
        return TranscriptDelta(self.text + later.text, self.progress + later.progress)


class Transcript(_Message, frozen=True):
    texts: tuple[str, ...]  # one for each message that has audio


class Values(_Message, frozen=True):
    """Holds the outputs of a function or of a Triton model, or one piece of the outputs that a generator streams.

    Pieces of text and of audio are joined. Of any other output, the last piece counts.
    """

    values: dict[str, Value]  # An optional output may be missing.
    piece: int = 0  # Each attempt counts from 0.


class Report(_Message, frozen=True):
    """Holds warnings and further fields for the response's `stats`."""

    warnings: tuple[str, ...] = ()
    facts: dict[str, Any] = {}


class FurtherOutputs(_Message, frozen=True):
    """Holds the values that a pipeline's `outputs` add to the usual ones, by their names there. No stage sends it."""

    values: dict[str, Value]


Payload = (
    TextOutput | Progress | ImageOutput | AudioOutput | EmbeddingOutput | TranscriptDelta | Transcript | Values | Report
)


class Output(_Message, frozen=True):
    id: str
    payload: Payload | None
    stats: Stats | None = None  # set only in the stage's last output for the request
    gaps: list[float] = []  # the inter-token latency of each token, in seconds


class Handoff(_Message, frozen=True):
    """Says that a producer has finished a request, and holds its pages for the next stage to read."""

    id: str
    seqs: tuple[SequenceSpec, ...]
    ticket: Ticket
    stats: Stats
    facts: dict[str, Any] = {}


class Accepted(_Message, frozen=True):
    """Says that the consumer has taken over the ticket, and renews its lease from here on."""

    id: str


class Opened(_Message, frozen=True):
    """Says that the next stage can ask for the request's chunks at this address."""

    id: str
    address: bytes


class Starved(_Message, frozen=True):
    """Says that a request has waited a while for more of its client's text, and should give up its place."""

    id: str
    characters: int  # how much of the text the stage has
    chunks: int  # how many chunks it has made for the next stage


class Retry(Enum):
    LOST = "lost"
    PREEMPTED = "preempted"


class Failed(_Message, frozen=True):
    id: str
    code: Code
    message: str
    retry: Retry | None = None  # set if it may help to run the request again from its first stage
    details: ErrorDetails = NO_DETAILS

    @classmethod
    def of(cls, request_id: str, error: RequestError, retry: Retry | None = None) -> Self:
        return cls(request_id, error.code, error.message, retry, error.details)

    @property
    def error(self) -> RequestError:
        return RequestError(self.code, self.message, self.details)


Event = Output | Handoff | Accepted | Opened | Starved | Failed


class Commands(_Message, frozen=True):
    """Carries a batch of commands to a stage."""

    caller: str
    number: int  # counts the caller's batches, so that the stage can ignore a duplicate
    commands: list[Command]
    forgotten_recordings: tuple[int, ...] = ()  # the `recording_number`s that no later batch has


class Poll(_Message, frozen=True):
    """Waits for a stage's next events."""

    caller: str
    received: int  # acknowledges this many events, counted from the caller's first
    opening: bool = False  # registers a new caller
    hurried: bool = False  # asks for a reply at once, even without events


Call = Commands | Poll


class Status(Enum):
    SERVING = "serving"
    RETIRING = "retiring"  # The stage finishes its requests, to make room for a new model instance.
    STARTING = "starting"
    FAILING = "failing"  # The stage's worker has failed to start several times in a row.


class Reply(_Message, frozen=True):
    """Answers a call with the caller's events and the stage's status."""

    incarnation: int  # changes when the stage restarts
    known: bool  # False if the stage has restarted since the caller registered, or has dropped the caller
    events: list[Event] = []
    status: Status = Status.SERVING
    died: bool = False  # whether the worker died while it had requests from this caller
    requests: int = 0  # how many the stage has, from all callers
    room: int = 0  # the most requests that the stage takes
    cache_tokens: int = 0  # the most tokens that the stage's prefix cache can hold
    fingerprint: str = ""


class Piece(_Message, frozen=True):
    """Carries part of a large call or reply. A piece without data asks for the part that starts at `offset`."""

    id: str
    offset: int = 0
    size: int = 0  # of the whole message, in bytes
    data: bytes = b""
