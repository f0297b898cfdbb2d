"""The Triton model that clients call, as NAME and as NAME_stream. Exported repositories import this class by name."""

from functools import partial
from typing import Any

import msgspec
import triton_python_backend_utils as pb

from omni_backend import metrics
from omni_backend.errors import Code, RequestError
from omni_backend.messages import Call, Reply
from omni_backend.pipeline.answer import Tensors, strings
from omni_backend.pipeline.front import Front
from omni_backend.pipeline.link import CallFailed
from omni_backend.triton import compat
from omni_backend.triton.context import leave, starting
from omni_backend.triton.recorder import TritonRecorder
from omni_backend.triton.recovery import Watcher
from omni_backend.triton.tracing import Tracer

_decode_reply = msgspec.msgpack.Decoder(Reply).decode


class _Stage:
    """Reached by non-decoupled BLS calls only: decoupled ones crash the caller and lose errors."""

    def __init__(self, model: str, secret: bytes, watcher: Watcher) -> None:
        self._model = model
        self._secret = secret
        self._caller = compat.Caller()
        self.expected_back = watcher.expected_back
        self.stalled = watcher.stalled
        self._kill = watcher.kill

    def call(self, call: Call) -> Reply:
        inputs = [pb.Tensor("secret", strings(self._secret)), pb.Tensor("call", strings(msgspec.msgpack.encode(call)))]
        request = pb.InferenceRequest(model_name=self._model, inputs=inputs, requested_output_names=["reply"])
        response = self._caller.call(request)
        if response.has_error():
            if compat.gave_up_on(response.error().message()):
                self._kill()
            raise CallFailed(response.error().message())
        return _decode_reply(pb.get_output_tensor_by_name(response, "reply").as_numpy()[0])


class _Client:
    def __init__(self, sender: Any, closer: compat.LateCloser, parameters: str) -> None:
        self._parameters = parameters
        self._sender = sender
        self._closer = closer

    def cancelled(self) -> bool:
        return bool(self._sender.is_cancelled())

    def send(self, tensors: Tensors, last: bool) -> None:
        compat.send(self._sender, pb.InferenceResponse([pb.Tensor(*item) for item in tensors.items()]), last)

    def fail(self, error: RequestError) -> None:
        if error.code is Code.CANCELLED:
            self._closer.end(self._sender)
        else:
            compat.send(self._sender, compat.error_response(compat.as_asked(error, self._parameters)), last=True)


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        with starting(args) as context:
            self._context = context
            pipeline, run = context.pipeline, context.run
            self._recorder = TritonRecorder()
            self._tracer = Tracer(run.server_pid, pipeline.name)
            self._closer = compat.LateCloser()
            self._presence = run.enter(context.model)
            sibling = next(model for model in pipeline.public_models if model != context.model)
            self._watchers = [Watcher(run, sibling, died=lambda: None, restarted=lambda: None)]
            stages = []
            for index, stage in enumerate(pipeline.stages):
                restarts = partial(self._recorder, metrics.RESTARTS, pipeline=pipeline.name, stage=stage, replica="0")
                restarts(0)
                watcher = Watcher(run, pipeline.stage_model(stage), partial(self._died, index), partial(restarts, 1))
                self._watchers.append(watcher)
                stages.append(_Stage(pipeline.stage_model(stage), run.secret(), watcher))
            self._front = Front(
                pipeline,
                decoupled=context.model != pipeline.name,
                stages=stages,
                record=partial(self._recorder, model=context.model),
                set_busy=self._presence.set_busy,
                draining=partial(run.marked, "draining"),
            )
            for watcher in self._watchers:
                watcher.start()

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            tensors = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
            client = _Client(request.get_response_sender(), self._closer, request.parameters())
            self._front.take(tensors, request.parameters(), client, request.request_id(), self._tracer.of(request))

    def finalize(self) -> None:
        for watcher in self._watchers:
            watcher.close()
        self._front.close()
        self._closer.close()
        self._tracer.close()
        self._recorder.close()
        leave(self._context, self._presence)

    def _died(self, stage: int) -> None:
        self._front.links[stage].interrupt("has died")
