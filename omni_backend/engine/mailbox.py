"""Each caller's numbered queue of events. Pure: it says which polls to answer, and answers none itself."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field

from omni_backend.messages import Commands, Delta, Event, Output, Poll, Reply, Status

POLL_SECONDS = 0.75  # with the engine's tick on top, a poll returns within a second
SILENCE_SECONDS = 10.0  # a caller that has not polled for so long is given up, which bounds its queue
MAX_RESTING = 256  # callers that have nothing here, and so need not poll
MAX_EVENTS_PER_REPLY = 1024

Respond = Callable[[Reply], None]


@dataclass
class _Box:
    last_heard: float
    events: list[Event] = field(default_factory=list)
    texts: dict[str, int] = field(default_factory=dict)  # the number of each request's text that is in no reply yet
    acknowledged: int = 0
    urgent: bool = False
    next_commands: int = 0
    respond: Respond | None = None


class Mailboxes:
    def __init__(self, incarnation: int) -> None:
        self._incarnation = incarnation
        self._boxes: dict[str, _Box] = {}
        self._due: list[tuple[Respond, Reply]] = []
        self._bereaved: Container[str] | None = None  # until it is closed

    @property
    def has_events(self) -> bool:
        return any(box.events for box in list(self._boxes.values()))

    def post(self, caller: str, event: Event, urgent: bool) -> None:
        """An event that is not urgent waits for one that is, or for the poll's time to run out."""
        if box := self._boxes.get(caller):
            box.events.append(event)
            box.urgent |= urgent
            box.texts.pop(event.id, None)

    def post_text(self, caller: str, output: Output, urgent: bool) -> None:
        """It joins the request's text that has not left yet. So a caller that falls behind gets fewer events."""
        if not (box := self._boxes.get(caller)):
            return
        box.urgent |= urgent
        number = box.texts.setdefault(output.id, box.acknowledged + len(box.events)) - box.acknowledged
        if number == len(box.events):
            box.events.append(output)
        else:
            earlier = box.events[number]
            assert isinstance(earlier, Output) and isinstance(earlier.payload, Delta)
            assert isinstance(output.payload, Delta)
            text = earlier.payload.then(output.payload)
            box.events[number] = Output(output.id, text, output.stats, earlier.gaps + output.gaps)

    def receive(self, call: Commands, respond: Respond, now: float) -> bool:
        """Whether to carry these commands out: not if they are a repeat, or from a caller that was given up."""
        box = self._boxes.get(call.caller)
        self._due.append((respond, self._at_once(call.caller)))
        if box is None or call.number < box.next_commands:
            return False
        box.next_commands = call.number + 1
        if not (box.events or box.respond):  # after a rest, its commands may come before its poll
            box.last_heard = now
        return True

    def poll(self, call: Poll, respond: Respond, now: float) -> None:
        if call.opening and self._bereaved is None:
            self._boxes.setdefault(call.caller, _Box(now))
        box = self._boxes.get(call.caller)
        if box is None or call.opening or call.received < box.acknowledged:
            self._due.append((respond, self._at_once(call.caller)))
            return
        if box.respond:  # an earlier poll, which its caller has abandoned
            self._due.append((box.respond, Reply(self._incarnation, known=True)))
        received = min(call.received - box.acknowledged, len(box.events))
        del box.events[:received]
        box.acknowledged += received
        box.urgent = (box.urgent and bool(box.events)) or call.hurried
        box.respond, box.last_heard = respond, now

    def close(self, bereaved: Container[str] = ()) -> None:
        """This life has ended, and knows no caller from now on. The `bereaved` are told that it died."""
        boxes, self._boxes, self._bereaved = self._boxes, {}, bereaved
        self._due += [(box.respond, self._at_once(caller)) for caller, box in boxes.items() if box.respond]

    def hurry(self) -> None:
        """Makes every open poll due."""
        for box in self._boxes.values():
            box.urgent |= box.respond is not None

    def due(self, now: float) -> list[tuple[Respond, Reply]]:
        for box in self._boxes.values():
            if box.respond and (box.urgent or now >= box.last_heard + POLL_SECONDS):
                self._due.append((box.respond, Reply(self._incarnation, True, box.events[:MAX_EVENTS_PER_REPLY])))
                box.texts.clear()
                box.respond, box.last_heard = None, now
        due, self._due = self._due, []
        return due

    def drop_silent(self, now: float, busy: Callable[[], Container[str]]) -> list[str]:
        """`busy` gives the callers that have requests here."""
        boxes = sorted(self._boxes.items(), key=lambda item: -item[1].last_heard)
        silent = [(name, box) for name, box in boxes if not box.respond and now > box.last_heard + SILENCE_SECONDS]
        callers = busy() if silent else ()
        dropped = [name for at, (name, box) in enumerate(silent) if box.events or name in callers or at >= MAX_RESTING]
        for name in dropped:
            del self._boxes[name]
        return dropped

    def _at_once(self, caller: str) -> Reply:
        if self._bereaved is None:
            return Reply(self._incarnation, known=caller in self._boxes)
        return Reply(self._incarnation, known=False, status=Status.STARTING, died=caller in self._bereaved)
