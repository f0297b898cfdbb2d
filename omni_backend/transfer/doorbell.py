"""Wakes a thread in this process, or in another on this host. A ring says only "look now", and may be lost."""

import secrets
import select
import socket
from contextlib import suppress


class Doorbell:
    def __init__(self) -> None:
        self.name = f"omni-{secrets.token_hex(8)}"
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._socket.bind(f"\0{self.name}")  # abstract, so it leaves no file behind

    def ring(self, name: str) -> None:
        with suppress(OSError):
            self._socket.sendto(b"", f"\0{name}")

    def wait(self, seconds: float) -> bool:
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        if not poll.poll(seconds * 1000):
            return False
        with suppress(OSError):
            for _ in range(64):
                self._socket.recv(1)
        return True

    def close(self) -> None:
        self._socket.close()
