"""Real servers, started the way users start them."""

import os
import re
import signal
import subprocess
import sysconfig
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from omni_backend.bench.serving import kernel_fallbacks, read_samples
from omni_backend.launch.access import key_headers
from omni_backend.launch.server import Addresses, probe
from omni_client import Client

BIN = Path(sysconfig.get_path("scripts"))
ROOT = Path(__file__).parents[2]


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.05)
    return value


def omni(*arguments, timeout=180, **options):
    return subprocess.run(
        [BIN / "omni", *map(str, arguments)], capture_output=True, text=True, timeout=timeout, **options
    )


class Served:
    """`omni serve ARGUMENTS`, or with `plain`, `tritonserver ARGUMENTS`."""

    def __init__(self, *arguments, plain=False, name="image", openai=False, program=None, api_key=None):
        self.addresses = addresses = Addresses.unused(openai)
        self.http, self.grpc = addresses.url("http"), addresses.url("grpc")
        self.name = name
        self.api_key = api_key
        ports = [f"--{service}-port={getattr(addresses, service)}" for service in ("http", "grpc", "metrics")]
        ports += [f"--openai-port={addresses.openai}"] * openai
        if api_key:
            arguments = (*arguments, "--api-key", api_key)
        self.gateway = addresses.url("openai") if openai else None
        program = program or ([BIN / "tritonserver", "--exit-timeout-secs=3"] if plain else [BIN / "omni", "serve"])
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self._video_folder = tempfile.TemporaryDirectory()  # or a later server on this port would find its jobs
        environment = {"OMNI_VIDEO_FOLDER": self._video_folder.name} | dict(os.environ)
        command = [*program, *ports, *map(str, arguments)]
        self.process = subprocess.Popen(command, stdout=self._log, stderr=self._log, env=environment)
        self.client = Client(self.grpc, api_key=api_key)

    def __enter__(self):
        try:
            eventually(lambda: self.process.poll() is not None or self._ready(), 240)
            assert self.process.poll() is None
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        self.client.close()
        self.process.terminate()
        try:
            self.process.wait(30)
            assert "Signal (11)" not in self.log, "tritonserver crashed"
        finally:
            self.process.kill()
            print(self.log[-6000:])
            self._log.close()
            self._video_folder.cleanup()

    @property
    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    def _ready(self):
        if self.name is None:
            return "Started Metrics Service" in self.log
        return "omni: serving" in self.log if self.gateway else self.healthy()

    def healthy(self):
        headers = key_headers(self.api_key)
        return not any(probe(self.http, model, headers=headers) for model in (self.name, f"{self.name}_stream"))

    def processes(self):
        """The server's and its models' live processes, by `tritonserver`, `MODEL` and `MODEL worker`."""
        if self.process.poll() is not None:
            return {}
        found = {}
        for process in self._candidates():
            with suppress(psutil.Error):
                words = process.cmdline()
                if words[1:] and words[0].endswith("triton_python_backend_stub") and words[1].endswith("model.py"):
                    found[re.sub(r"_0(_0)?$", "", words[-2])] = process
                elif "omni_backend.worker.main" in words:
                    found[f"{words[-4]} worker"] = process
                elif "omni_backend.worker.function_main" in words:
                    found[f"{words[-2]} worker"] = process
                elif words[-1:] and words[-1].startswith("--alias="):
                    found["gateway"] = process
                elif words and words[0].endswith("tritonserver"):
                    found["tritonserver"] = process
        return found

    def _candidates(self):
        top = psutil.Process(self.process.pid)
        return [top, *top.children(recursive=True)]

    def signal(self, model, number=signal.SIGKILL):
        pid = self.processes()[model].pid
        os.kill(pid, number)
        return pid

    def metrics_urls(self, metric):
        return [f"{self.addresses.url('metrics')}/metrics"]

    def metric(self, name, **labels):
        """The sum over the series that have these labels, of which there must be one at least."""
        wanted = {key: str(value) for key, value in labels.items()}
        samples = [sample for url in self.metrics_urls(name) for sample in read_samples(url, name)]
        values = [sample.value for sample in samples if wanted.items() <= sample.labels.items()]
        assert values, f"no {name} with {labels}"
        return sum(values)

    def assert_nothing_leaks(self, seconds=10):
        def idle():
            pages = [self.metric("omni_kv_pages", state=state) for state in ("in_use", "held", "quarantined")]
            return not any(pages) and not self.metric("omni_requests")

        time.sleep(0.3)  # the gauges lag by up to a tick
        eventually(idle, seconds)
        assert not any(map(kernel_fallbacks, self.metrics_urls("omni_kernel_fallbacks")))
