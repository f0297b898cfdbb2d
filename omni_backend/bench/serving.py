"""Starts the servers that a suite measures, and reads their metrics."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from omni_backend.bench.options import Options
from omni_backend.config.settings import PipelineConfig
from omni_backend.errors import StartError
from omni_backend.host.network import direct_opener
from omni_backend.launch.gateway import GatewayProcess, gateway_is_ready
from omni_backend.launch.server import Addresses, Server, probe
from omni_backend.launch.supervisor import Supervisor
from omni_backend.metrics import KERNEL_FALLBACKS
from omni_backend.models.registry import open_pipeline
from omni_client import Client, OmniError

METRICS_LAG_SECONDS = 0.3
PEER = "the other release"
START_SECONDS = 300  # for a server that runs as a command
STOP_SECONDS = 60


@dataclass(frozen=True)
class Serving:
    client: Client
    server: Server


def pipeline_for(kind: str, model: object, options: Options, *settings: str) -> PipelineConfig:
    return open_pipeline(kind, str(model), _settings(options, settings))


def _settings(options: Options, more: Sequence[str]) -> list[str]:
    devices = "0" if options.device == "cuda" else "cpu"
    return [f"dtype={options.dtype}", f"devices={devices}", *options.settings, *more]


@contextmanager
def serving(kind: str, model: object, options: Options, *settings: str, gateway: bool = False) -> Iterator[Serving]:
    """Runs our server for one pipeline. Raises at the end if a kernel fell back to its plain form."""
    pipelines = [pipeline_for(kind, model, options, *settings)]
    addresses = Addresses.unused(openai=gateway)
    gateway_process = GatewayProcess(addresses, pipelines, key=None, max_body=1 << 20) if gateway else None
    with (
        Supervisor(pipelines, addresses, gateway=gateway_process) as supervisor,
        Client(addresses.url("grpc")) as client,
    ):
        try:
            yield Serving(client, supervisor.server)
        except OmniError as error:
            raise StartError(f"a request failed: {error}") from None
        fallbacks = kernel_fallbacks(f"{addresses.url('metrics')}/metrics")
        if fallbacks:
            raise StartError(f"a kernel was left out, so the figures would mislead: {fallbacks[0]}")


@contextmanager
def serving_peer(kind: str, model: object, options: Options, *settings: str) -> Iterator[Client | None]:
    """Runs the same pipeline in the release that `--peer` names. Yields None without that option."""
    if options.peer is None:
        yield None
        return
    with (
        serving_command([options.peer], kind, model, options, *settings) as addresses,
        Client(addresses.url("grpc")) as client,
    ):
        yield client


@contextmanager
def serving_command(
    program: Sequence[str], kind: str, model: object, options: Options, *settings: str, gateway: bool = False
) -> Iterator[Addresses]:
    """Runs `omni serve` as a user would. `program` stands for `omni`, of this release or of another."""
    addresses = Addresses.unused(openai=gateway)
    command = [*program, "serve", kind, f"--model={model}"]
    command += [f"--set={each}" for each in _settings(options, settings)]
    command += addresses.port_flags()
    if gateway:
        command.append(f"--openai-port={addresses.openai}")
    try:
        # Triton's stubs import from the working directory, which may be a checkout of another release.
        process = subprocess.Popen(command, cwd="/", stdout=sys.stderr)
    except OSError as error:
        raise StartError(f"cannot run {program[0]}: {error}") from None
    try:
        deadline = time.monotonic() + START_SECONDS
        while not _is_serving(addresses, kind):
            if process.poll() is not None or time.monotonic() > deadline:
                raise StartError(f"the server of {program[0]} did not start")
            time.sleep(0.2)
        yield addresses
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(STOP_SECONDS)
        process.kill()


def _is_serving(addresses: Addresses, kind: str) -> bool:
    if any(probe(addresses.url("http"), name) for name in (kind, f"{kind}_stream")):
        return False
    return addresses.openai is None or gateway_is_ready(addresses.url("openai"))


def kernel_fallbacks(url: str) -> list[dict[str, str]]:
    """Returns the labels of each kernel that failed its check."""
    return [sample.labels for sample in read_samples(url, KERNEL_FALLBACKS.name) if sample.value]


def read_samples(url: str, name: str) -> list[Sample]:
    """Returns the samples of one name from a Prometheus endpoint."""
    with direct_opener().open(url, timeout=10) as response:
        families = text_string_to_metric_families(response.read().decode())
    return [sample for family in families for sample in family.samples if sample.name == name]


def read_counter(ours: Serving, name: str) -> float:
    """Returns a counter's sum over all labels, once the stages have had time to report their latest events."""
    time.sleep(METRICS_LAG_SECONDS)
    url = f"{ours.server.addresses.url('metrics')}/metrics"
    return sum(sample.value for sample in read_samples(url, name))


def from_clients(clients: int, send: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """Calls `send` for each item, `clients` at a time, and returns the results in order."""
    with ThreadPoolExecutor(clients) as pool:
        return list(pool.map(send, items))
