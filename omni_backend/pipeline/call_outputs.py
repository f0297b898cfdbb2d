"""Collects what a function or a Triton model gives, over all attempts, and turns it into the client's payloads."""

from collections.abc import Iterable

from omni_backend.config.nodes import Node, Source
from omni_backend.config.signature import Type
from omni_backend.config.values import Value
from omni_backend.errors import Code, RequestError, unavailable
from omni_backend.messages import Payload, Values
from omni_backend.pipeline.routes import Route
from omni_backend.pipeline.stage_outputs import END_OF_TEXT, client_payload, joined_pieces

_STREAMED_TYPES = (Type.TEXT, Type.AUDIO)


class CallOutputs:
    """Holds the pieces of one call. If the call is retried, it must repeat the pieces that were already streamed."""

    def __init__(self, node: Node, route: Route) -> None:
        self.pieces: list[Values] = []
        self._node = node
        self._main_outputs = {name: route.main_outputs.get(Source(node.name, name), ()) for name in node.outputs}
        self._count = 0  # how many pieces the current attempt has given
        self._sent = 0  # how many pieces the client has got

    def start_again(self) -> None:
        self._count = 0

    def add(self, piece: Values) -> None:
        self._count = piece.piece + 1
        if piece.piece >= self._sent:
            self.pieces[piece.piece :] = [piece]  # This also drops an earlier attempt's later pieces.
        elif self._streamed([piece]) == self._streamed([self.pieces[piece.piece]]):
            self.pieces[piece.piece] = piece
        else:
            raise self._another_answer()

    def take_unsent(self) -> list[Payload]:
        """Returns the text and the audio that the client has not got yet."""
        payloads = self._streamed(self.pieces[self._sent : self._count])
        if payloads:
            self._sent = self._count
        return payloads

    def finish(self) -> tuple[dict[str, Value], list[Payload]]:
        """Returns the call's values, and the rest of its main outputs for the client."""
        if self._count < self._sent:
            raise self._another_answer()
        values = joined_pieces(self._node, self.pieces[: self._count])
        payloads = self.take_unsent()
        for name, port in self._node.outputs.items():
            for main_output in self._main_outputs[name]:
                if port.type is Type.TEXT:
                    payloads.append(END_OF_TEXT)
                elif name not in values:
                    raise RequestError(Code.INTERNAL, f"{main_output}: stage {self._node.name} gave no {name}")
                elif port.type not in _STREAMED_TYPES:
                    payloads.append(client_payload(main_output, values[name]))
        return values, payloads

    def _streamed(self, pieces: Iterable[Values]) -> list[Payload]:
        payloads = []
        for piece in pieces:
            for name, value in piece.values.items():
                if self._node.outputs[name].type in _STREAMED_TYPES:
                    payloads += [client_payload(main_output, value) for main_output in self._main_outputs[name]]
        return payloads

    def _another_answer(self) -> RequestError:
        return unavailable(f"stage {self._node.name} was restarted, and did not repeat what it had streamed; ask again")
