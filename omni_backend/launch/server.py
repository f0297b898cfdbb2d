"""Starts one tritonserver, and stops it without leaving processes or shared memory behind."""

import ctypes
import json
import logging
import os
import random
import secrets
import signal
import socket
import subprocess
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import IO, NamedTuple

import psutil

from omni_backend.errors import StartError, shown
from omni_backend.host.child import PR_SET_PDEATHSIG
from omni_backend.host.liveness_lock import LivenessLock
from omni_backend.host.network import direct_opener
from omni_backend.host.rundir import OWNER, ROOT, RunDir
from omni_backend.launch.access import KEY_VARIABLE, Access, key_headers
from omni_backend.launch.hang_detector import FROZEN_SECONDS, HangDetector
from omni_backend.launch.other_models import other_models, report_load_errors
from omni_backend.launch.tritonserver import command
from omni_backend.loading.hub import PINS_VARIABLE
from omni_backend.loading.triton_config import model_folders
from omni_backend.pipeline.router import MISMATCH

log = logging.getLogger(__name__)

START_SECONDS = 3600.0
EXIT_SECONDS = 8  # Triton waits this long for idle keep-alive connections, after we have drained
POLL_SECONDS = 0.1  # Triton's readiness can only be polled
FIRST_PORT = 20_000  # the lowest port that we choose ourselves; Ray's and Mooncake's are below it
PORT_ATTEMPTS = 64
MAX_LINE_BYTES = 1 << 16
TRITON_SERVICES = ("http", "grpc", "metrics")


class TritonStartError(StartError):
    """tritonserver exited or hung while it started, and only its log has the cause."""


@dataclass(frozen=True)
class Addresses:
    """Says where a server listens. `openai` is the gateway's port, if there is a gateway."""

    host: str = "127.0.0.1"
    http: int = 8000
    grpc: int = 8001
    metrics: int = 8002
    openai: int | None = None

    @classmethod
    def unused(cls, openai: bool = False, host: str = host) -> "Addresses":
        """Chooses free ports outside the ephemeral range, whose ports the kernel may hand out while the models load."""
        first, last = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
        outside = [port for port in range(FIRST_PORT, 1 << 16) if not first <= port <= last]
        candidates = random.SystemRandom().sample(outside, min(len(outside), PORT_ATTEMPTS))
        needed = len(TRITON_SERVICES) + 1 if openai else len(TRITON_SERVICES)
        with ExitStack() as stack:
            sockets: list[socket.socket] = []
            while len(sockets) < needed and candidates:
                with suppress(OSError):
                    sockets.append(stack.enter_context(socket.create_server((host, candidates.pop()))))
            while len(sockets) < needed:  # as a last resort, let the kernel choose
                sockets.append(stack.enter_context(socket.create_server((host, 0))))
            ports = [each.getsockname()[1] for each in sockets]
        return cls(host, *ports)

    def url(self, service: str) -> str:
        scheme = "grpc" if service == "grpc" else "http"
        host = "127.0.0.1" if self.host == "0.0.0.0" else self.host
        return f"{scheme}://{host}:{getattr(self, service)}"

    def port_flags(self) -> list[str]:
        """Returns the flags for Triton's ports, which tritonserver and `omni serve` both take."""
        return [f"--{service}-port={getattr(self, service)}" for service in TRITON_SERVICES]

    def check_free(self, openai: bool = False) -> None:
        services = list(TRITON_SERVICES)
        if openai:
            services.append("openai")
        check_ports(self.host, {f"--{service}-port": getattr(self, service) for service in services})


def check_ports(host: str, ports: Mapping[str, int]) -> None:
    """Raises if a port is taken. Triton would notice only after loading the models, and gRPC would just share it."""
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
    """Returns a `preexec_fn` that has the kernel kill the child when the thread that started it ends."""
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def tracing_flags(endpoint: str, rate: int) -> list[str]:
    if not endpoint.startswith(("http://", "https://")):
        raise StartError(
            f"--otlp-traces-endpoint: must be such as http://localhost:4318/v1/traces, not {shown(endpoint)}"
        )
    settings = ("mode=opentelemetry", f"opentelemetry,url={endpoint}", "level=TIMESTAMPS", f"rate={rate}")
    return [f"--trace-config={setting}" for setting in settings]


def _flags_without_gpu() -> list[str]:
    """Returns flags that turn Triton's GPU features off if NVIDIA's driver is absent. They would only log errors."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return ["--allow-gpu-metrics=false", "--pinned-memory-pool-byte-size=0"]
    return []


def _kill_session(triton_pid: int) -> None:
    """Kills Triton and its models, and then the groups in which a stage's function runs with its child processes."""
    with suppress(ProcessLookupError):
        os.killpg(triton_pid, signal.SIGKILL)
    for pid in psutil.pids():
        with suppress(ProcessLookupError, PermissionError):
            if os.getsid(pid) == triton_pid:
                os.killpg(os.getpgid(pid), signal.SIGKILL)


def _log_lines(output: IO[bytes]) -> None:
    """Logs what Triton and the models print, to give each line a timestamp and keep it off our standard output."""
    with output:
        while line := output.readline(MAX_LINE_BYTES):
            log.info("tritonserver: %s", line.decode(errors="replace").rstrip())


def is_pipeline_name(name: str) -> bool:
    """Tells whether a pipeline could have this name, which makes the name safe in a URL or a path."""
    return name.replace("-", "_").isidentifier() or name.isalnum()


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


class InstanceState(NamedTuple):
    alive: bool
    busy: bool  # the instance has a request that it has not answered


class Server:
    """Runs one tritonserver in a process group of its own."""

    def __init__(
        self,
        repository: Path,
        models: Sequence[str],
        addresses: Addresses,
        access: Access,
        log: IO[bytes] | None = None,
        flags: Sequence[str] = (),
        notes: Mapping[str, str] | None = None,
        load_all: bool = True,
        pins: Path | None = None,
        other_repositories: Sequence[Path] = (),
    ) -> None:
        """Starts the server. It dies with the calling thread, so call this from a thread that outlives it.

        `models` are the ones to watch. Unless `load_all`, no other model of the repository is loaded.
        `notes` are small files, by name, that are written to the server's `RunDir` before it starts.
        `pins` is a folder that records the hub revisions in use, so that a restarted server uses the same ones.
        `other_repositories` have models that are not ours, which are all loaded.
        """
        addresses.check_free()
        self.addresses = addresses
        self.models = models
        self._hang_detectors: dict[str, HangDetector] = {}
        self._held = ExitStack()
        self._log_copier: threading.Thread | None = None
        self._key_headers = key_headers(access.key)
        # Triton makes a model's shared memory before its process. A prefix finds the regions that have no process yet.
        self._region_prefix = f"triton_python_backend_shm_region_{secrets.token_hex(8)}_"
        others = other_models(other_repositories)
        if others:
            repositories = [repository, *other_repositories]
            # With "*", Triton would take any folder for a model, such as a repository's .git.
            all_ours = list(model_folders([repository]))
            config_flags = []
        else:
            repositories = [repository]
            all_ours = ["*"]
            # Completing a config starts each stub twice, and our own configs are complete.
            config_flags = ["--disable-auto-complete-config"]
        our_models = all_ours if load_all else models
        models_to_load = [*our_models, *others]
        arguments, environment = command(
            [
                *(f"--model-repository={path}" for path in repositories),
                *(f"--{service}-address={addresses.host}" for service in TRITON_SERVICES),
                *addresses.port_flags(),
                "--model-control-mode=explicit",  # for adding replicas; that API is closed to clients
                *(f"--load-model={model}" for model in models_to_load),
                *access.triton_flags(),
                *config_flags,
                f"--backend-config=python,shm-region-prefix-name={self._region_prefix}",
                f"--exit-timeout-secs={EXIT_SECONDS}",
                "--log-info=false",
                *_flags_without_gpu(),
                *flags,
            ]
        )
        environment.pop(KEY_VARIABLE, None)  # the models do not need the API key
        if pins:
            environment[PINS_VARIABLE] = str(pins)
        # The RunDir is named after Triton's pid, but must exist before Triton starts. So we start a shell, create the
        # RunDir for the shell's pid, and then let the shell exec Triton.
        self.process = subprocess.Popen(
            ["/bin/sh", "-c", 'read -r _ && exec "$@"', "sh", *arguments],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=log or subprocess.PIPE,
            stderr=subprocess.PIPE if others else log,
            start_new_session=True,  # so that Ctrl-C reaches only us, and we can drain first
            preexec_fn=die_with_parent(),
        )
        if self.process.stdout:
            threading.Thread(target=_log_lines, args=[self.process.stdout], name="omni-stdout", daemon=True).start()
        self.run = RunDir(self.process.pid)
        self._held.enter_context(closing(self.run.enter(OWNER)))
        if self.process.stderr:
            report = partial(report_load_errors, self.process.stderr, log, self.run, others)
            self._log_copier = threading.Thread(target=report, name="omni-stderr", daemon=True)
            self._log_copier.start()
        for name, text in (notes or {}).items():
            self.run.put(name, text)
        assert self.process.stdin
        with self.process.stdin as shell_input:
            shell_input.write(b"\n")

    def wait_until_ready(self, stop: threading.Event, ready: Callable[[], bool] | None = None) -> None:
        """Returns when `stop` is set or the server is ready, which by default means that the watched models answer."""
        ready = ready or self._models_answer
        deadline = time.monotonic() + START_SECONDS
        while not stop.wait(POLL_SECONDS):
            exited = self.process.poll() is not None  # checked first, so that a model's last error is not missed
            if exited and self._log_copier:
                self._log_copier.join(EXIT_SECONDS)  # the log's last lines may say which model did not load
            for error in self.run.marks("*.error"):
                if error:
                    raise StartError(error)
            if exited:
                raise TritonStartError(f"tritonserver exited with status {self.process.returncode} while starting")
            if time.monotonic() > deadline:
                raise TritonStartError(f"tritonserver was not ready after {START_SECONDS:g} s")
            if ready():
                return

    def states(self) -> list[InstanceState]:
        """Returns the state of each instance of a watched model that has begun to serve."""
        with self.run.open_instances() as instances:
            return [InstanceState(each.alive(), each.busy) for each in instances if self._is_watched(each)]

    def kill_frozen(self) -> None:
        """Kills any watched model that has had no heartbeat for FROZEN_SECONDS. Call this at intervals."""
        with self.run.open_instances() as instances:
            running = [each for each in instances if self._is_watched(each) and each.alive()]
            known = self._hang_detectors
            self._hang_detectors = {each.name: known.get(each.name) or HangDetector() for each in running}
            for instance in running:
                if self._hang_detectors[instance.name].is_frozen(instance.beats):
                    log.error("%s has been frozen for %g s; killing it", instance.model, FROZEN_SECONDS)
                    instance.process.signal(signal.SIGKILL)

    def drain(self, stop_now: threading.Event) -> None:
        """Refuses new requests, and waits until the running ones finish or time out, or `stop_now` is set."""
        self.run.mark("draining")
        while self.process.poll() is None and InstanceState(alive=True, busy=True) in self.states():
            if stop_now.wait(POLL_SECONDS):
                return
            self.kill_frozen()

    def stop(self, gently: bool = True) -> None:
        if gently and self.process.poll() is None:
            self.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(2 * EXIT_SECONDS + 5)
        _kill_session(self.process.pid)
        self.process.wait()
        for region in ROOT.glob(f"{self._region_prefix}*"):
            region.unlink(missing_ok=True)
        self.run.remove()
        self._held.close()

    def _is_watched(self, instance: LivenessLock) -> bool:
        return instance.model in self.models and instance.serving_since > 0

    def _models_answer(self) -> bool:
        for model in self.models:
            problem = probe(self.addresses.url("http"), model, headers=self._key_headers)
            if problem and MISMATCH in problem:  # the stages' settings disagree, and waiting would not help
                raise StartError(problem)
            if problem:
                return False
        return True

    def pids(self) -> list[int]:
        """Returns every process in the server's group, including those of models that are still loading."""
        found = []
        for pid in psutil.pids():
            with suppress(ProcessLookupError):
                if os.getpgid(pid) == self.process.pid:
                    found.append(pid)
        return found
