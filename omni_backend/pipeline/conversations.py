"""Conversations whose input arrives in segments. Pure.

Between turns a conversation is only its messages. Its pages wait in the stages' prefix caches, so it pins none of
them, and it outlives a stage's restart.
"""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

from msgspec.structs import replace

from omni_backend.config.chat import Message
from omni_backend.config.query import Query
from omni_backend.errors import Reason, invalid, unavailable
from omni_backend.messages import Payload, TextOutput, Transcript
from omni_backend.pipeline.routes import with_transcripts

MAX_BYTES = 32 << 20  # in one conversation
MAX_SEGMENTS = 8192  # between two answers


@dataclass
class Conversation:
    active_at: float
    history: tuple[Message, ...] = ()
    pending: list[Message] = field(default_factory=list)
    size: int = 0
    segments: int = 0
    turns: int = 0
    answering: bool = False


@dataclass
class Turn:
    session: str
    number: int
    query: Query  # with the whole conversation
    text: str = ""

    def note(self, payload: Payload) -> None:
        if isinstance(payload, TextOutput):
            self.text += payload.text
        elif isinstance(payload, Transcript):
            self.query = with_transcripts(self.query, payload.texts)


class SessionStore(Protocol):
    """Where a public model's life leaves its conversations for the next."""

    def put(self, session: str, conversation: Conversation) -> None: ...

    def take(self, session: str) -> Conversation | None: ...


class Conversations:
    def __init__(self, capacity: int, timeout: float) -> None:
        self.inherited: SessionStore | None = None  # while an earlier life has some
        self._bequeathed: SessionStore | None = None
        self._capacity = capacity
        self._timeout = timeout
        self._all: OrderedDict[str, Conversation] = OrderedDict()  # the longest idle first

    def __len__(self) -> int:
        return len(self._all)

    def take(self, query: Query, now: float) -> Turn | None:
        """A turn to answer, if this segment ends one. A turn that is refused, or fails, is forgotten."""
        if self.inherited and query.session not in self._all and (found := self.inherited.take(query.session)):
            self.adopt(query.session, found, now)
        self.expire(now)
        if query.session not in self._all and len(self._all) >= self._capacity:
            raise unavailable(f"session_id: all of max_sessions, {self._capacity}, are in use", Reason.SESSIONS_FULL)
        conversation = self._all.setdefault(query.session, Conversation(now))
        self._touch(query.session, now)
        try:
            for message in query.messages:
                self._append(conversation, message)
            if not query.end_of_segment:
                return None
            pending = conversation.pending
            self._settle(conversation, conversation.history)
        finally:
            self._shelve(query.session)
        if not pending:
            raise invalid("text_input", "the turn has ended, and none of its segments had any input")
        return Turn(query.session, conversation.turns + 1, replace(query, messages=(*conversation.history, *pending)))

    def begin(self, turn: Turn) -> None:
        self._all[turn.session].answering = True
        if self._bequeathed:  # as the next life should find it, if its speaker interrupts this answer
            conversation = Conversation(self._all[turn.session].active_at, turns=turn.number, answering=True)
            self._settle(conversation, (*turn.query.messages, Message("assistant", turn.text)))
            self._bequeathed.put(turn.session, conversation)

    def end(self, turn: Turn, counts: bool, now: float) -> None:
        conversation = self._all[turn.session]
        conversation.answering = False
        self._touch(turn.session, now)
        if counts:
            conversation.turns = turn.number
            self._settle(conversation, (*turn.query.messages, Message("assistant", turn.text)))
        self._shelve(turn.session)

    def bequeath(self, shelf: SessionStore | None, under_way: Iterable[Turn] = ()) -> None:
        """From now on the shelf has each conversation as it is here."""
        self._bequeathed = shelf
        for session in self._all:
            self._shelve(session)
        for turn in under_way:
            self.begin(turn)

    def adopt(self, session: str, conversation: Conversation, now: float) -> None:
        if session not in self._all and now < conversation.active_at + self._timeout:
            conversation.answering = False
            self._all[session] = conversation
            self._touch(session, now)
            self._shelve(session)

    def expire(self, now: float) -> float | None:
        """Returns the seconds until the next one may be due."""
        while self._all:
            session, oldest = next(iter(self._all.items()))
            if now < oldest.active_at + self._timeout:
                return oldest.active_at + self._timeout - now
            if oldest.answering:
                self._touch(session, now)
            else:
                del self._all[session]
        return None

    def _shelve(self, session: str) -> None:
        if self._bequeathed:
            self._bequeathed.put(session, self._all[session])

    def _touch(self, session: str, now: float) -> None:
        self._all[session].active_at = now
        self._all.move_to_end(session)

    @staticmethod
    def _settle(conversation: Conversation, history: tuple[Message, ...]) -> None:
        conversation.history = history
        conversation.pending = []
        conversation.segments = 0
        conversation.size = sum(message.size for message in history)

    def _append(self, conversation: Conversation, message: Message) -> None:
        if not message.size:
            return
        conversation.size += message.size
        conversation.segments += 1
        if conversation.size > MAX_BYTES or conversation.segments > MAX_SEGMENTS:
            self._settle(conversation, conversation.history)
            limits = f"{MAX_BYTES} bytes in all, or {MAX_SEGMENTS} segments in a turn"
            raise invalid("session_id", f"the conversation is over its limit of {limits}; this turn is dropped")
        pending = conversation.pending
        if pending and pending[-1].role == message.role == "user":
            last = pending.pop()
            message = Message(
                "user", last.content + message.content, last.images + message.images, last.audio + message.audio
            )
        pending.append(message)
