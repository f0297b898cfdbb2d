"""A Ray actor: runs one replica of a stage in a Triton of its own, and dies with it so that Ray restarts both."""

import logging
import os
import secrets
import subprocess
import sys
import threading
import time
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import ray

from omni_backend.errors import StartError
from omni_backend.host import logs
from omni_backend.host.network import ipv4_addresses
from omni_backend.host.rundir import scratch_folder
from omni_backend.launch.access import Access
from omni_backend.launch.export import export
from omni_backend.launch.replica_spec import ReplicaSpec
from omni_backend.launch.server import LOOK_SECONDS, Addresses, Server
from omni_backend.loading.checkpoint import first_line
from omni_backend.loading.hub import write_pins
from omni_backend.messages import Poll
from omni_backend.pipeline.stage_client import STALL_SECONDS, CallFailed
from omni_backend.triton.remote import Line

log = logging.getLogger(__name__)

RETRY_SECONDS = 10.0
PULSE_SECONDS = 1.0
CHOOSE_SECONDS = 300.0
_CHOOSE = """
import sys
from omni_backend.config.pipeline_file import load_pipeline
from omni_backend.worker.placement import choose_dtype
pipeline = load_pipeline("image", None, ["devices=" + sys.argv[1]])
print(choose_dtype(pipeline, "ar"))
"""


@dataclass(frozen=True)
class Report:
    life: str  # new at each restart
    host: str
    addresses: Addresses | None = None  # once it serves
    error: str = ""


class StageActor:
    def __init__(self) -> None:
        logs.start(logs.line_format("actor"))
        self._report = Report(secrets.token_hex(8), ray.util.get_node_ip_address())
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None
        os.environ.pop("OMP_NUM_THREADS", None)  # Ray sets it, to 1 for an actor that reserves no core

    def choose(self, devices: str) -> str:
        """The dtype that this host would take. In another process, so that torch does not stay."""
        command = [sys.executable, "-P", "-c", _CHOOSE, devices]
        return subprocess.check_output(command, text=True, timeout=CHOOSE_SECONDS).split()[-1]

    def attend(self, spec: ReplicaSpec | None) -> Report:
        """Starts at the first spec."""
        if spec and not self._thread:
            self._thread = threading.Thread(target=self._live, args=(spec,), name="omni-stage", daemon=True)
            self._thread.start()
        return self._report

    def stop(self) -> None:
        self._stop.set()
        if self._thread:
            self._thread.join(STALL_SECONDS)

    def _live(self, spec: ReplicaSpec) -> None:
        try:
            with scratch_folder() as folder:
                self._serve(spec, folder)
        except Exception as error:
            self._report = replace(self._report, addresses=None, error=first_line(error))
            self._stop.wait(RETRY_SECONDS)
        if not self._stop.is_set():
            os._exit(1)

    def _serve(self, spec: ReplicaSpec, folder: Path) -> None:
        host = self._report.host
        model = spec.model
        repository = folder / "repository"
        write_pins(folder, spec.pins)
        if not spec.pipeline.kv_transfer_config.kv_connector_extra_config.net_devices:
            os.environ["UCX_NET_DEVICES"] = os.environ.get("UCX_NET_DEVICES") or interface_of(host)
        export([spec.on_this_host()], repository, spec.replica)
        addresses = Addresses.unused(host=host)
        notes = {"secret": spec.secret.decode(), "host": host}
        server = Server(
            repository=repository,
            models=[model],
            addresses=addresses,
            access=Access(apis=["inference"]),  # the stage itself refuses a call without the secret
            flags=["--allow-http=false"],
            notes=notes,
            only=True,
            pins=folder,
        )
        address = f"{host}:{addresses.grpc}"

        def silence() -> str | None:
            with closing(Line(address, model, spec.secret)) as line:
                try:
                    line.call(Poll("", 0), STALL_SECONDS)  # a stranger's, which is answered at once
                except CallFailed as error:
                    return str(error)
            return None

        def kill_when_frozen() -> None:
            while not (cause := silence()):
                time.sleep(PULSE_SECONDS)
            if server.process.poll() is None and not self._stop.is_set():
                log.error("%s does not answer; killing it: %s", model, cause)
                server.process.kill()

        try:
            server.wait_until_ready(self._stop, lambda: bool(server.states()) and not silence())
            self._report = replace(self._report, addresses=addresses)
            threading.Thread(target=kill_when_frozen, name="omni-pulse", daemon=True).start()
            while server.process.poll() is None and server.states() == [(True, False)]:
                if self._stop.wait(LOOK_SECONDS):
                    break
        finally:
            server.stop(gently=False)


def interface_of(host: str) -> str:
    for name, address in ipv4_addresses().items():
        if address == host:
            return name
    raise StartError(f"net_devices: no interface has {host} as its first IPv4 address, so name one")
