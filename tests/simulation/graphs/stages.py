"""The stages of a random graph. Their fake models and functions get real values."""

from dataclasses import dataclass, replace
from functools import partial

from msgspec import structs

from omni_backend.config.params import ImageParams
from omni_backend.config.roles import Role
from omni_backend.config.signature import Type
from omni_backend.config.values import Files, Json, Tensor, Text
from omni_backend.engine.calls.core import CallCore
from omni_backend.errors import Code, RequestError
from omni_backend.executor.calls import BatchFailed, CallWorkerInfo
from omni_backend.executor.result import Result
from omni_backend.media.wav import read_wav, wav_file
from omni_backend.messages import AudioOutput, Progress, Report, TextOutput, Transcript, TranscriptDelta, Values
from omni_backend.scheduler.request import RequestSpec
from tests.simulation.graphs.blueprint import RATE
from tests.simulation.graphs.oracle import digest, function_pieces, model_prompt, sounds_of
from tests.simulation.model import Task
from tests.simulation.world import TICK, Process, Stage

LOAD_SECONDS = 0.3  # of a function's worker
HANG = object()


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
            self.world.seen["resumed transcripts"] += bool(add.transcribed)
            parts = texts[0][len(add.transcribed) : -1] if query.params.transcribe else ""
            deltas = [TranscriptDelta(character, (b"",)) for character in parts]
            return RequestSpec((), step_tokens=1), Script([*deltas, Transcript(texts)])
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
    """Runs the real `CallCore`, and is its pool of workers. A call that hangs heeds a cancel only if it is async."""

    has_leaked = False

    def __init__(self, world, index, part):
        super().__init__(world, index)
        self._part = part
        self._calls = {}  # by worker and id: the reports that are still to come
        self._draws = {}  # of the call that is ending, by request
        self._has_room = world.rng.random() < 0.5
        info = CallWorkerInfo({}, part.max_batch, part.max_calls, sends_heartbeats=part.max_calls > 1)
        self.core = CallCore(world.pipeline, part.name, info, LOAD_SECONDS, self, self._post, world.record)
        self.later(0, self._tick)

    @property
    def idle(self):
        return not (self.core.entries or self._calls or self._outbox)

    def news(self):
        return {"requests": len(self.core.entries), "room": self.core.room, "fingerprint": "calls"}

    def check(self):
        assert len(self.core.entries) <= self.core.room, "the queue grows"

    def handle_command(self, command):
        self.core.handle_command("router", command, self.world.now)

    def crash_worker(self):
        """The stage outlives its worker, and makes the calls again under the same ids."""
        if ready := [worker.number for worker in self.core.workers.values() if worker.ready]:
            self.core.worker_died(self.world.rng.choice(ready), "killed", self.world.now)

    def _post(self, caller, event):
        if event.id in self._draws:
            self.world.draws[event.id] = self._draws[event.id]
        super()._post(caller, event)

    def _tick(self):
        if self._part.max_calls > 1:
            for number in self.core.workers:
                self.core.heartbeat(number, self.world.now)
        self.core.tick(self.world.now)
        self.later(TICK, self._tick)

    def _carry_on(self):
        self.core.dispatch(self.world.now)

    # The pool.

    def has_room(self):
        return self._has_room

    def start_worker(self, number):
        self.world.seen["function workers started"] += 1
        self.later(LOAD_SECONDS, lambda: self.core.worker_ready(number, self.world.now))

    def kill_worker(self, number):
        self._calls = {key: reports for key, reports in self._calls.items() if key[0] != number}

    def run(self, number, call_id, adds):
        part = self._part
        draws = {add.id: self.world.rng.random() if part.is_random else 0 for add in adds}
        pieces = [self._pieces(add, draws[add.id]) for add in adds]
        fates = [self.world.fate_of(add, part.name) for add in adds]
        outcomes = [None if part.pieces else own[0] for own in pieces]
        if fate := next((fate for fate in fates if fate in ("raises", "fails")), None):
            error = RequestError(Code.INVALID_ARG if fate == "raises" else Code.INTERNAL, f"the function {fate}")
            outcomes = [error] if len(adds) == 1 else [BatchFailed()] * len(adds)

        def send(piece):
            self.core.piece(number, call_id, 0, piece, self.world.now)

        def finish():
            del self._calls[number, call_id]
            self._draws = draws
            self.core.finished(number, call_id, outcomes, self.world.now)
            self._draws = {}

        reports = [partial(send, piece) for piece in pieces[0]] if part.pieces else []
        self._calls[number, call_id] = [*reports, *[HANG] * ("hangs" in fates), finish]
        self.later(self.world.step_seconds(), self._report, number, call_id)

    def cancel(self, number, call_id):
        reports = self._calls.get((number, call_id), [])
        if HANG in reports and self._part.max_calls > 1:
            reports.remove(HANG)

    def _report(self, number, call_id):
        if reports := self._calls.get((number, call_id)):
            if reports[0] is not HANG:
                reports.pop(0)()
            self.later(self.world.step_seconds(), self._report, number, call_id)

    def _pieces(self, add, draw):
        part = self._part
        inputs = {name: plain(value) for name, value in add.inputs.items()}
        types = {given.name: given.type for given in part.gives}
        pieces = []
        for piece in function_pieces(part, add.query.id, add.index, inputs, add.arguments.get("gain"), draw):
            pieces.append(Values({name: typed(types[name], each) for name, each in piece.items()}, len(pieces)))
        if part.gate:
            pieces[-1].values["passed"] = Json("false" if self.world.fate_of(add, part.name) == "refuses" else "true")
        return pieces
