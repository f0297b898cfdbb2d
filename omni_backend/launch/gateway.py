"""Starts the gateway: in this process for `omni gateway`, and as a supervised child for `omni serve`."""

import argparse
import importlib.util
import logging
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import urlsplit

from omni_backend.config.fields import byte_size
from omni_backend.config.settings import PipelineConfig
from omni_backend.errors import StartError, shown
from omni_backend.host.network import direct_opener
from omni_backend.launch.access import checked_key, environment_with, key_parser
from omni_backend.launch.hang_detector import FROZEN_SECONDS, START_SECONDS, HttpHangDetector
from omni_backend.launch.server import POLL_SECONDS, Addresses, check_ports, die_with_parent

log = logging.getLogger(__name__)

MAX_BODY = "32MiB"
STOP_SECONDS = 15.0
MIN_RESTART_SECONDS = 2.0  # the shortest time between two starts of the gateway
_MODULES = (
    "fastapi",
    "uvicorn",
    "websockets",
    "python_multipart",
    "av",
    "soxr",
    "onnxruntime",
    "silero_vad",
    "tiktoken",
)


def options_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False, parents=[key_parser()])
    parser.add_argument("--max-body-size", metavar="SIZE", help=f"of a request to the gateway (default: {MAX_BODY})")
    return parser


def check_installed() -> None:
    for name in _MODULES:
        if importlib.util.find_spec(name) is None:
            raise StartError(f"the gateway needs {name}; install omni-backend[gateway]")


def max_body_size(args: argparse.Namespace) -> int:
    try:
        return byte_size(args.max_body_size or MAX_BODY)
    except ValueError as error:
        raise StartError(f"--max-body-size: {error}") from None


def _is_grpc_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return bool(parts.scheme == "grpc" and parts.hostname and parts.port and not parts.path.strip("/"))
    except ValueError:
        return False


def _parse_alias(pair: str) -> tuple[str, str]:
    name, _, pipeline = pair.rpartition("=")
    if not (name and pipeline):
        raise StartError("--alias: expected NAME=PIPELINE")
    return name, pipeline


def run(args: argparse.Namespace) -> None:
    """Runs `omni gateway`."""
    check_installed()
    key = checked_key(args)
    max_body = max_body_size(args)
    if not _is_grpc_url(args.url):
        raise StartError(f"--url: must be Triton's gRPC address, as grpc://HOST:PORT, not {shown(args.url)}")
    if args.metrics_url and not args.metrics_url.startswith(("http://", "https://")):
        raise StartError(f"--metrics-url: must be such as http://localhost:8002/metrics, not {shown(args.metrics_url)}")
    aliases = [_parse_alias(pair) for pair in args.alias]
    check_ports(args.host, {"--port": args.port})
    from omni_backend.gateway.app import GatewayOptions, serve

    print(f"omni: gateway at http://{args.host}:{args.port}", flush=True)
    serve(GatewayOptions(args.url, max_body, args.metrics_url, key, aliases), args.host, args.port)


def gateway_is_ready(url: str) -> bool:
    try:
        with direct_opener().open(f"{url}/health", timeout=5):
            return True
    except OSError:
        return False


class GatewayProcess:
    """Runs the gateway as a child process, and restarts it if it dies or freezes.

    The gateway cannot run in the supervisor's process, because gRPC's threads would make it unsafe to fork a Triton.
    """

    _hang_detector: HttpHangDetector

    def __init__(
        self, addresses: Addresses, pipelines: Sequence[PipelineConfig], key: str | None, max_body: int
    ) -> None:
        self._url = addresses.url("openai")
        self._environment = environment_with(key)
        self._command = [sys.executable, "-P", "-m", "omni_backend.launch", "gateway"]
        self._command += [
            f"--url={addresses.url('grpc')}",
            f"--host={addresses.host}",
            f"--port={addresses.openai}",
            f"--max-body-size={max_body}",
            f"--metrics-url={addresses.url('metrics')}/metrics",
        ]
        self._command += [f"--alias={pipeline.model}={pipeline.name}" for pipeline in pipelines]
        self._process: subprocess.Popen[bytes] | None = None
        self._started_at = 0.0

    def keep_running(self) -> None:
        """Starts the gateway, or restarts it if necessary. Call this at intervals."""
        if self._process is not None:
            if self._hang_detector.is_frozen() and self._process.poll() is None:
                log.error("the gateway has not answered for %g s; killing it", FROZEN_SECONDS)
                self._process.kill()
            if self._process.poll() is None or time.monotonic() < self._started_at + MIN_RESTART_SECONDS:
                return
            self._hang_detector.close()
            log.error("restarting the gateway: it exited with status %s", self._process.returncode)
        self._started_at = time.monotonic()
        self._hang_detector = HttpHangDetector(f"{self._url}/health/live")
        self._process = subprocess.Popen(
            self._command,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
            preexec_fn=die_with_parent(),
        )

    def wait_until_ready(self, stop: threading.Event) -> None:
        deadline = time.monotonic() + START_SECONDS
        while self._process and self._process.poll() is None and time.monotonic() < deadline:
            if gateway_is_ready(self._url) or stop.wait(POLL_SECONDS):
                return
        raise StartError("the gateway did not start")

    def stop(self, gently: bool) -> None:
        if self._process is not None:
            self._hang_detector.close()
            self._process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(STOP_SECONDS if gently else 0)
            self._process.kill()
            self._process.wait()
