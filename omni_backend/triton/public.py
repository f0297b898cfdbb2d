"""Implements the public models, NAME and NAME_stream. Exported repositories import the class by name."""

import gc
import json
import os
import shutil
from functools import partial
from typing import Any

import triton_python_backend_utils as pb

from omni_backend.errors import Code, RequestError, unavailable
from omni_backend.host import rundir
from omni_backend.pipeline.adapters import Adapters
from omni_backend.pipeline.frontend import Frontend
from omni_backend.pipeline.pieces import PIECE_BYTES
from omni_backend.pipeline.responses import Tensors
from omni_backend.triton import compat
from omni_backend.triton.context import starting
from omni_backend.triton.coordinator import PublicModelCoordinator
from omni_backend.triton.recorder import TritonRecorder
from omni_backend.triton.recovery import Watcher
from omni_backend.triton.replica_manager import ReplicaManager
from omni_backend.triton.rollout import note_settings, roll_out
from omni_backend.triton.tracing import Tracer

REGION_GROWTH = 2 << 20  # Triton may grow its shared memory by this many bytes beyond a response's size.


def _check_shared_memory(tensors: Tensors) -> None:
    """Refuses a response that does not fit in shared memory.

    This has to be checked first: once Triton has failed to store a last response, it takes no error in its place.
    """
    size = sum(len(value) for tensor in tensors.values() if tensor.dtype == object for value in tensor)
    size += sum(tensor.nbytes for tensor in tensors.values())
    if size <= PIECE_BYTES:
        return
    free = shutil.disk_usage(rundir.ROOT).free
    if free < size + REGION_GROWTH:
        cause = f"the response has {size / 1e6:.1f} MB, and the server's {rundir.ROOT} has {free / 1e6:.1f} MB free"
        raise unavailable(cause)


class _TritonClient:
    """Answers one request through Triton's response sender."""

    def __init__(self, sender: Any, closer: compat.LateCloser, parameters: str) -> None:
        self._parameters = parameters
        self._sender = sender
        self._closer = closer

    def cancelled(self) -> bool:
        return bool(self._sender.is_cancelled())

    def send(self, tensors: Tensors, last: bool) -> None:
        _check_shared_memory(tensors)
        outputs = [pb.Tensor(name, array) for name, array in tensors.items()]
        compat.send(self._sender, pb.InferenceResponse(outputs), last)

    def fail(self, error: RequestError) -> None:
        if error.code is Code.CANCELLED:
            self._closer.end(self._sender)
        else:
            response = compat.error_response(compat.with_code_in_message(error, self._parameters))
            compat.send(self._sender, response, last=True)


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        with starting(args) as context:
            self._context = context
            note_settings(context)
            roll_out(context)
            pipeline = context.pipeline
            run = context.run
            self._recorder = TritonRecorder(context)
            self._tracer = Tracer(run.server_pid, pipeline.name)
            self._closer = compat.LateCloser()
            self._watcher = Watcher(run, context.sibling, on_death=lambda: None, on_restart=lambda: None)
            self._coordinator = PublicModelCoordinator(context)
            record = partial(self._recorder, model=context.model)
            decoupled = context.model != pipeline.name
            self._frontend = Frontend(pipeline, decoupled, record, self._coordinator)
            self._frontend.adapters = Adapters(pipeline, run)
            self._frontend.outputs = {output["name"] for output in json.loads(args["model_config"])["output"]}
            self._coordinator.start(self._frontend)
            self._replica_manager = ReplicaManager(context, self._frontend, self._recorder)
            self._watcher.start()

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            tensors = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
            client = _TritonClient(request.get_response_sender(), self._closer, request.parameters())
            trace = self._tracer.trace_of(request)
            outputs = request.requested_output_names()
            self._frontend.handle_request(tensors, request.parameters(), client, request.request_id(), trace, outputs)

    def finalize(self) -> None:
        self._watcher.close()
        self._replica_manager.close()
        self._coordinator.close()
        calls_returned = self._frontend.close()
        self._closer.close()
        self._tracer.close()
        self._recorder.close()
        self._context.leave()
        if not calls_returned:  # The called stage has died, and a normal exit would wait for that call for ever.
            os._exit(0)
        vars(self).clear()
        gc.collect()  # A response sender that outlives Triton's stub crashes the process as it exits.
