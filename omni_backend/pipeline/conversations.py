"""Keeps the conversations whose input arrives in segments. The time comes in as an argument.

Between turns a conversation is only its messages. Its KV pages stay in the stages' prefix caches, so it pins no page
and survives a stage's restart.
"""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

from msgspec.structs import replace

from omni_backend.config.chat import Message
from omni_backend.config.query import Query
from omni_backend.errors import Reason, invalid, unavailable
from omni_backend.messages import FurtherOutputs, Payload, TextOutput, Transcript
from omni_backend.pipeline.stage_inputs import with_transcripts

MAX_BYTES = 32 << 20  # in one conversation
MAX_SEGMENTS = 8192  # between two answers


@dataclass
class Conversation:
    active_at: float
    history: tuple[Message, ...] = ()  # the finished turns
    pending: list[Message] = field(default_factory=list)  # the input of the turn that has not ended yet
    size: int = 0  # in bytes
    segments: int = 0  # in `pending`
    turns: int = 0
    answering: bool = False


@dataclass
class Turn:
    """Holds one turn of a conversation while it is answered."""

    session: str
    number: int
    query: Query  # has the whole conversation as its messages
    text: str = ""  # the answer so far

    def add_output(self, payload: Payload | FurtherOutputs) -> None:
        if isinstance(payload, TextOutput):
            self.text += payload.text
        elif isinstance(payload, Transcript):
            self.query = replace(self.query, messages=with_transcripts(self.query.messages, payload.texts))

    @property
    def history(self) -> tuple[Message, ...]:
        """Returns the conversation's messages, with the answer so far."""
        return (*self.query.messages, Message("assistant", self.text))


class SessionStore(Protocol):
    """Passes conversations from a public model's old instance to its new one, during a reload."""

    def put(self, session: str, conversation: Conversation) -> None: ...

    def get(self, session: str) -> Conversation | None: ...


class Conversations:
    def __init__(self, capacity: int, timeout: float) -> None:
        self.previous_store: SessionStore | None = None  # set while an older model instance has conversations
        self._handover_store: SessionStore | None = None  # set while a newer model instance exists
        self._capacity = capacity
        self._timeout = timeout
        self._by_session: OrderedDict[str, Conversation] = OrderedDict()  # the least recently active first

    def __len__(self) -> int:
        return len(self._by_session)

    def add_segment(self, query: Query, now: float) -> Turn | None:
        """Adds a segment to its conversation. If the segment ends a turn, this returns the turn to answer.

        The conversation forgets a turn that is refused or fails.
        """
        if self.previous_store and query.session not in self._by_session:
            stored = self.previous_store.get(query.session)
            if stored:
                self.adopt(query.session, stored, now)
        self.expire(now)
        only_interrupts = not (query.end_of_segment or any(message.size for message in query.messages))
        if only_interrupts and query.session not in self._by_session:
            return None
        if query.session not in self._by_session and len(self._by_session) >= self._capacity:
            cause = f"session_id: all of max_sessions, {self._capacity}, are in use"
            raise unavailable(cause, Reason.SESSIONS_FULL)
        conversation = self._by_session.setdefault(query.session, Conversation(now))
        self._touch(query.session, now)
        try:
            for message in query.messages:
                self._append(conversation, message)
            if not query.end_of_segment:
                return None
            pending = conversation.pending
            self._reset(conversation, conversation.history)
        finally:
            self._save(query.session)
        if not pending:
            raise invalid("text_input", "the turn has ended, and none of its segments had any input")
        whole_chat = replace(query, messages=(*conversation.history, *pending))
        return Turn(session=query.session, number=conversation.turns + 1, query=whole_chat)

    def begin(self, turn: Turn) -> None:
        """Notes that a turn is being answered."""
        self._by_session[turn.session].answering = True
        if self._handover_store:
            # The user may interrupt this answer through the new model instance, which then needs the turn.
            conversation = Conversation(self._by_session[turn.session].active_at, turns=turn.number, answering=True)
            self._reset(conversation, turn.history)
            self._handover_store.put(turn.session, conversation)

    def end(self, turn: Turn, keep_turn: bool, now: float) -> None:
        """Notes that an answer has ended. With `keep_turn`, the turn becomes part of the history."""
        conversation = self._by_session[turn.session]
        conversation.answering = False
        self._touch(turn.session, now)
        if keep_turn:
            conversation.turns = turn.number
            self._reset(conversation, turn.history)
        self._save(turn.session)

    def mirror_to(self, store: SessionStore | None, running_turns: Iterable[Turn] = ()) -> None:
        """Writes every conversation to the store, now and after each change. None stops that."""
        self._handover_store = store
        for session in self._by_session:
            self._save(session)
        for turn in running_turns:
            self.begin(turn)

    def adopt(self, session: str, conversation: Conversation, now: float) -> None:
        """Takes over an older model instance's conversation, unless it has expired or is known already."""
        if session not in self._by_session and now < conversation.active_at + self._timeout:
            conversation.answering = False
            self._by_session[session] = conversation
            self._touch(session, now)
            self._save(session)

    def expire(self, now: float) -> float | None:
        """Removes the conversations that have timed out. Returns the seconds until the next one may time out."""
        while self._by_session:
            session, oldest = next(iter(self._by_session.items()))
            if now < oldest.active_at + self._timeout:
                return oldest.active_at + self._timeout - now
            if oldest.answering:
                self._touch(session, now)
            else:
                del self._by_session[session]
        return None

    def _save(self, session: str) -> None:
        if self._handover_store:
            self._handover_store.put(session, self._by_session[session])

    def _touch(self, session: str, now: float) -> None:
        self._by_session[session].active_at = now
        self._by_session.move_to_end(session)

    @staticmethod
    def _reset(conversation: Conversation, history: tuple[Message, ...]) -> None:
        """Sets a conversation's history, and drops its pending input."""
        conversation.history = history
        conversation.pending = []
        conversation.segments = 0
        conversation.size = sum(message.size for message in history)

    def _append(self, conversation: Conversation, message: Message) -> None:
        """Adds a message to the pending input. Consecutive segments from the user become one message."""
        if not message.size:
            return
        conversation.size += message.size
        conversation.segments += 1
        if conversation.size > MAX_BYTES or conversation.segments > MAX_SEGMENTS:
            self._reset(conversation, conversation.history)
            limits = f"{MAX_BYTES} bytes in all, or {MAX_SEGMENTS} segments in a turn"
            raise invalid("session_id", f"the conversation is over its limit of {limits}; this turn is dropped")
        pending = conversation.pending
        if pending and pending[-1].role == message.role == "user":
            last = pending.pop()
            message = Message(
                role="user",
                content=last.content + message.content,
                images=last.images + message.images,
                videos=last.videos + message.videos,
                audio=last.audio + message.audio,
            )
        pending.append(message)
