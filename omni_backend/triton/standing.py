"""A public model's dealings with its sibling, with its own other lives, and with whoever started the server."""

import threading
import time
from contextlib import ExitStack

from omni_backend.host.liveness_lock import LivenessLock
from omni_backend.host.threads import lasting
from omni_backend.pipeline.frontend import Frontend
from omni_backend.pipeline.session_store import FileSessionStore
from omni_backend.triton.context import Context

LOOK_SECONDS, SHELVE_SECONDS = 0.5, 10.0


class PublicStanding:
    _frontend: Frontend

    def __init__(self, context: Context) -> None:
        self.set_load, self.beat = context.life.set_load, context.life.beat
        self._context, self._run = context, context.run
        self._shelf = FileSessionStore(context.run, context.model)
        self._others: list[LivenessLock] = []
        self._open = ExitStack()
        self._inheriting = True
        self._heirs: list[str] = []
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._thread = lasting("omni-lives", self._follow)

    def start(self, frontend: Frontend) -> None:
        """Returns once the model's earlier lives have put their conversations on the shelf."""
        self._frontend = frontend
        frontend.inherit(self._shelf)
        deadline = time.monotonic() + SHELVE_SECONDS
        while time.monotonic() < deadline and not all(map(self._has_shelved, self._context.other_lives()[0])):
            time.sleep(0.05)
        self._look()
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join(5)

    def admitted_elsewhere(self) -> int:
        with self._lock:
            return sum(life.admitted for life in self._others)

    def draining(self) -> bool:
        return self._run.marked("draining")

    def _has_shelved(self, life: str) -> bool:
        return self._context.life.name in "".join(self._run.marks(f"{life}.shelved"))

    def _follow(self) -> None:
        while not self._closed.wait(LOOK_SECONDS):
            self._look()

    def _look(self) -> None:
        context = self._context
        with self._lock:
            self._others = []
            self._open.close()
            lives = [
                x for model in context.pipeline.public_models for x in self._open.enter_context(self._run.lives(model))
            ]
            self._others = [life for life in lives if life.name != context.life.name and life.alive()]
        names = [life.name for life in self._others if life.model == context.model]
        heirs = [name for name in names if name > context.life.name]
        if heirs != self._heirs:
            self._frontend.bequeath(self._shelf if heirs else None)
            self._run.put(f"{context.life.name}.shelved", " ".join(heirs))
            self._inheriting |= not heirs  # a reload has failed, and the shelf must be emptied
            self._heirs = heirs
        if self._inheriting and not names:
            self._frontend.inherit(None, self._shelf.take_all())
            self._inheriting = False
