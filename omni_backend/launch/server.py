"""Starts one tritonserver, and stops it so that nothing stays behind."""

import ctypes
import json
import logging
import os
import random
import signal
import socket
import subprocess
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext, suppress
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import IO

import psutil

from omni_backend.errors import StartError, shown
from omni_backend.host.network import direct_opener
from omni_backend.host.processes import Resident
from omni_backend.host.rundir import OWNER, RunDir
from omni_backend.launch.access import KEY_VARIABLE, Access, key_headers
from omni_backend.launch.hang_detector import FROZEN_SECONDS, HangDetector
from omni_backend.launch.tritonserver import command
from omni_backend.loading.hub import PINS_VARIABLE
from omni_backend.pipeline.router import MISMATCH

log = logging.getLogger(__name__)

START_SECONDS = 3600.0
EXIT_SECONDS = 8  # Triton waits this long for idle keep-alive connections, after we have drained
LOOK_SECONDS = 0.1  # Triton's readiness can only be polled
FIRST_PORT = 20_000  # of those that we choose; Ray's and Mooncake's lie below
MAX_LINE_BYTES = 1 << 16
_PR_SET_PDEATHSIG = 1


class TritonStartError(StartError):
    """tritonserver exited or hung while it started, and only its log has the cause."""


@dataclass(frozen=True)
class Addresses:
    host: str = "127.0.0.1"
    http: int = 8000
    grpc: int = 8001
    metrics: int = 8002
    openai: int | None = None

    @classmethod
    def unused(cls, openai: bool = False, host: str = host) -> "Addresses":
        """Not the kernel's choice: that could give a port to someone else while the models load."""
        first, last = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
        outside = [port for port in range(FIRST_PORT, 1 << 16) if not first <= port <= last]
        ports: list[int] = []
        with ExitStack() as stack:
            for port in [*random.SystemRandom().sample(outside, min(len(outside), 64)), 0, 0, 0, 0]:
                with suppress(OSError) if port else nullcontext():
                    if len(ports) < 3 + openai:
                        ports.append(stack.enter_context(socket.create_server((host, port))).getsockname()[1])
        return cls(host, *ports)

    def url(self, service: str) -> str:
        host = "127.0.0.1" if self.host == "0.0.0.0" else self.host
        return f"{'grpc' if service == 'grpc' else 'http'}://{host}:{getattr(self, service)}"

    def check_free(self, openai: bool = False) -> None:
        services = ["http", "grpc", "metrics"]
        if openai:
            services.append("openai")
        check_ports(self.host, {f"--{service}-port": getattr(self, service) for service in services})


def check_ports(host: str, ports: Mapping[str, int]) -> None:
    """Triton would find out only after loading the models, and gRPC would share a port in silence."""
    try:
        socket.create_server((host, 0)).close()
    except (OSError, ValueError, TypeError) as error:
        raise StartError(f"--host: cannot listen on {shown(host)}: {error}") from None
    with ExitStack() as stack:
        for option, port in ports.items():
            try:
                stack.enter_context(socket.create_server((host, port)))
            except OSError as error:
                raise StartError(f"{option}: cannot listen on {port}: {os.strerror(error.errno or 0)}") from None


def die_with_parent() -> Callable[[], None]:
    """A `preexec_fn`."""
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def tracing_flags(endpoint: str, rate: int) -> list[str]:
    if not endpoint.startswith(("http://", "https://")):
        raise StartError(
            f"--otlp-traces-endpoint: must be such as http://localhost:4318/v1/traces, not {shown(endpoint)}"
        )
    settings = ("mode=opentelemetry", f"opentelemetry,url={endpoint}", "level=TIMESTAMPS", f"rate={rate}")
    return [f"--trace-config={setting}" for setting in settings]


def _flags_without_gpu() -> list[str]:
    """On a host without NVIDIA's driver, turns off what Triton would try, and then report as errors."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return ["--allow-gpu-metrics=false", "--pinned-memory-pool-byte-size=0"]
    return []


def _log_lines(output: IO[bytes]) -> None:
    """Logs what Triton and the models print, so that it has a time. Our own standard output is for the ready line."""
    with output:
        while line := output.readline(MAX_LINE_BYTES):
            log.info("tritonserver: %s", line.decode(errors="replace").rstrip())


def probe(url: str, model: str, timeout: float = 5.0, headers: dict[str, str] | None = None) -> str | None:
    """Returns None if the model and all its stages answer, or else what is wrong.

    Without `headers` it sends the environment's API key, as the client does.
    """
    if headers is None:
        headers = key_headers(os.environ.get(KEY_VARIABLE))
    route = "generate_stream" if model.endswith("_stream") else "generate"
    request = urllib.request.Request(f"{url}/v2/models/{model}/{route}", b'{"health_check": true}', headers)
    try:
        with direct_opener().open(request, timeout=timeout) as response:
            body = response.read()
    except urllib.error.HTTPError as error:
        with error:
            body = error.read()
        if error.code == HTTPStatus.FORBIDDEN:
            return f"the API key is missing or wrong; give --api-key or {KEY_VARIABLE}"
    except OSError as error:
        return f"no answer: {error}"
    try:
        answer = json.loads(body.removeprefix(b"data:"))
    except ValueError:
        return f"not an answer of Triton's: {shown(body)}"
    return None if "stats" in answer else str(answer.get("error", answer))


class Server:
    def __init__(
        self,
        repository: Path,
        models: Sequence[str],
        addresses: Addresses,
        access: Access,
        log: IO[bytes] | None = None,
        flags: Sequence[str] = (),
        notes: Mapping[str, str] | None = None,
        only: bool = False,
        pins: Path | None = None,
    ) -> None:
        """Call it from a thread that outlives the server, which dies with it.

        `models` are watched, and with `only` no others are loaded. `notes` are in its folder before it starts.
        `pins` is a folder for the revisions from the hub, if they are to outlive it.
        """
        addresses.check_free()
        self.addresses = addresses
        self.models = models
        self._pulses: dict[str, HangDetector] = {}
        self._held = ExitStack()
        self._key_headers = key_headers(access.key)
        arguments, environment = command(
            [
                f"--model-repository={repository}",
                *(f"--{service}-address={addresses.host}" for service in ("http", "grpc", "metrics")),
                *(f"--{service}-port={getattr(addresses, service)}" for service in ("http", "grpc", "metrics")),
                "--model-control-mode=explicit",  # for adding replicas; it is closed to clients
                *(f"--load-model={model}" for model in (models if only else ["*"])),
                *access.triton_flags(),
                "--disable-auto-complete-config",
                f"--exit-timeout-secs={EXIT_SECONDS}",
                "--log-info=false",
                *_flags_without_gpu(),
                *flags,
            ]
        )
        environment.pop(KEY_VARIABLE, None)  # the models have no use for it
        self.process = subprocess.Popen(
            ["/bin/sh", "-c", 'read -r _ && exec "$@"', "sh", *arguments],  # its folder is named after its pid
            env=environment | ({PINS_VARIABLE: str(pins)} if pins else {}),
            stdin=subprocess.PIPE,
            stdout=log or subprocess.PIPE,
            stderr=log,
            start_new_session=True,  # so that Ctrl-C reaches only us, and we can drain first
            preexec_fn=die_with_parent(),
        )
        if self.process.stdout:
            threading.Thread(target=_log_lines, args=[self.process.stdout], name="omni-stdout", daemon=True).start()
        self.run = RunDir(self.process.pid)
        self._held.enter_context(closing(self.run.enter(OWNER)))
        for name, text in (notes or {}).items():
            self.run.put(name, text)
        assert self.process.stdin
        with self.process.stdin as gate:
            gate.write(b"\n")

    def wait_until_ready(self, stop: threading.Event, ready: Callable[[], bool] | None = None) -> None:
        deadline = time.monotonic() + START_SECONDS
        while not stop.wait(LOOK_SECONDS):
            exited = self.process.poll() is not None
            if errors := [error for error in self.run.marks("*.error") if error]:
                raise StartError(errors[0])
            if exited:
                raise TritonStartError(f"tritonserver exited with status {self.process.returncode} while starting")
            if time.monotonic() > deadline:
                raise TritonStartError(f"tritonserver was not ready after {START_SECONDS:g} s")
            if ready() if ready else self._answers():
                return

    def states(self) -> list[tuple[bool, bool]]:
        """For each life of a watched model: whether it is alive, and whether it has requests."""
        with self.run.lives() as lives:
            return [(life.alive(), life.busy) for life in lives if life.model in self.models and life.serving_since]

    def kill_frozen(self) -> None:
        """Its public models that have stood still for FROZEN_SECONDS. Call it at intervals."""
        with self.run.lives() as lives:
            watched = [life for life in lives if life.model in self.models and life.serving_since and life.alive()]
            self._pulses = {life.name: self._pulses.get(life.name) or HangDetector() for life in watched}
            for life in watched:
                if self._pulses[life.name].has_stopped(life.beats):
                    log.error("%s has stood still for %g s; killing it", life.model, FROZEN_SECONDS)
                    life.resident.signal(signal.SIGKILL)

    def drain(self, hurry: threading.Event) -> None:
        """Refuses new requests, and waits for the others. Each of those has a deadline."""
        self.run.mark("draining")
        while self.process.poll() is None and (True, True) in self.states() and not hurry.wait(LOOK_SECONDS):
            self.kill_frozen()

    def stop(self, gently: bool = True) -> None:
        residents = list(map(Resident.of, self.pids()))
        if gently and self.process.poll() is None:
            self.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(2 * EXIT_SECONDS + 5)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)  # its group holds only it and its models
        self.process.wait()
        for resident in residents:
            resident.remove_shared_memory()
        self.run.remove()
        self._held.close()

    def _answers(self) -> bool:
        for model in self.models:
            trouble = probe(self.addresses.url("http"), model, headers=self._key_headers)
            if trouble and MISMATCH in trouble:  # which no wait would mend
                raise StartError(trouble)
            if trouble:
                return False
        return True

    def pids(self) -> list[int]:
        """Every process in the server's group, including models that are still loading."""
        found = []
        for pid in psutil.pids():
            with suppress(ProcessLookupError):
                if os.getpgid(pid) == self.process.pid:
                    found.append(pid)
        return found
