"""Calls a replica that runs in another Triton, over gRPC, with the same messages as a replica in this one."""

import time
from collections.abc import Callable
from typing import Any

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from omni_backend.messages import Call, Poll, Reply
from omni_backend.pipeline.pieces import PIECE_BYTES, call_in_pieces
from omni_backend.pipeline.replica_set import RemoteStatus
from omni_backend.pipeline.stage_client import CallFailed

CALL_SECONDS = 10.0
OPEN_SECONDS = 2.0
LENGTH_BYTES = 4  # In Triton's raw format, each element of a BYTES tensor starts with its length.
_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    # Without this, a new channel would inherit an old one's connection and backoff.
    ("grpc.use_local_subchannel_pool", 1),
]


class StageConnection:
    """Holds one gRPC connection to a stage's Triton model."""

    def __init__(self, address: str, model: str, secret: bytes, piece_bytes: int = PIECE_BYTES) -> None:
        self._model = model
        self._secret = secret
        self._piece_bytes = piece_bytes
        self._channel = grpc.insecure_channel(address, _OPTIONS)
        self._infer = service_pb2_grpc.GRPCInferenceServiceStub(self._channel).ModelInfer

    def call(self, call: Call, seconds: float) -> Reply:
        return call_in_pieces(lambda data: self._round_trip(data, seconds), call, self._piece_bytes)

    def _round_trip(self, data: bytes, seconds: float) -> bytes:
        request: Any = service_pb2.ModelInferRequest(model_name=self._model)
        for name, value in (("secret", self._secret), ("call", data)):
            request.inputs.add(name=name, datatype="BYTES", shape=[1])
            request.raw_input_contents.append(len(value).to_bytes(LENGTH_BYTES, "little") + value)
        try:
            return self._infer(request, timeout=seconds).raw_output_contents[0][LENGTH_BYTES:]
        except grpc.RpcError as error:
            raise CallFailed(error.details()) from None

    def close(self) -> None:
        self._channel.close()


class Remote:
    """Carries calls to a replica on Ray. It implements `StageTransport`."""

    pauses_when_idle = False

    def __init__(
        self,
        model: str,
        secret: bytes,
        read_status: Callable[[], RemoteStatus | None],
        grace_seconds: float,
        piece_bytes: int,
    ) -> None:
        """Requests wait for `grace_seconds` for a replica that neither answers nor reports that it is starting."""
        self._model = model
        self._secret = secret
        self._read_status = read_status
        self._piece_bytes = piece_bytes
        self._grace_seconds = max(grace_seconds, CALL_SECONDS)  # Ray needs a few seconds to restart an actor.
        self._connection: StageConnection | None = None
        self._answered_at = time.monotonic()
        self._restarts = self._status().restarts

    def call(self, call: Call) -> Reply:
        opening = isinstance(call, Poll) and call.opening
        if opening:  # The replica may have moved to another host.
            self.close()
            if address := self._status().address:
                self._connection = StageConnection(address, self._model, self._secret, self._piece_bytes)
        connection = self._connection
        if connection is None:
            raise CallFailed("it runs on no host")
        reply = connection.call(call, OPEN_SECONDS if opening else CALL_SECONDS)
        self._answered_at = time.monotonic()
        return reply

    def expected_back(self) -> bool:
        status = self._status()
        heard_at = max(self._answered_at, status.starting_at)
        return not status.error and time.monotonic() < heard_at + self._grace_seconds

    def stalled(self, since: float) -> None:
        """Does nothing. From here a frozen stage looks like a network fault, so only its own host may kill it."""

    def new_restarts(self) -> int:
        """Returns how often the replica has restarted since the previous call."""
        before = self._restarts
        self._restarts = max(self._status().restarts, before)
        return self._restarts - before

    def close(self) -> None:
        connection = self._connection
        self._connection = None
        if connection:
            connection.close()

    def _status(self) -> RemoteStatus:
        return self._read_status() or RemoteStatus()
