"""Accepts connections a few at a time, and closes those that send no request, which uvicorn would keep for ever."""

import asyncio
import socket
from typing import ClassVar

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

# At this many connections, each new one closes the one that has been idle the longest. The number is far above the
# limit on requests, because in a burst most connections look idle only since their requests have not been read yet.
MAX_CONNECTIONS = 16_384
HEAD_SECONDS = 20.0  # the longest wait for a request's first line and headers
ACCEPTS_AT_ONCE = 32  # per iteration of the event loop, during which no stream makes progress
LISTEN_BACKLOG = 4096  # the connections that the kernel queues until they are accepted


class Server(uvicorn.Server):
    """Sets the listen backlog separately from the accepts per loop iteration. asyncio uses one number for both."""

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self.config.backlog = ACCEPTS_AT_ONCE
        await super().startup(sockets)
        for server in self.servers:
            for listener in server.sockets:
                with listener.dup() as same_socket:
                    same_socket.listen(LISTEN_BACKLOG)


class Connection(H11Protocol):
    """Speaks HTTP/1.1 on one connection, and closes it if no request arrives in time."""

    _idle: ClassVar[dict["Connection", asyncio.TimerHandle]] = {}  # each one's timer, the oldest first

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        while self._idle and len(self.connections) >= MAX_CONNECTIONS:
            oldest = next(iter(self._idle))
            oldest.close_idle()
        self._start_timer(HEAD_SECONDS)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def handle_events(self) -> None:
        previous_cycle = self.cycle
        super().handle_events()
        got_request = self.cycle is not previous_cycle
        became_websocket = self not in self.connections  # uvicorn hands a WebSocket to another protocol
        if got_request or became_websocket:
            self._stop_timer()

    def on_response_complete(self) -> None:
        if not self.transport.is_closing():
            self._start_timer(self.timeout_keep_alive + HEAD_SECONDS)
        super().on_response_complete()

    def close_idle(self) -> None:
        self._stop_timer()
        self.connections.discard(self)
        self.transport.close()

    def _start_timer(self, seconds: float) -> None:
        self._stop_timer()
        self._idle[self] = self.loop.call_later(seconds, self.close_idle)

    def _stop_timer(self) -> None:
        if timer := self._idle.pop(self, None):
            timer.cancel()
