"""Runs the weight holder, the process that keeps a server's shared weights while its workers come and go.

Shared memory lasts for as long as some process has its file descriptor, on a GPU as on a CPU. So the holder only keeps
descriptors, and passes them to the workers that ask. It maps no memory, and needs neither torch nor CUDA.
"""

import glob
import os
import signal
import socket
import sys
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

from omni_backend.host.liveness_lock import SUFFIX
from omni_backend.host.processes import ProcessIdentity
from omni_backend.sharing.protocol import Channel, Claim, Loaded, Put, Release
from omni_backend.sharing.table import User, WeightTable

POLL_SECONDS = 0.5  # how often it looks for models that have been unloaded
FIRST_WORKER_SECONDS = 30.0  # it does not end before its first worker has come, or this time has passed


class Holder:
    def __init__(self, run_folder: Path, server: ProcessIdentity) -> None:
        self._run_folder = run_folder
        self._server = server
        self._table = WeightTable()
        self._changed = threading.Condition()  # guards the table
        self._threads: list[threading.Thread] = []

    def run(self, listener: socket.socket) -> None:
        """Serves the workers, and returns when the last stage or the server has gone."""
        listener.settimeout(POLL_SECONDS)
        stays_until = time.monotonic() + FIRST_WORKER_SECONDS
        while self._server.alive:
            with suppress(TimeoutError):
                connected, _ = listener.accept()
                thread = threading.Thread(target=self._serve, args=(Channel(connected),), daemon=True)
                thread.start()
                self._threads.append(thread)
                stays_until = 0.0
            self._threads = [thread for thread in self._threads if thread.is_alive()]
            with self._changed:
                if not all(user.is_connected for user in self._table.users):
                    self._table.forget_unloaded(self._is_loaded)
                if not self._threads and not self._table.users and time.monotonic() > stays_until:
                    return

    def _is_loaded(self, model: str) -> bool:
        """Tells whether the model has an instance. A dead one counts too, since it will be loaded again."""
        return bool(glob.glob(f"{glob.escape(model)}.[0-9]*{SUFFIX}", root_dir=self._run_folder))

    def _serve(self, channel: Channel) -> None:
        with closing(channel), suppress(OSError):  # the worker has ended
            hello, _ = channel.receive()
            with self._changed:
                user = self._table.connect(hello)
            try:
                channel.send(None)
                while True:
                    self._handle(channel, user, *channel.receive())
            finally:
                with self._changed:
                    self._table.disconnect(user)
                    self._changed.notify_all()

    def _handle(self, channel: Channel, user: User, message: object, descriptor: int | None) -> None:
        table = self._table
        with self._changed:
            match message:
                case Claim(key):
                    self._changed.wait_for(lambda: table.claims.get(key, user) is user)
                    entry = table.claim(user, key)
                    channel.send(entry, table.descriptors[entry.segment] if entry and entry.segment else None)
                case Put(key, entry):
                    table.put(user, key, entry, descriptor)
                case Release(key):
                    table.release(user, key)
                case Loaded(keys):
                    table.finish_loading(user, keys)
                    channel.send(None)
            self._changed.notify_all()


def main() -> None:
    run_folder, server_pid, listener = sys.argv[1:]
    for number in (signal.SIGINT, signal.SIGTERM):  # these are meant for the server, which then drains
        signal.signal(number, signal.SIG_IGN)
    # The worker that starts the holder waits for this process, and the child goes on without a parent of ours.
    if pid := os.fork():
        print(pid, flush=True)
        os._exit(0)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    Holder(Path(run_folder), ProcessIdentity.of(int(server_pid))).run(socket.socket(fileno=int(listener)))
    os._exit(0)


if __name__ == "__main__":
    main()
