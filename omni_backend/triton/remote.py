"""A replica in another Triton, reached over gRPC with the same calls as one in this."""

import time
from collections.abc import Callable
from typing import Any

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from omni_backend.messages import Call, Poll, Reply
from omni_backend.pipeline.pieces import PIECE_BYTES, call_in_pieces
from omni_backend.pipeline.replica_set import Post
from omni_backend.pipeline.stage_client import CallFailed

CALL_SECONDS, OPEN_SECONDS = 10.0, 2.0
_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),  # or a new channel would inherit an old one's connection and backoff
]


class Line:
    """One connection to a stage's model."""

    def __init__(self, address: str, model: str, secret: bytes, piece_bytes: int = PIECE_BYTES) -> None:
        self._model, self._secret, self._piece_bytes = model, secret, piece_bytes
        self._channel = grpc.insecure_channel(address, _OPTIONS)
        self._infer = service_pb2_grpc.GRPCInferenceServiceStub(self._channel).ModelInfer

    def call(self, call: Call, seconds: float) -> Reply:
        return call_in_pieces(lambda data: self._exchange(data, seconds), call, self._piece_bytes)

    def _exchange(self, data: bytes, seconds: float) -> bytes:
        request: Any = service_pb2.ModelInferRequest(model_name=self._model)
        for name, value in (("secret", self._secret), ("call", data)):
            request.inputs.add(name=name, datatype="BYTES", shape=[1])
            request.raw_input_contents.append(len(value).to_bytes(4, "little") + value)
        try:
            return self._infer(request, timeout=seconds).raw_output_contents[0][4:]
        except grpc.RpcError as error:
            raise CallFailed(error.details()) from None

    def close(self) -> None:
        self._channel.close()


class Remote:
    """A `StageEnd`. It cannot tell a frozen stage from a cut link, so the stage's own host does the killing."""

    rests = False

    def __init__(
        self, model: str, secret: bytes, post: Callable[[], Post | None], patience: float, piece_bytes: int
    ) -> None:
        """`patience` is for how long requests wait without a sign of life."""
        self._model, self._secret, self._post, self._piece_bytes = model, secret, post, piece_bytes
        self._patience = max(patience, CALL_SECONDS)  # Ray needs a few seconds to start an actor again
        self._line: Line | None = None
        self._answered_at = time.monotonic()
        self._restarts = (post() or Post()).restarts

    def call(self, call: Call) -> Reply:
        if opening := isinstance(call, Poll) and call.opening:
            self.close()
            if address := (self._post() or Post()).address:
                self._line = Line(address, self._model, self._secret, self._piece_bytes)
        if (line := self._line) is None:
            raise CallFailed("it runs on no host")
        reply = line.call(call, OPEN_SECONDS if opening else CALL_SECONDS)
        self._answered_at = time.monotonic()
        return reply

    def expected_back(self) -> bool:
        post = self._post() or Post()
        return not post.error and time.monotonic() < max(self._answered_at, post.starting_at) + self._patience

    def stalled(self, since: float) -> None:
        pass

    def new_restarts(self) -> int:
        before, self._restarts = self._restarts, max((self._post() or Post()).restarts, self._restarts)
        return self._restarts - before

    def close(self) -> None:
        line, self._line = self._line, None
        if line:
            line.close()
