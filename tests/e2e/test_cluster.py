"""`omni serve --ray-address`, on a real Ray cluster of two network namespaces."""

import os
import re
import signal
import subprocess
import sys
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from omni_backend.config.pipeline_file import load_pipeline
from omni_backend.host.processes import ProcessIdentity
from omni_backend.worker.checkpoints import locate
from tests.support.cluster import ADDRESS, IPS, OnHead, OnRay, TwoHosts
from tests.support.grpc_methods import HEALTH_METHODS
from tests.support.load import Load
from tests.support.local import local, picture
from tests.support.pictures import largest_error
from tests.support.server import ROOT, eventually, omni

pytestmark = [
    pytest.mark.timeout(600),
    pytest.mark.skipif(os.geteuid() != 0, reason="only root can make network namespaces"),
]

PROMPTS = ["a green triangle at the top", "a red circle on the left", "a blue square at the bottom"]
TRANSFER_TIMEOUT = 4
EXACT = "--set=dtype=float32"  # in bfloat16, which `auto` takes on some CPUs, pixels vary with the batch
IMAGE = [
    EXACT,
    "--set=stages.ar.resources.head=1",
    "--set=stages.diffusion={resources: {worker: 1}, num_replicas: 2}",
    f"--set=kv_transfer_config.transfer_timeout={TRANSFER_TIMEOUT}",
    # The namespaces share a kernel, so NIXL would go round the cable.
    "--set=kv_transfer_config.kv_connector_extra_config.transport=tcp",
]


@pytest.fixture(scope="module")
def hosts():
    speech = load_pipeline("speech")
    for stage in speech.stages:  # while the hub can be reached
        locate(speech, stage)
    with TwoHosts() as hosts:
        yield hosts


def draw(server, number):
    """With a salt, so that no cache spares it the handoff."""
    return server.client.image(PROMPTS[number % 3], seed=1, cache_salt=os.urandom(8).hex()).images[0]


def load_on(server):
    return Load(lambda number: time.sleep(0.1) or draw(server, number), 4, pause_after_error=0.5)


def states(server):
    return [" ".join(line.split()[:3]) for line in server.replicas("list")]


def whole(server):
    return states(server) == ["ar 0 up", "diffusion 0 up", "diffusion 1 up"]


def shared_memory(hosts):
    names = [name for process in hosts.processes() for name in ProcessIdentity.of(process.pid).shared_memory]
    assert names
    return [Path("/dev/shm", name) for name in names]


def assert_right(server, load):
    drawn = [outcome for outcome in load.outcomes if not outcome.error]
    assert max(largest_error(outcome.result, server.pictures[outcome.number % 3]) for outcome in drawn) <= 2
    server.assert_nothing_leaks(90)


@pytest.fixture(scope="class")
def server(hosts):
    with local("image", None, "kv_transfer_config.kv_connector=inline") as alone:
        pictures = [picture(alone.submit(prompt, seed=1)) for prompt in PROMPTS]
    with OnRay(hosts, *IMAGE) as server:
        server.pictures = pictures
        yield server


class TestPictures:
    def test_they_equal_those_of_one_host_and_their_pages_cross_the_cable(self, hosts, server):
        places = [line.split()[3].partition(":")[0] for line in server.replicas("list")]
        assert places == [IPS["head"], IPS["worker"], IPS["worker"]]
        before = hosts.bytes_to_worker()
        assert [largest_error(draw(server, number), server.pictures[number]) for number in range(3)] == [0, 0, 0]
        server.assert_nothing_leaks()
        assert 0 < server.metric("omni_kv_transfer_bytes_total", stage="diffusion") < hosts.bytes_to_worker() - before

    def test_stages_listen_on_their_node_alone_and_the_secret_is_not_shown(self, hosts, server):
        for model, host in (("image_ar", "head"), ("image_diffusion", "worker")):
            stub = server.processes()[model]
            for pid in (stub.ppid(), stub.pid, server.processes()[f"{model} worker"].pid):
                assert hosts.listeners(host, pid) == {IPS[host]}
        files = [file for folder in hosts.folders() for file in folder.glob("secret")]
        assert len(files) == 4
        (secret,) = {file.read_bytes() for file in files}
        paths = [Path(f"/proc/{each.pid}", name) for each in hosts.processes() for name in ("cmdline", "environ")]
        for path in {*paths, *(path for top in (hosts.folder, *hosts.folders()) for path in top.rglob("*"))} - set(
            files
        ):
            with suppress(OSError):
                assert not path.is_file() or secret not in path.read_bytes(), path
        assert secret.decode() not in server.log

    def test_a_stages_triton_takes_only_calls_to_the_stage_and_probes(self, server):
        address = server.replicas("list")[0].split()[3]
        # In a new process, because this one's gRPC threads may have been started outside the namespace.
        program = f"from tests.support.grpc_methods import open_grpc_methods; print(*open_grpc_methods({address!r}))"
        found = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True, timeout=60)
        assert set(found.split()) == HEALTH_METHODS | {"ModelInfer", "ModelStreamInfer"}

    @pytest.mark.long
    @pytest.mark.parametrize("victim", ["stub", "tritonserver", "actor", "frozen"])
    def test_killing_one_of_two_replicas_loses_no_request(self, hosts, server, victim):
        def restarts():
            return server.metric("omni_stage_restarts_total", stage="diffusion", replica=1)

        before, stub = restarts(), server.processes()["image_diffusion_1"]
        memory = [Path("/dev/shm", name) for name in ProcessIdentity.of(stub.pid).shared_memory]
        with load_on(server) as load:
            eventually(lambda: len(load.outcomes) > 8, 60)
            assert server.metric("omni_batch_size_count", stage="diffusion", replica=1)
            process = {"tritonserver": stub.parent(), "actor": stub.parent().parent()}.get(victim, stub)
            process.send_signal(signal.SIGSTOP if victim == "frozen" else signal.SIGKILL)
            eventually(lambda: restarts() == before + 1 and whole(server), 180)
        assert not load.errors
        assert_right(server, load)
        assert not any(path.exists() for path in memory)
        print(f"{victim}: {len(load.outcomes)} requests, the slowest {max(o.seconds for o in load.outcomes):.1f} s")

    @pytest.mark.long
    @pytest.mark.parametrize("victim", ["image_ar", "image_ar worker"])
    def test_requests_wait_for_the_only_replica_while_it_is_restarted(self, server, victim):
        with load_on(server) as load:
            eventually(lambda: len(load.outcomes) > 4, 60)
            server.signal(victim)
            killed = time.monotonic()
            eventually(lambda: load.successes_since(killed) > 4, 180)
        assert not load.errors
        assert_right(server, load)

    @pytest.mark.long
    @pytest.mark.parametrize("seconds", [12, 45, None], ids=["short", "long", "until_the_host_is_lost"])
    def test_a_cut_link_gives_errors_and_leaks_nothing(self, hosts, server, seconds):
        def quarantined():
            pages = "".join(hosts.fetch("worker", url) for url in urls)
            return sum(map(float, re.findall(r'^omni_kv_pages{.*"quarantined".*} (\S+)$', pages, re.M)))

        urls, stages = server.metrics_urls("omni_kv_pages")[1:], server.processes()
        with load_on(server) as load:
            hosts.slow_down()  # so that the cut finds reads under way
            eventually(lambda: len(load.outcomes) > 8, 60)
            sent = deque(maxlen=2)  # the callers move in step, and read for only a part of the time
            eventually(lambda: sent.append(hosts.bytes_to_worker()) or sent[-1] - sent[0] > 20_000, 20)
            with hosts.cut():
                cut = time.monotonic()
                eventually(quarantined)
                eventually(lambda: len(load.errors) >= 4, 20)
                first_error = time.monotonic() - cut
                assert not server.healthy()
                if seconds:
                    time.sleep(max(cut + seconds - time.monotonic(), 0))
                else:  # Ray gives up on the host, whose node then exits
                    hosts.nodes["worker"].wait(420)  # it has taken two to four minutes
                print(f"cut for {time.monotonic() - cut:.0f} s, with errors after {first_error:.1f} s")
            if not seconds:
                eventually(lambda: "image_diffusion" not in server.processes(), 60)
                hosts.kill("worker")
                hosts.start("worker")
            mended = time.monotonic()
            eventually(lambda: load.successes_since(mended) > 8 and whole(server), 180)
            print(f"whole again after {time.monotonic() - mended:.0f} s")
        assert {error.code for error in load.errors} == {"UNAVAILABLE"}
        assert max(outcome.seconds for outcome in load.outcomes) < 20
        assert (server.processes() == stages) == bool(seconds)
        assert_right(server, load)

    @pytest.mark.long
    def test_replicas_are_added_and_drained_and_outlive_the_front_triton(self, server):
        with load_on(server) as load:
            assert server.replicas("add", "diffusion") == ["diffusion 2 up"]
            assert re.search("no host .* had worker: 1 free within 60 s", server.replicas("add", "diffusion")[0])
            assert server.replicas("drain", "diffusion", 0) == ["diffusion 0 drained"]
            assert "image_diffusion" not in server.processes()
            assert server.metric("omni_batch_size_count", stage="diffusion", replica=2)
        assert not load.errors
        assert_right(server, load)
        before, killed = server.replicas("list"), server.signal("tritonserver")
        assert [line.split()[1] for line in before] == ["0", "1", "2"]
        eventually(lambda: not psutil.pid_exists(killed) and server.healthy(), 120)
        eventually(lambda: server.replicas("list") == before, 30)
        assert largest_error(draw(server, 0), server.pictures[0]) == 0

    def test_sigterm_finishes_what_runs_and_leaves_nothing(self, hosts, server):
        memory = shared_memory(hosts)
        stream = server.client.stream("image", PROMPTS[0], seed=1, num_inference_steps=100)
        next(stream)
        server.process.terminate()
        assert list(stream)[-1].images
        assert server.process.wait(60) == 0
        eventually(lambda: not hosts.leftovers(), 5)
        assert not any(path.exists() for path in memory)


@pytest.mark.long
def test_text_and_speech_cross_hosts_and_a_killed_driver_leaves_no_stage(hosts, tmp_path):
    def ask(server):
        text = server.client.text("The capital of France is", temperature=0, max_tokens=12).text
        speech = server.client.speech("Say hello.", temperature=0, max_tokens=12)
        assert text and speech.audio_files
        return text, speech.text, speech.audio_files

    with OnHead("text-split", "speech", EXACT, name="text") as alone:
        expected = ask(alone)
    head, worker = "{resources: {head: 1}}", "{resources: {worker: 1}}"
    (tmp_path / "text.yaml").write_text(f"stages: {{prefill: {head}, decode: {worker}}}")
    (tmp_path / "speech.yaml").write_text(f"stages: {{asr: {worker}, ar: {head}, tts: {worker}}}")
    files = [tmp_path / "text.yaml", tmp_path / "speech.yaml"]
    with OnRay(hosts, *files, EXACT, names=("text", "speech")) as server:
        assert ask(server) == expected
        server.assert_nothing_leaks()
        memory = shared_memory(hosts)
        server.process.kill()
        eventually(lambda: not [each for each in hosts.leftovers() if isinstance(each, str)], 60)
        assert not any(path.exists() for path in memory)
        eventually(lambda: not hosts.folders())


@pytest.mark.long
@pytest.mark.parametrize(
    ("setting", "line"),
    [
        ("resources.moon=1", r"omni: stages\.ar: no host of the cluster has moon: 1"),
        ("max_model_len=999999", r"omni: text ar 0 did not start: max_model_len: 999999 is more .* \(on 10\.213.*\)"),
    ],
)
def test_what_cannot_start_says_why_in_one_line(hosts, setting, line):
    done = omni("serve", "text", f"--ray-address={ADDRESS}", f"--set={setting}")
    assert done.returncode == 1 and re.fullmatch(line, done.stderr.splitlines()[-1]), done.stderr
    eventually(lambda: not [each for each in hosts.leftovers() if isinstance(each, str)])


@pytest.mark.long
def test_a_function_runs_on_another_host_and_a_new_replica_needs_no_original(hosts, tmp_path):
    module = tmp_path / "my_stages.py"
    module.write_text("import os\ndef pid(text: str) -> str:\n    return str(os.getpid())\n")
    (tmp_path / "text.yaml").write_text("name: text\nstages: {own: {function: my_stages.pid, resources: {worker: 1}}}")
    with OnRay(hosts, tmp_path / "text.yaml", names=("text",)) as server:
        module.unlink()
        assert server.replicas("add", "own", "--pipeline", "text") == ["own 1 up"]
        pids = {int(server.client.text("which?").text) for _ in range(8)}
        assert len(pids) == 2 and pids <= {process.pid for process in hosts.processes("worker")}
