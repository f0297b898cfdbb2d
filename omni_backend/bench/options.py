"""What all suites share: their options, and the server that they measure."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from omni_backend.config.pipeline_file import load_pipeline
from omni_backend.launch.server import Addresses
from omni_backend.launch.supervisor import Supervisor
from omni_client import Client


@dataclass(frozen=True)
class Options:
    model: str | None
    dtype: str
    rounds: int
    clients: int
    size: int
    steps: int


@contextmanager
def serving(kind: str, model: str, options: Options, *settings: str) -> Iterator[Client]:
    pipeline = load_pipeline(kind, model, [f"dtype={options.dtype}", "devices=cpu", *settings])
    with Supervisor([pipeline], Addresses.unused()) as supervisor, Client(supervisor.addresses.url("grpc")) as client:
        yield client
