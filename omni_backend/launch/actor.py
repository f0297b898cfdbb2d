"""Runs one replica of a stage as a Ray actor, in a Triton of its own. If Triton dies, Ray restarts both."""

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
from omni_backend.host.child import CLUSTER_VARIABLE
from omni_backend.host.network import ipv4_addresses
from omni_backend.host.rundir import scratch_folder
from omni_backend.launch.access import Access
from omni_backend.launch.export import export
from omni_backend.launch.replica_spec import ReplicaSpec
from omni_backend.launch.server import POLL_SECONDS, Addresses, InstanceState, Server
from omni_backend.loading.checkpoint import first_line
from omni_backend.loading.hub import write_pins
from omni_backend.messages import Poll
from omni_backend.pipeline.stage_client import STALL_SECONDS, CallFailed
from omni_backend.triton.remote import StageConnection

log = logging.getLogger(__name__)

RETRY_SECONDS = 10.0
PING_SECONDS = 1.0
CHOOSE_DTYPE_SECONDS = 300.0
_CHOOSE_DTYPE = """
import sys
from omni_backend.config.pipeline_file import load_pipeline
from omni_backend.worker.placement import choose_dtype
pipeline = load_pipeline("image", None, ["devices=" + sys.argv[1]])
print(choose_dtype(pipeline, "ar"))
"""


@dataclass(frozen=True)
class Report:
    """Tells the driver how an actor's replica is doing."""

    incarnation: str  # changes each time that Ray restarts the actor
    host: str
    addresses: Addresses | None = None  # set once the replica serves
    error: str = ""


class StageActor:
    """Starts a replica's Triton, watches it, and exits when it dies."""

    def __init__(self) -> None:
        logs.start(logs.line_format("actor"))
        self._report = Report(incarnation=secrets.token_hex(8), host=ray.util.get_node_ip_address())
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None
        os.environ.pop("OMP_NUM_THREADS", None)  # Ray sets this to 1 for an actor that reserves no core

    def choose_dtype(self, devices: str) -> str:
        """Returns what `dtype: auto` means on this host. A subprocess finds out, so that the actor needs no torch."""
        command = [sys.executable, "-P", "-c", _CHOOSE_DTYPE, devices]
        return subprocess.check_output(command, text=True, timeout=CHOOSE_DTYPE_SECONDS).split()[-1]

    def poll(self, spec: ReplicaSpec | None) -> Report:
        """Returns the replica's state. The first call that has a spec starts the replica."""
        if spec and not self._thread:
            self._thread = threading.Thread(target=self._run, args=(spec,), name="omni-stage", daemon=True)
            self._thread.start()
        return self._report

    def stop(self) -> None:
        self._stop.set()
        if self._thread:
            self._thread.join(STALL_SECONDS)

    def _run(self, spec: ReplicaSpec) -> None:
        try:
            with scratch_folder() as folder:
                self._serve(spec, folder)
        except Exception as error:
            self._report = replace(self._report, addresses=None, error=first_line(error))
            self._stop.wait(RETRY_SECONDS)
        if not self._stop.is_set():
            os._exit(1)  # Ray restarts the actor

    def _serve(self, spec: ReplicaSpec, folder: Path) -> None:
        host = self._report.host
        model = spec.model
        repository = folder / "repository"
        write_pins(folder, spec.pins)
        os.environ[CLUSTER_VARIABLE] = "1"
        if not spec.pipeline.kv_transfer_config.kv_connector_extra_config.net_devices:
            os.environ["UCX_NET_DEVICES"] = os.environ.get("UCX_NET_DEVICES") or interface_of(host)
        export([spec.on_this_host(folder / "functions")], repository, spec.replica)
        addresses = Addresses.unused(host=host)
        notes = {"secret": spec.secret.decode(), "host": host}
        server = Server(
            repository=repository,
            models=[model],
            addresses=addresses,
            access=Access(apis=["inference"]),  # the stage itself refuses a call without the secret
            flags=["--allow-http=false"],
            notes=notes,
            load_all=False,
            pins=folder,
        )
        address = f"{host}:{addresses.grpc}"

        def ping() -> str | None:
            """Returns why the stage does not answer, or None if it does."""
            with closing(StageConnection(address, model, spec.secret)) as connection:
                try:
                    connection.call(Poll("", 0), STALL_SECONDS)  # an unknown caller's poll is answered at once
                except CallFailed as error:
                    return str(error)
            return None

        def kill_when_frozen() -> None:
            cause = ping()
            while not cause:
                time.sleep(PING_SECONDS)
                cause = ping()
            if server.process.poll() is None and not self._stop.is_set():
                log.error("%s does not answer; killing it: %s", model, cause)
                server.process.kill()

        healthy = [InstanceState(alive=True, busy=False)]  # only a public model is ever busy
        try:
            server.wait_until_ready(self._stop, lambda: bool(server.states()) and not ping())
            self._report = replace(self._report, addresses=addresses)
            threading.Thread(target=kill_when_frozen, name="omni-ping", daemon=True).start()
            while server.process.poll() is None and server.states() == healthy:
                if self._stop.wait(POLL_SECONDS):
                    break
        finally:
            server.stop(gently=False)


def interface_of(host: str) -> str:
    for name, address in ipv4_addresses().items():
        if address == host:
            return name
    raise StartError(f"net_devices: no interface has {host} as its first IPv4 address, so name one")
