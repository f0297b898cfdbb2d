"""The fake stages of a random graph. They get real values, and compute what the oracle's module defines."""

from dataclasses import dataclass, replace

from msgspec import structs

from omni_backend.config.params import ImageParams
from omni_backend.config.roles import Role
from omni_backend.config.signature import Type
from omni_backend.config.values import Files, Json, Tensor, Text
from omni_backend.errors import Code, RequestError
from omni_backend.executor.result import Result
from omni_backend.media.wav import read_wav, wav_file
from omni_backend.messages import (
    Abort,
    Add,
    AudioOutput,
    Failed,
    Output,
    Progress,
    Report,
    Stats,
    TextOutput,
    Transcript,
    Values,
)
from omni_backend.scheduler.request import RequestSpec
from tests.simulation.graphs.blueprint import RATE
from tests.simulation.graphs.oracle import digest, function_pieces, model_prompt, sounds_of
from tests.simulation.model import Task
from tests.simulation.world import TICK, Process, Stage


@dataclass
class Script:
    """Gives one payload in each step."""

    payloads: list

    def run(self, scheduled, memory, layout):
        payload = self.payloads.pop(0) if self.payloads else None
        return Result(done=not self.payloads, output=payload)


@dataclass
class WithValues:
    """Makes a fake model's outputs real texts and samples. It has a preview and a warning whatever the request says."""

    task: object
    role: Role

    def __getattr__(self, name):
        return getattr(self.task, name)

    def run(self, scheduled, memory, layout):
        result = self.task.run(scheduled, memory, layout)
        output = result.output
        if isinstance(output, TextOutput):
            output = structs.replace(output, text="".join(map(str, output.tokens)))
        elif isinstance(output, AudioOutput):
            output = AudioOutput(output.samples * 2, RATE)
        elif isinstance(output, Progress):
            output = structs.replace(output, preview=b"preview")
        chunks = [b"%d" % (int(chunk or 0) + 1) for chunk in result.chunks]  # so that every token has a sound
        report = Report(("text: a warning may quote it",)) if result.done else None
        return replace(result, output=output, chunks=chunks, report=report)


class ModelStage(Stage):
    def _prepare(self, entry):
        self.core.prepared(entry, *self._job_and_task(entry.add), self.world.now)

    def _job_and_task(self, add):
        query = add.query
        if self.role is Role.TRANSCRIBE:
            texts = tuple(digest(read_wav(message.audio[0])[0]) for message in query.messages if message.audio)
            return RequestSpec((), step_tokens=1), Script([Transcript(texts)])
        if self.role is Role.SPEAK and add.source is None:
            sounds = sounds_of(query.messages[0].content.replace("\n", ""))[len(add.spoken) :]
            return RequestSpec((), step_tokens=1), Script([AudioOutput(samples, RATE) for samples in sounds])
        if query.messages:
            *history, last = query.messages
            prompt = model_prompt(self.name, [message.content for message in history], last.content, last.images)
        else:
            prompt = model_prompt(self.name, (), query.prompt, query.images)
        query = structs.replace(query, prompt=prompt)
        if isinstance(query.params, ImageParams):  # To the fake model, the height is a step's cost.
            query = structs.replace(query, params=structs.replace(query.params, height=2))
        job, task = Task.prepare(structs.replace(add, query=query), self.role)
        return job, WithValues(task, self.role)


def plain(value):
    """Returns a value in the oracle's form."""
    match value:
        case Text(text) | Json(text):
            return text
        case Files(Type.AUDIO, (file,)):
            return read_wav(file)[0]
        case Files(Type.IMAGE, (file,)):
            return file
    return value.data


def typed(type_name, content):
    match type_name:
        case "text":
            return Text(content)
        case "json":
            return Json(content)
        case "audio":
            return Files(Type.AUDIO, (wav_file(content, RATE),))
        case "image":
            return Files(Type.IMAGE, (content,))
    return Tensor("UINT8", (len(content),), content)


class FunctionStage(Process):
    """Calls a function for each request, all at the same time."""

    has_leaked = False

    def __init__(self, world, index, part):
        super().__init__(world, index)
        self._part = part
        self._calls = {}  # by id: the request, and the pieces that are still to come
        self.later(0, self._tick)

    @property
    def idle(self):
        return not (self._calls or self._outbox)

    def news(self):
        return {"requests": len(self._calls), "fingerprint": "calls"}

    def check(self):
        assert len(self._calls) <= self.world.router.replica(self.replica_id).room, "the queue grows"

    def handle_command(self, command):
        if isinstance(command, Add):
            self._call(command)
        elif isinstance(command, Abort):
            self._calls.pop(command.id, None)

    def kill_worker(self):
        """The stage outlives its worker, and makes the calls again under the same ids."""
        for add, _ in list(self._calls.values()):
            self._call(add)

    def _call(self, add):
        part = self._part
        draw = self.world.draws[add.id] = self.world.rng.random() if part.is_random else 0
        inputs = {name: plain(value) for name, value in add.inputs.items()}
        types = {given.name: given.type for given in part.gives}
        pieces = []
        for piece in function_pieces(part, add.query.id, add.index, inputs, add.arguments.get("gain"), draw):
            pieces.append(Values({name: typed(types[name], each) for name, each in piece.items()}, len(pieces)))
        fate = self.world.fate_of(add, part.name)
        if part.gate:
            pieces[-1].values["passed"] = Json("false" if fate == "refuses" else "true")
        events = [Output(add.id, piece) for piece in pieces] if part.pieces else []
        if fate in ("raises", "fails"):
            code = Code.INVALID_ARG if fate == "raises" else Code.INTERNAL
            events.append(Failed.of(add.id, RequestError(code, f"the function {fate}")))
        elif fate != "hangs":
            events.append(Output(add.id, None if part.pieces else pieces[0], Stats()))
        self._calls[add.id] = add, events
        self.later(self.world.step_seconds(), self._send_next, add.id, events)

    def _send_next(self, request_id, events):
        is_wanted = request_id in self._calls and self._calls[request_id][1] is events
        if not (is_wanted and events):
            return
        event = events.pop(0)
        self._post("router", event)
        if isinstance(event, Failed) or event.stats:
            del self._calls[request_id]
        else:
            self.later(self.world.step_seconds(), self._send_next, request_id, events)

    def _tick(self):
        self.later(TICK, self._tick)

    def _carry_on(self):
        pass
