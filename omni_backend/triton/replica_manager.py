"""A public model's replicas: reaches each, and loads and unloads them as the roster says."""

import json
import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import triton_python_backend_utils as pb

from omni_backend import metrics
from omni_backend.host.threads import lasting
from omni_backend.messages import Call, Reply
from omni_backend.pipeline.frontend import Frontend
from omni_backend.pipeline.pieces import call_in_pieces, piece_bytes
from omni_backend.pipeline.replica_set import FOLLOW_SECONDS, HERE, RAY, Members, ReplicaSet, configured
from omni_backend.pipeline.replicas import ReplicaId
from omni_backend.pipeline.responses import strings
from omni_backend.pipeline.stage_client import CallFailed
from omni_backend.triton import compat
from omni_backend.triton.context import Context
from omni_backend.triton.recorder import TritonRecorder
from omni_backend.triton.recovery import Watcher, load

if TYPE_CHECKING:
    from omni_backend.triton.remote import Remote

log = logging.getLogger(__name__)

UNLOAD_SECONDS = 60.0


class _Neighbour:
    """A replica in this Triton. Only by non-decoupled BLS calls: decoupled ones crash the caller and lose errors."""

    rests = True

    def __init__(self, context: Context, model: str, died: Callable[[], None], restarted: Callable[[], None]) -> None:
        self._model = model
        self._secret = context.run.secret()
        self._piece_bytes = piece_bytes(context.pipeline)
        self._caller = compat.Caller()
        self._watcher = watcher = Watcher(context.run, model, died, restarted)
        self.stalled = watcher.stalled
        self.close = watcher.close
        watcher.start()

    def expected_back(self) -> bool:
        return not self._caller.exiting and self._watcher.expected_back()

    def call(self, call: Call) -> Reply:
        return call_in_pieces(self._exchange, call, self._piece_bytes)

    def _exchange(self, data: bytes) -> bytes:
        inputs = [pb.Tensor("secret", strings(self._secret)), pb.Tensor("call", strings(data))]
        request = pb.InferenceRequest(model_name=self._model, inputs=inputs, requested_output_names=["reply"])
        called_at = time.monotonic()
        response = self._caller.call(request)
        if response.has_error():
            if compat.gave_up_on(message := response.error().message()):
                self._watcher.kill(called_at)
            raise CallFailed(message, died=not compat.refused(message))
        return pb.get_output_tensor_by_name(response, "reply").as_numpy()[0]


class ReplicaManager:
    def __init__(self, context: Context, frontend: Frontend, record: TritonRecorder) -> None:
        self._context = context
        self._frontend = frontend
        self._record = record
        self._stages = list(context.pipeline.stages)
        self._roster = ReplicaSet(context.run, context.pipeline.name)
        self._ends: dict[ReplicaId, _Neighbour | Remote] = {}
        self._reported: Members = {}
        self._closed = threading.Event()
        seats = self._seats(self._roster.take_up(context.pipeline))
        if RAY not in seats.values():  # Triton loads the configured ones by itself
            added = {replica_id: HERE for replica_id in seats if self._present(self._model(replica_id))}
            seats = self._seats(configured(context.pipeline)) | added
        for replica_id, place in seats.items():
            self._join(replica_id, place)
        self._report()
        self._thread = lasting("omni-roster", self._follow)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join(5)
        for end in list(self._ends.values()):
            end.close()

    def _seats(self, members: Members) -> dict[ReplicaId, str]:
        return {
            ReplicaId(index, number): place
            for index, stage in enumerate(self._stages)
            for number, place in members.get(stage, {}).items()
        }

    def _model(self, replica_id: ReplicaId) -> str:
        return self._context.pipeline.stage_model(self._stages[replica_id.stage], replica_id.replica)

    def _follow(self) -> None:
        while not self._closed.wait(FOLLOW_SECONDS):
            wanted = self._seats(self._roster.read())
            # Until it has had a call, Triton may still be starting, and would refuse to load.
            if wanted and self._frontend.connected and not self._is_leaving():
                try:
                    self._reconcile(wanted)
                except Exception:
                    log.exception("the replicas could not be changed")
                    self._closed.wait(10 * FOLLOW_SECONDS)

    def _is_leaving(self) -> bool:
        return self._context.run.marked("draining") or bool(self._context.other_lives()[1])

    def _reconcile(self, wanted: dict[ReplicaId, str]) -> None:
        for replica_id in wanted.keys() - self._ends.keys():
            if wanted[replica_id] == HERE:
                self._load(replica_id)
            self._join(replica_id, wanted[replica_id])
        for replica_id, end in list(self._ends.items()):
            if self._frontend.drain(replica_id, replica_id not in wanted):
                self._ends.pop(replica_id).close()
                if isinstance(end, _Neighbour):
                    self._unload(replica_id)
            elif not isinstance(end, _Neighbour) and self._context.model == self._context.pipeline.name:
                self._count_restarts(replica_id, end.new_restarts())  # both public models add to one series
        self._report()

    def _join(self, replica_id: ReplicaId, place: str) -> None:
        context = self._context
        model = self._model(replica_id)
        self._count_restarts(replica_id, 0)
        if place == HERE:
            died = partial(self._note_death, replica_id)
            self._ends[replica_id] = _Neighbour(context, model, died, partial(self._count_restarts, replica_id, 1))
        else:
            from omni_backend.triton.remote import Remote  # one host needs no gRPC

            post = partial(self._roster.post, self._stages[replica_id.stage], replica_id.replica)
            patience = context.pipeline.kv_transfer_config.transfer_timeout
            self._ends[replica_id] = Remote(model, context.run.secret(), post, patience, piece_bytes(context.pipeline))
        self._frontend.add(replica_id, self._ends[replica_id])

    def _count_restarts(self, replica_id: ReplicaId, count: int) -> None:
        self._record(metrics.RESTARTS, count, **self._labels(replica_id))

    def _note_death(self, replica_id: ReplicaId) -> None:
        """Reports that a replica's stub has died, which it cannot do itself."""
        self._frontend.note_death(replica_id)
        self._record.set_for_another(metrics.STAGE_UP, 0, **self._labels(replica_id))

    def _labels(self, replica_id: ReplicaId) -> dict[str, str]:
        stage = self._stages[replica_id.stage]
        return {"pipeline": self._context.pipeline.name, "stage": stage, "replica": str(replica_id.replica)}

    def _report(self) -> None:
        states: Members = {stage: {} for stage in self._stages}
        for replica_id, state in self._frontend.states().items():
            states[self._stages[replica_id.stage]][replica_id.replica] = state
        if states != self._reported:
            self._roster.report(self._context.model, states)
            self._reported = states

    def _load(self, replica_id: ReplicaId) -> None:
        """From its first sibling's config, so that nothing is written to the repository."""
        context = self._context
        model = self._model(replica_id)
        with context.run.turn(f"{model}.loading"):
            if not self._present(model):
                config = json.loads(context.run.marks(f"{self._model(ReplicaId(replica_id.stage))}.config")[0])
                config["name"] = model
                config["instance_group"][0]["name"] = f"{model}_0"
                try:
                    load(config, replica=str(replica_id.replica), repository=str(context.repository))
                except Exception as error:
                    context.run.put(f"{model}.failing", str(error))
                    raise

    def _unload(self, replica_id: ReplicaId) -> None:
        """The second public model to let go does it: a call that meets an unload can crash Triton."""
        context = self._context
        model = self._model(replica_id)
        with context.run.turn(f"{model}.loading"):
            sibling = self._seats(self._roster.states(context.sibling))
            if replica_id not in sibling and self._present(model):
                pb.unload_model(model)  # returns before it is done
                deadline = time.monotonic() + UNLOAD_SECONDS
                while self._present(model) and time.monotonic() < deadline and not self._closed.wait(0.05):
                    pass
            self._report()

    def _present(self, model: str) -> bool:
        return self._context.run.has(model)
