"""A public model's replicas: reaches each, and loads and unloads them as the roster says."""

import json
import logging
import threading
import time
from collections.abc import Callable
from functools import partial

import msgspec
import triton_python_backend_utils as pb

from omni_backend import metrics
from omni_backend.messages import Call, Reply
from omni_backend.pipeline.answer import strings
from omni_backend.pipeline.front import Front
from omni_backend.pipeline.link import CallFailed
from omni_backend.pipeline.replicas import Seat
from omni_backend.pipeline.roster import Members, Roster, configured
from omni_backend.triton import compat
from omni_backend.triton.context import Context
from omni_backend.triton.recovery import Watcher, load

log = logging.getLogger(__name__)

LOOK_SECONDS = 0.5
UNLOAD_SECONDS = 60.0
_decode_reply = msgspec.msgpack.Decoder(Reply).decode


class _Neighbour:
    """A replica in this Triton. Only by non-decoupled BLS calls: decoupled ones crash the caller and lose errors."""

    def __init__(self, context: Context, model: str, died: Callable[[], None], restarted: Callable[[], None]) -> None:
        self._model = model
        self._secret = context.run.secret()
        self._caller = compat.Caller()
        self._watcher = watcher = Watcher(context.run, model, died, restarted)
        self.expected_back, self.stalled, self.close = watcher.expected_back, watcher.stalled, watcher.close
        watcher.start()

    def call(self, call: Call) -> Reply:
        inputs = [pb.Tensor("secret", strings(self._secret)), pb.Tensor("call", strings(msgspec.msgpack.encode(call)))]
        request = pb.InferenceRequest(model_name=self._model, inputs=inputs, requested_output_names=["reply"])
        response = self._caller.call(request)
        if response.has_error():
            if compat.gave_up_on(response.error().message()):
                self._watcher.kill()
            raise CallFailed(response.error().message())
        return _decode_reply(pb.get_output_tensor_by_name(response, "reply").as_numpy()[0])


class Crew:
    def __init__(self, context: Context, front: Front, record: metrics.Recorder) -> None:
        self._context, self._front, self._record = context, front, record
        self._stages = list(context.pipeline.stages)
        self._roster = Roster(context.run, context.pipeline.name)
        self._ends: dict[Seat, _Neighbour] = {}
        self._reported: Members = {}
        self._closed = threading.Event()
        first = configured(context.pipeline)  # Triton loads these by itself
        with self._roster.changing() as members:
            members.update(first | members)
        for seat in self._seats(first):
            self._join(seat)
        self._report()
        self._thread = threading.Thread(target=self._follow, name="omni-roster", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join(5)
        for end in list(self._ends.values()):
            end.close()

    def _seats(self, members: Members) -> dict[Seat, str]:
        return {
            Seat(index, number): address
            for index, stage in enumerate(self._stages)
            for number, address in members.get(stage, {}).items()
        }

    def _model(self, seat: Seat) -> str:
        return self._context.pipeline.stage_model(self._stages[seat.stage], seat.replica)

    def _follow(self) -> None:
        while not self._closed.wait(LOOK_SECONDS):
            wanted = self._seats(self._roster.read())
            # Until it has had a call, Triton may still be starting, and would refuse to load.
            if wanted and self._front.connected and not self._context.run.marked("draining"):
                try:
                    self._muster(wanted)
                except Exception:
                    log.exception("the replicas could not be changed")
                    self._closed.wait(10 * LOOK_SECONDS)

    def _muster(self, wanted: dict[Seat, str]) -> None:
        for seat in wanted.keys() - self._ends.keys():
            self._load(seat)
            self._join(seat)
        for seat in list(self._ends):
            if self._front.drain(seat, seat not in wanted):
                self._ends.pop(seat).close()
                self._unload(seat)
        self._report()

    def _join(self, seat: Seat) -> None:
        name, stage = self._context.pipeline.name, self._stages[seat.stage]
        restarts = partial(self._record, metrics.RESTARTS, pipeline=name, stage=stage, replica=str(seat.replica))
        restarts(0)
        died = partial(self._front.interrupt, seat, "has died")
        self._ends[seat] = _Neighbour(self._context, self._model(seat), died, partial(restarts, 1))
        self._front.add(seat, self._ends[seat])

    def _report(self) -> None:
        states: Members = {stage: {} for stage in self._stages}
        for seat, state in self._front.states().items():
            states[self._stages[seat.stage]][seat.replica] = state
        if states != self._reported:
            self._roster.report(self._context.model, states)
            self._reported = states

    def _load(self, seat: Seat) -> None:
        """From its first sibling's config, so that nothing is written to the repository."""
        context, model = self._context, self._model(seat)
        with context.run.turn(f"{model}.loading"):
            if not self._present(model):
                config = json.loads(context.run.marks(f"{self._model(Seat(seat.stage))}.config")[0])
                config["name"], config["instance_group"][0]["name"] = model, f"{model}_0"
                try:
                    load(config, replica=str(seat.replica), repository=str(context.repository))
                except Exception as error:
                    context.run.put(f"{model}.failing", str(error))
                    raise

    def _unload(self, seat: Seat) -> None:
        """The second public model to let go does it: a call that meets an unload can crash Triton."""
        context, model = self._context, self._model(seat)
        with context.run.turn(f"{model}.loading"):
            sibling = self._seats(self._roster.states(context.sibling))
            if seat not in sibling and self._present(model):
                pb.unload_model(model)  # returns before it is done
                deadline = time.monotonic() + UNLOAD_SECONDS
                while self._present(model) and time.monotonic() < deadline and not self._closed.wait(0.05):
                    pass
            self._report()

    def _present(self, model: str) -> bool:
        return model in self._context.run.models()
