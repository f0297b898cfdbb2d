"""Implements the Triton model of one stage. Exported repositories import its class by name."""

import hmac
from functools import partial
from typing import Any

import msgspec
import triton_python_backend_utils as pb

from omni_backend import metrics
from omni_backend.engine.engine import LOOPBACK
from omni_backend.engine.supervisor import WorkerSupervisor
from omni_backend.errors import RequestError, invalid
from omni_backend.executor.interface import WorkerSpec
from omni_backend.pipeline.pieces import Assembler, piece_bytes
from omni_backend.pipeline.responses import strings
from omni_backend.triton import compat
from omni_backend.triton.context import starting
from omni_backend.triton.recorder import TritonRecorder
from omni_backend.triton.recovery import LOAD
from omni_backend.triton.reload_handover import ReloadHandover
from omni_backend.triton.rollout import note_settings


def _input(request: Any, name: str) -> bytes:
    return pb.get_input_tensor_by_name(request, name).as_numpy()[0]


def _respond(sender: Any, reply: bytes) -> None:
    compat.send(sender, pb.InferenceResponse([pb.Tensor("reply", strings(reply))]), last=True)


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        with starting(args) as context:
            self._context = context
            note_settings(context)
            pipeline = context.pipeline
            stage = context.parameters["stage"]
            run = context.run
            self._secret = run.secret()
            handover = ReloadHandover(context)
            handover.make_room()
            self._recorder = TritonRecorder(context, pipeline=pipeline.name, stage=stage, replica=str(context.replica))
            spec = WorkerSpec(pipeline, stage, context.replica, run.server_pid, context.repository)
            # A public model that asked for this load can answer none of its clients until this method returns.
            # So in that case the worker starts in the background.
            in_background = LOAD in context.parameters
            host = "".join(run.marks("host")) or LOOPBACK
            try:
                self._supervisor = WorkerSupervisor(
                    spec, host, self._recorder, handover, retry_first_start=in_background
                )
                if not in_background:
                    self._supervisor.wait_until_started()
                    handover.drain_other_checkpoint()
            except BaseException:
                self._recorder.close()
                raise
            self._assembler = Assembler(piece_bytes(pipeline), self._supervisor.call)

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            sender = request.get_response_sender()
            try:
                self._receive(request, sender)
            except RequestError as error:
                compat.send(sender, compat.error_response(error), last=True)

    def finalize(self) -> None:
        self._supervisor.close()
        if self._context.newer_instances():
            # The new instance has taken over the gauges. But its STAGE_INFO may have other labels than ours.
            self._recorder.close(zero=[metrics.STAGE_INFO])
        else:
            self._recorder.close()
        self._context.leave()

    def _receive(self, request: Any, sender: Any) -> None:
        if not hmac.compare_digest(_input(request, "secret"), self._secret):
            raise invalid("secret", f"is wrong; only the model {self._context.pipeline.name} may call this stage")
        try:
            self._assembler.receive(_input(request, "call"), partial(_respond, sender))
        except msgspec.DecodeError as error:
            raise invalid("call", str(error)) from None
