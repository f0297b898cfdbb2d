"""Keeps a numbered queue of events for each caller of a stage.

This module has no side effects: it decides which calls to answer, and the engine sends the replies.
"""

from collections.abc import Callable, Container
from dataclasses import dataclass, field

from omni_backend.messages import Commands, Delta, Event, Output, Poll, Reply, Status

POLL_SECONDS = 0.75  # With the engine's tick on top of this, a poll returns within a second.
SILENCE_SECONDS = 10.0  # A caller that has not polled for this long is dropped, which bounds its queue.
MAX_IDLE_CALLERS = 256  # A caller with no requests or events need not poll, and this many are remembered.
MAX_IDLE_CALLERS_WITH_RECORDINGS = 4  # These take megabytes each.
MAX_EVENTS_PER_REPLY = 1024

Respond = Callable[[Reply], None]


@dataclass
class _Mailbox:
    last_heard: float
    events: list[Event] = field(default_factory=list)  # those that the caller has not acknowledged
    unsent_deltas: dict[str, int] = field(default_factory=dict)  # by request: the number of its mergeable event
    acknowledged: int = 0  # how many events the caller has acknowledged, and so the number of `events[0]`
    urgent: bool = False  # whether a poll is answered at once
    next_commands: int = 0  # the number that the next batch of commands should have
    recordings: dict[int, bytes] = field(default_factory=dict)  # of voices, by the numbers that the caller gave them
    respond: Respond | None = None  # answers the open poll, if there is one


class Mailboxes:
    def __init__(self, incarnation: int) -> None:
        self._incarnation = incarnation
        self._boxes: dict[str, _Mailbox] = {}
        self._due: list[tuple[Respond, Reply]] = []
        self._closed = False
        self._interrupted: Container[str] = ()

    @property
    def has_events(self) -> bool:
        # The watchdog asks without the engine's lock, so this goes over a copy.
        return any(box.events for box in list(self._boxes.values()))

    def post(self, caller: str, event: Event, urgent: bool) -> None:
        """Queues an event. One that is not urgent waits for one that is, or until the poll's time runs out."""
        box = self._boxes.get(caller)
        if box is None:
            return
        box.events.append(event)
        box.urgent |= urgent
        box.unsent_deltas.pop(event.id, None)  # A later delta must not overtake this event.

    def post_text(self, caller: str, output: Output, urgent: bool) -> None:
        """Queues a `Delta`, and merges it with the request's previous one if that has not been sent yet.

        So a caller that falls behind gets fewer and larger events.
        """
        box = self._boxes.get(caller)
        if box is None:
            return
        box.urgent |= urgent
        next_number = box.acknowledged + len(box.events)
        number = box.unsent_deltas.setdefault(output.id, next_number)
        if number == next_number:
            box.events.append(output)
            return
        index = number - box.acknowledged
        earlier = box.events[index]
        assert isinstance(earlier, Output) and isinstance(earlier.payload, Delta)
        assert isinstance(output.payload, Delta)
        unsent: Delta = earlier.payload
        merged = unsent.then(output.payload)
        box.events[index] = Output(output.id, merged, output.stats, earlier.gaps + output.gaps)

    def receive(self, call: Commands, respond: Respond, now: float) -> bool:
        """Acknowledges a batch of commands. Returns False for a duplicate, and for a caller that was dropped."""
        box = self._boxes.get(call.caller)
        self._due.append((respond, self._empty_reply(call.caller)))
        if box is None or call.number < box.next_commands:
            return False
        box.next_commands = call.number + 1
        if not (box.events or box.respond):  # The commands of a caller that was idle may arrive before its poll.
            box.last_heard = now
        return True

    def recordings_of(self, caller: str) -> dict[int, bytes]:
        return self._boxes[caller].recordings

    def poll(self, call: Poll, respond: Respond, now: float) -> None:
        """Drops the events that a poll acknowledges, and keeps the poll open until it is due."""
        if call.opening and not self._closed:
            self._boxes.setdefault(call.caller, _Mailbox(now))
        box = self._boxes.get(call.caller)
        if box is None or call.opening or call.received < box.acknowledged:
            self._due.append((respond, self._empty_reply(call.caller)))
            return
        if box.respond:  # The caller has abandoned an earlier poll, which still needs a reply.
            self._due.append((box.respond, Reply(self._incarnation, known=True)))
        newly_received = min(call.received - box.acknowledged, len(box.events))
        del box.events[:newly_received]
        box.acknowledged += newly_received
        box.urgent = (box.urgent and bool(box.events)) or call.hurried
        box.respond = respond
        box.last_heard = now

    def close(self, interrupted: Container[str] = ()) -> None:
        """Forgets all callers, and takes no new ones. The `interrupted` callers are told that the worker died."""
        boxes = self._boxes
        self._boxes = {}
        self._closed = True
        self._interrupted = interrupted
        for caller, box in boxes.items():
            if box.respond:
                self._due.append((box.respond, self._empty_reply(caller)))

    def make_polls_due(self) -> None:
        """Makes every open poll due."""
        for box in self._boxes.values():
            if box.respond:
                box.urgent = True

    def due(self, now: float) -> list[tuple[Respond, Reply]]:
        """Returns the replies to send now, each with the function that sends it."""
        for box in self._boxes.values():
            if box.respond and (box.urgent or now >= box.last_heard + POLL_SECONDS):
                reply = Reply(self._incarnation, known=True, events=box.events[:MAX_EVENTS_PER_REPLY])
                self._due.append((box.respond, reply))
                box.unsent_deltas.clear()
                box.respond = None
                box.last_heard = now
        due = self._due
        self._due = []
        return due

    def drop_silent(self, now: float, busy_callers: Callable[[], Container[str]]) -> list[str]:
        """Drops the callers that have stopped polling although they have requests or events, and returns them.

        `busy_callers` returns the callers that have requests in the stage.
        """
        silent = [
            caller for caller, box in self._boxes.items() if not box.respond and now > box.last_heard + SILENCE_SECONDS
        ]
        if not silent:
            return []
        silent.sort(key=lambda caller: self._boxes[caller].last_heard, reverse=True)
        busy = busy_callers()
        dropped = []
        for index, caller in enumerate(silent):
            box = self._boxes[caller]
            max_idle = MAX_IDLE_CALLERS_WITH_RECORDINGS if box.recordings else MAX_IDLE_CALLERS
            if box.events or caller in busy or index >= max_idle:
                del self._boxes[caller]
                dropped.append(caller)
        return dropped

    def _empty_reply(self, caller: str) -> Reply:
        if self._closed:
            return Reply(self._incarnation, known=False, status=Status.STARTING, died=caller in self._interrupted)
        return Reply(self._incarnation, known=caller in self._boxes)
