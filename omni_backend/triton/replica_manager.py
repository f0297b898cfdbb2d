"""Connects a public model to its stages' replicas, and loads and unloads replicas as the replica set changes."""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import triton_python_backend_utils as pb

from omni_backend import metrics
from omni_backend.host.threads import restarting_thread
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
from omni_backend.triton.recovery import Watcher, load, stored_config

if TYPE_CHECKING:
    from omni_backend.triton.remote import Remote

log = logging.getLogger(__name__)

UNLOAD_SECONDS = 60.0
UNLOAD_POLL_SECONDS = 0.05
RETRY_SECONDS = 5.0
JOIN_SECONDS = 5.0


class _BlsTransport:
    """Carries calls to a replica in this Triton. It implements `StageTransport`.

    It makes only non-decoupled BLS calls, because decoupled ones crash the caller and lose errors.
    """

    pauses_when_idle = True

    def __init__(
        self, context: Context, model: str, on_death: Callable[[], None], on_restart: Callable[[], None]
    ) -> None:
        self._model = model
        self._secret = context.run.secret()
        self._piece_bytes = piece_bytes(context.pipeline)
        self._caller = compat.BlsCaller()
        self._watcher = Watcher(context.run, model, on_death, on_restart)
        self.stalled = self._watcher.stalled
        self.close = self._watcher.close
        self._watcher.start()

    def expected_back(self) -> bool:
        return not self._caller.exiting and self._watcher.expected_back()

    def call(self, call: Call) -> Reply:
        return call_in_pieces(self._round_trip, call, self._piece_bytes)

    def _round_trip(self, data: bytes) -> bytes:
        inputs = [pb.Tensor("secret", strings(self._secret)), pb.Tensor("call", strings(data))]
        request = pb.InferenceRequest(model_name=self._model, inputs=inputs, requested_output_names=["reply"])
        called_at = time.monotonic()
        try:
            response = self._caller.call(request)
        except compat.BlsError as error:
            if error.kind is compat.CallError.ABANDONED:
                self._watcher.kill(called_at)
            died = error.kind not in (compat.CallError.NOT_LOADED, compat.CallError.EXITING)
            raise CallFailed(str(error), died) from None
        return pb.get_output_tensor_by_name(response, "reply").as_numpy()[0]


class ReplicaManager:
    """Keeps a frontend's replicas equal to the pipeline's replica set."""

    def __init__(self, context: Context, frontend: Frontend, record: TritonRecorder) -> None:
        self._context = context
        self._frontend = frontend
        self._record = record
        self._stages = list(context.pipeline.stages)
        self._replica_set = ReplicaSet(context.run, context.pipeline.name)
        self._transports: dict[ReplicaId, _BlsTransport | Remote] = {}
        self._reported: Members = {}
        self._closed = threading.Event()
        replicas = self._by_replica_id(self._replica_set.apply_settings(context.pipeline))
        for replica_id, placement in self._present_at_start(replicas).items():
            self._connect(replica_id, placement)
        self._report_states()
        self._thread = restarting_thread("omni-replicas", self._follow)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join(JOIN_SECONDS)
        for transport in list(self._transports.values()):
            transport.close()

    def _present_at_start(self, wanted: dict[ReplicaId, str]) -> dict[ReplicaId, str]:
        """Returns the replicas on Ray, and those that this Triton has loaded or is loading.

        Triton loads the configured replicas by itself. `_reconcile` later loads one that was added at run time.
        """
        on_ray = {replica_id: RAY for replica_id, placement in wanted.items() if placement == RAY}
        ray_stages = {replica_id.stage for replica_id in on_ray}
        all_configured = self._by_replica_id(configured(self._context.pipeline))
        loading = [replica_id for replica_id in all_configured if replica_id.stage not in ray_stages]
        loaded = [replica_id for replica_id in wanted if self._is_loaded(self._model_of(replica_id))]
        return dict.fromkeys([*loading, *loaded], HERE) | on_ray

    def _by_replica_id(self, members: Members) -> dict[ReplicaId, str]:
        return {
            ReplicaId(index, number): placement
            for index, stage in enumerate(self._stages)
            for number, placement in members.get(stage, {}).items()
        }

    def _model_of(self, replica_id: ReplicaId) -> str:
        return self._context.pipeline.stage_model(self._stages[replica_id.stage], replica_id.replica)

    def _follow(self) -> None:
        while not self._closed.wait(FOLLOW_SECONDS):
            wanted = self._by_replica_id(self._replica_set.read())
            # Until the first request, Triton may still be starting, and would then refuse to load a model.
            if wanted and self._frontend.connected and not self._is_leaving():
                try:
                    self._reconcile(wanted)
                except Exception:
                    log.exception("the replicas could not be changed")
                    self._closed.wait(RETRY_SECONDS)

    def _is_leaving(self) -> bool:
        """Tells whether the server is shutting down, or a newer instance is replacing this one."""
        return self._context.run.marked("draining") or bool(self._context.newer_instances())

    def _reconcile(self, wanted: dict[ReplicaId, str]) -> None:
        for replica_id in wanted.keys() - self._transports.keys():
            if wanted[replica_id] == HERE:
                self._load(replica_id)
            self._connect(replica_id, wanted[replica_id])
        for replica_id, transport in list(self._transports.items()):
            if self._frontend.set_draining(replica_id, draining=replica_id not in wanted):
                self._transports.pop(replica_id).close()
                if isinstance(transport, _BlsTransport):
                    self._unload(replica_id)
            elif not isinstance(transport, _BlsTransport) and self._context.model == self._context.pipeline.name:
                # Both public models share this metric, so only the non-streaming one records the restarts.
                self._count_restarts(replica_id, transport.new_restarts())
        self._report_states()

    def _connect(self, replica_id: ReplicaId, placement: str) -> None:
        context = self._context
        model = self._model_of(replica_id)
        self._count_restarts(replica_id, 0)
        if placement == HERE:
            on_death = partial(self._note_death, replica_id)
            on_restart = partial(self._count_restarts, replica_id, 1)
            self._transports[replica_id] = _BlsTransport(context, model, on_death, on_restart)
        else:
            from omni_backend.triton.remote import Remote  # A server on one host need not import gRPC.

            read_status = partial(self._replica_set.remote_status, self._stages[replica_id.stage], replica_id.replica)
            grace_seconds = context.pipeline.kv_transfer_config.transfer_timeout
            self._transports[replica_id] = Remote(
                model,
                context.run.secret(),
                read_status,
                grace_seconds=grace_seconds,
                piece_bytes=piece_bytes(context.pipeline),
            )
        self._frontend.add_replica(replica_id, self._transports[replica_id])

    def _count_restarts(self, replica_id: ReplicaId, count: int) -> None:
        self._record(metrics.RESTARTS, count, **self._labels(replica_id))

    def _note_death(self, replica_id: ReplicaId) -> None:
        """Reports that a replica's stub has died, which it cannot do itself."""
        self._frontend.note_death(replica_id)
        self._record.set_for_another(metrics.STAGE_UP, 0, **self._labels(replica_id))

    def _labels(self, replica_id: ReplicaId) -> dict[str, str]:
        stage = self._stages[replica_id.stage]
        return {"pipeline": self._context.pipeline.name, "stage": stage, "replica": str(replica_id.replica)}

    def _report_states(self) -> None:
        states: Members = {stage: {} for stage in self._stages}
        for replica_id, state in self._frontend.replica_states().items():
            states[self._stages[replica_id.stage]][replica_id.replica] = state
        if states != self._reported:
            self._replica_set.report(self._context.model, states)
            self._reported = states

    def _load(self, replica_id: ReplicaId) -> None:
        """Loads a replica from a copy of its stage's first config, so that nothing is written to the repository."""
        context = self._context
        model = self._model_of(replica_id)
        with context.run.turn(f"{model}.loading"):
            if not self._is_loaded(model):
                first_replica = self._model_of(ReplicaId(replica_id.stage, replica=0))
                config = stored_config(context.run, first_replica)
                config["name"] = model
                config["instance_group"][0]["name"] = f"{model}_0"
                try:
                    load(config, replica=str(replica_id.replica), repository=str(context.repository))
                except Exception as error:
                    context.run.put(f"{model}.failing", str(error))
                    raise

    def _unload(self, replica_id: ReplicaId) -> None:
        """Unloads a replica, unless the other public model still uses it. A call during an unload can crash Triton."""
        context = self._context
        model = self._model_of(replica_id)
        with context.run.turn(f"{model}.loading"):
            used_by_sibling = self._by_replica_id(self._replica_set.states(context.sibling))
            if replica_id not in used_by_sibling and self._is_loaded(model):
                pb.unload_model(model)  # This returns before the model has been unloaded.
                deadline = time.monotonic() + UNLOAD_SECONDS
                while self._is_loaded(model) and time.monotonic() < deadline:
                    if self._closed.wait(UNLOAD_POLL_SECONDS):
                        break
            self._report_states()

    def _is_loaded(self, model: str) -> bool:
        return self._context.run.has(model)
