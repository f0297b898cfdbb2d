"""What the tests of faults in a real server share."""

import json
import os
import re
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from omni_backend.host.rundir import RunDir
from omni_backend.sharing.connect import holder_of
from omni_client import OmniError
from tests.support.namespaces import has_own_shared_memory
from tests.support.pictures import SUBJECTS, largest_error
from tests.support.server import Served, eventually, omni
from tests.support.text import PROMPTS

LONG = [pytest.mark.long, pytest.mark.timeout(5400)]
ALONE = has_own_shared_memory()
CALLERS, KINDS_OF_REQUEST, DEADLINE = 12, 8, 90
PROMPT, SUBJECT = "a red circle on the left", ("red", "circle", "left")


def shared_memory():
    """Without what NIXL has for a moment as it starts, which may be another test's."""
    return {path for path in Path("/dev/shm").iterdir() if ALONE or not path.name.startswith("ucx_")}


@contextmanager
def leaving_nothing(*arguments, **options):
    before = shared_memory()
    with Served(*arguments, **options) as server:
        yield server
        by_name = server.processes()
        processes = list(by_name.values())
        has_workers = any(name.endswith(" worker") for name in by_name)  # without any, RunDir would make the folder
        holder = holder_of(RunDir(by_name["tritonserver"].pid)) if has_workers else None
    if not options.get("plain"):
        assert server.process.returncode == 0
    eventually(lambda: not any(map(is_running, processes)))
    eventually(lambda: not (holder and holder.alive))
    eventually(lambda: shared_memory() <= before)


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def drawer(server, timeout=DEADLINE):
    def ask(number):
        kind = number % KINDS_OF_REQUEST
        prompt, options = (
            "a {} {} at the {}".format(*SUBJECTS[11 * kind]) + ", please" * 3 * kind,
            {"seed": kind, "timeout": timeout},
        )
        if number % 3:
            return server.client.image(prompt, **options).images[0]
        *progress, last = server.client.stream("image", prompt, **options)
        assert [event.progress.step for event in progress] == list(range(1, 8))
        return last.images[0]

    return ask


def text_generator(server, timeout=DEADLINE):
    def ask(number):
        kind = number % KINDS_OF_REQUEST
        options = {"seed": kind, "temperature": kind % 2, "max_tokens": 40, "timeout": timeout}
        return "".join(event.text for event in server.client.stream("text", PROMPTS[kind], **options))

    return ask


def same(ours, theirs):
    return ours == theirs if isinstance(ours, str) else largest_error(ours, theirs) <= 1  # rounding, in another batch


def wait_for_return(server, load, model, old_pid):
    eventually(lambda: (new := server.processes().get(model)) and new.pid != old_pid and server.healthy(), 120)
    back = time.monotonic()
    eventually(lambda: load.successes_since(back) > 2 * CALLERS, 60)


def assert_model_control_is_closed(server):
    for action in ("load", "unload"):
        request = urllib.request.Request(
            f"{server.http}/v2/repository/models/image_ar/{action}", b"{}", {"omni-key": ""}
        )
        with pytest.raises(urllib.error.HTTPError) as refusal:
            urllib.request.urlopen(request, timeout=10)
        assert re.search("restricted|not allowed", json.load(refusal.value)["error"])
    with tritonclient.grpc.InferenceServerClient(server.grpc.partition("//")[2]) as client:
        for action in (client.load_model, client.unload_model):
            with pytest.raises(InferenceServerException, match="restricted|not allowed"):
                action("image_ar")


NEIGHBOUR = {
    "config.pbtxt": """backend: "python"
input { name: "x" data_type: TYPE_STRING dims: 1 }
output { name: "y" data_type: TYPE_STRING dims: 1 }
""",
    "1/model.py": """import triton_python_backend_utils as pb
class TritonPythonModel:
    def execute(self, requests):
        return [pb.InferenceResponse([pb.Tensor("y", each.inputs()[0].as_numpy())]) for each in requests]
""",
}
EXPLICIT = ["--model-control-mode=explicit", "--load-model=*"]


def export_with_neighbour(folder, *arguments):
    """Beside another team's model."""
    done = omni("export", *arguments, "--set=dtype=float32", "--output", folder)
    assert done.returncode == 0, done.stderr
    for name, content in NEIGHBOUR.items():
        (folder / "neighbour" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "neighbour" / name).write_text(content)
    return folder


def post(server, path, body, timeout=200):
    try:
        with urllib.request.urlopen(f"{server.http}/v2/{path}", json.dumps(body).encode(), timeout) as response:
            return json.loads(response.read() or "{}")
    except OSError as error:
        raise OmniError(error.read().decode() if isinstance(error, urllib.error.HTTPError) else repr(error)) from None


def ask_neighbour(server):
    def ask(number):
        time.sleep(0.1)
        assert post(server, "models/neighbour/generate", {"x": str(number)}, timeout=5)["y"] == str(number)

    return ask


def load_again(server, repository, model):
    """Over gRPC, as the manual says. Triton's HTTP thread would wait for the load, and its other callers with it."""
    os.utime(repository / model / "1/model.py")
    with tritonclient.grpc.InferenceServerClient(server.grpc.partition("//")[2]) as client:
        try:
            client.load_model(model, client_timeout=200)
        except InferenceServerException as error:
            raise OmniError(error.message()) from None


def reload(server, repository, model):
    """Returns when the old life has ended."""
    old = server.processes()[model]
    load_again(server, repository, model)
    eventually(lambda: not is_running(old), 60)
    assert server.processes()[model].pid != old.pid


def footprint(server):
    """Triton's threads and descriptors, and the host's shared memory."""
    triton = server.processes()["tritonserver"]
    segments = len(Path("/proc/sysvipc/shm").read_text().splitlines()[1:]) if ALONE else None
    # gRPC's pool of timer threads starts with one or two, and now and then gains another, which it keeps.
    timers = 0
    for thread in triton.threads():
        with suppress(psutil.NoSuchProcess):
            if psutil.Process(thread.id).name().startswith("grpc_global_tim"):
                timers += 1
    assert timers <= 5
    return triton.num_threads() - timers, triton.num_fds(), len(shared_memory()), segments
