"""The server that a suite measures."""

import re
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from omni_backend.bench.options import Options
from omni_backend.config.settings import PipelineConfig
from omni_backend.errors import StartError
from omni_backend.launch.gateway import GatewayProcess
from omni_backend.launch.server import Addresses, Server, probe
from omni_backend.launch.supervisor import Supervisor
from omni_backend.metrics import KERNEL_FALLBACKS
from omni_backend.models.registry import open_pipeline
from omni_client import Client, OmniError

PEER = "the other release"
PEER_SECONDS = 300  # for its start


@dataclass(frozen=True)
class Serving:
    client: Client
    server: Server


def pipeline_for(kind: str, model: object, options: Options, *settings: str) -> PipelineConfig:
    return open_pipeline(kind, str(model), _settings(options, settings))


def _settings(options: Options, more: Sequence[str]) -> list[str]:
    return [f"dtype={options.dtype}", f"devices={0 if options.device == 'cuda' else 'cpu'}", *options.settings, *more]


@contextmanager
def serving(kind: str, model: object, options: Options, *settings: str, gateway: bool = False) -> Iterator[Serving]:
    pipelines, addresses = [pipeline_for(kind, model, options, *settings)], Addresses.unused(openai=gateway)
    gateway_process = GatewayProcess(addresses, pipelines, None, 1 << 20) if gateway else None
    with (
        Supervisor(pipelines, addresses, gateway=gateway_process) as supervisor,
        Client(addresses.url("grpc")) as client,
    ):
        try:
            yield Serving(client, supervisor.server)
        except OmniError as error:
            raise StartError(f"a request failed: {error}") from None
        if fallbacks := kernel_fallbacks(f"{addresses.url('metrics')}/metrics"):
            raise StartError(f"a kernel was left out, so the figures would mislead: {fallbacks[0]}")


@contextmanager
def serving_peer(kind: str, model: object, options: Options, *settings: str) -> Iterator[Client | None]:
    """The same pipeline from the release that `--peer` names, if it names one."""
    if options.peer is None:
        yield None
        return
    addresses = Addresses.unused()
    command = [
        options.peer,
        "serve",
        kind,
        f"--model={model}",
        *(f"--set={each}" for each in _settings(options, settings)),
    ]
    command += [f"--{service}-port={getattr(addresses, service)}" for service in ("http", "grpc", "metrics")]
    try:  # not in this folder, from which Triton's stubs would import
        process = subprocess.Popen(command, cwd="/", stdout=sys.stderr)
    except OSError as error:
        raise StartError(f"--peer: {error}") from None
    try:
        deadline = time.monotonic() + PEER_SECONDS
        while any(probe(addresses.url("http"), name) for name in (kind, f"{kind}_stream")):
            if process.poll() is not None or time.monotonic() > deadline:
                raise StartError("--peer: its server did not start")
            time.sleep(0.2)
        with Client(addresses.url("grpc")) as client:
            yield client
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(60)
        process.kill()


def kernel_fallbacks(url: str) -> list[str]:
    """The labels of each."""
    return [labels for labels, value in series(url, KERNEL_FALLBACKS.name) if value]


def series(url: str, name: str) -> list[tuple[str, float]]:
    """Of one metric, each with its labels."""
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=10) as response:
        found = re.findall(rf"^{name}{{(.*)}} (\S+)$", response.read().decode(), re.MULTILINE)
    return [(labels, float(value)) for labels, value in found]


def from_clients(clients: int, ask: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    with ThreadPoolExecutor(clients) as pool:
        return list(pool.map(ask, items))
