"""Coordinates a public model with its sibling, with its own other instances, and with the server's launcher.

The sibling is the pipeline's other public model. Two instances of one model overlap while Triton reloads it.
"""

import threading
import time
from contextlib import ExitStack

from omni_backend.host.liveness_lock import LivenessLock
from omni_backend.host.threads import restarting_thread
from omni_backend.pipeline.frontend import Frontend
from omni_backend.pipeline.session_store import FileSessionStore
from omni_backend.triton.context import Context

REFRESH_SECONDS = 0.5
EXPORT_SECONDS = 10.0  # A new instance waits this long for the older ones to store their conversations.
EXPORT_POLL_SECONDS = 0.05
JOIN_SECONDS = 5.0


class PublicModelCoordinator:
    """Shares the load among a pipeline's public models, and passes conversations on during a reload."""

    _frontend: Frontend

    def __init__(self, context: Context) -> None:
        self.set_load = context.instance.set_load
        self.heartbeat = context.instance.beat
        self._context = context
        self._run = context.run
        self._store = FileSessionStore(context.run, context.model)
        self._others: list[LivenessLock] = []  # the other live instances of both public models
        self._open_files = ExitStack()  # keeps the files of `_others` open
        self._newer_instances: list[str] = []  # the instances of this model that started after this one
        self._importing = True  # whether the store may have conversations for this instance
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._thread = restarting_thread("omni-instances", self._keep_refreshing)

    def start(self, frontend: Frontend) -> None:
        """Returns once this model's older instances have stored their conversations."""
        self._frontend = frontend
        frontend.import_sessions(self._store)
        deadline = time.monotonic() + EXPORT_SECONDS
        while time.monotonic() < deadline and not all(map(self._has_exported, self._context.older_instances())):
            time.sleep(EXPORT_POLL_SECONDS)
        self._refresh()
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join(JOIN_SECONDS)

    def admitted_elsewhere(self) -> int:
        with self._lock:
            return sum(instance.admitted for instance in self._others)

    def draining(self) -> bool:
        return self._run.marked("draining")

    def _has_exported(self, older_instance: str) -> bool:
        exported_for = "".join(self._run.marks(f"{older_instance}.exported"))
        return self._context.instance.name in exported_for

    def _keep_refreshing(self) -> None:
        while not self._closed.wait(REFRESH_SECONDS):
            self._refresh()

    def _refresh(self) -> None:
        """Finds the other instances, and starts or ends the handover of conversations."""
        own_name = self._context.instance.name
        with self._lock:
            self._others = []
            self._open_files.close()
            instances = []
            for model in self._context.pipeline.public_models:
                instances += self._open_files.enter_context(self._run.open_instances(model))
            self._others = [instance for instance in instances if instance.name != own_name and instance.alive()]

        same_model = [instance.name for instance in self._others if instance.model == self._context.model]
        newer = [name for name in same_model if name > own_name]
        if newer != self._newer_instances:
            self._frontend.export_sessions(self._store if newer else None)
            self._run.put(f"{own_name}.exported", " ".join(newer))
            if not newer:  # The reload has failed, so this instance has to empty the store again.
                self._importing = True
            self._newer_instances = newer
        if self._importing and not same_model:
            self._frontend.import_sessions(None, self._store.take_all())
            self._importing = False
