"""A real Ray cluster of two network namespaces, joined by one cable and with no way out. Needs root."""

import ctypes
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from huggingface_hub.constants import HF_HUB_CACHE

from omni_backend.host import rundir
from omni_backend.host.cache import cache_folder
from omni_client import Client
from tests.support.server import BIN, Served, eventually, omni

IPS = {"head": "10.213.0.1", "worker": "10.213.0.2"}
ADDRESS = f"{IPS['head']}:6379"
PLACES = 3  # each host has so many of a resource that is named after it
_CLONE_NEWNET = 0x40000000
# Ray's processes look for a route to 8.8.8.8 even when they are given their address. The variable
# RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 stops that, but `ray` itself would then refuse to join a cluster.
_RAY = """
from ray._private import ray_constants, services
from ray.scripts.scripts import main
ray_constants.ENABLE_RAY_CLUSTER = True
services.node_ip_address_from_perspective = lambda address=None: "{ip}"
main()
"""


def _run(line):
    return subprocess.run(line.split(), check=True, capture_output=True, text=True, timeout=30).stdout


def _enter(namespace):
    assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0


class TwoHosts:
    """Inside the block, this thread is on the head, and so are the threads and processes that it starts."""

    def __enter__(self):
        self._names = {host: f"omni-{host}-{secrets.token_hex(4)}" for host in IPS}
        self.nodes, self._folders_before = {}, set(rundir.ROOT.glob("omni-backend-*"))
        with ExitStack() as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ray")))
            self._set_environment(stack.enter_context(pytest.MonkeyPatch.context()))
            for host, name in self._names.items():
                _run(f"ip netns add {name}")
                stack.callback(_run, f"ip netns delete {name}")
                stack.callback(self.kill, host)
            _run("ip -n {head} link add cable type veth peer name cable netns {worker}".format(**self._names))
            for host, name in self._names.items():
                for line in (f"address add {IPS[host]}/24 dev cable", "link set cable up", "link set lo up"):
                    _run(f"ip -n {name} {line}")
            stack.callback(_enter, stack.enter_context(open("/proc/thread-self/ns/net")))
            _enter(stack.enter_context(open(f"/run/netns/{self._names['head']}")))
            for host in IPS:
                self.start(host)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error):
        self._stack.close()

    def _set_environment(self, patch):
        # Without this file, Ray's head asks the clouds' metadata servers where it is, even with its statistics off.
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")
        kept = {"HF_HUB_CACHE": HF_HUB_CACHE, "XDG_CACHE_HOME": cache_folder().parent, "HF_HUB_OFFLINE": 1}
        for name, value in (kept | dict.fromkeys(("HOME", "TMPDIR", "RAY_TMPDIR"), self.folder)).items():
            patch.setenv(name, str(value))
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        patch.setenv("RAY_health_check_failure_threshold", "25")  # or Ray would give a host up after 25 s
        patch.setenv("RAY_AUTH_MODE", "token")
        _run(f"{BIN}/ray get-auth-token --generate")

    def start(self, host):
        role = ["--head", "--include-dashboard=false"] if host == "head" else [f"--address={ADDRESS}"]
        options = [f"--node-ip-address={IPS[host]}", f"--resources={json.dumps({host: PLACES})}", "--num-cpus=0"]
        options += ["--num-gpus=0", "--object-store-memory=80000000", "--disable-usage-stats", "--block"]
        log = self.folder / f"{host}.log"
        with log.open("w") as file:
            command = ["ip", "netns", "exec", self._names[host], sys.executable, "-c", _RAY.format(ip=IPS[host])]
            command += ["start", *role, *options]
            environment = os.environ | {"PYTHONUNBUFFERED": "1"}
            node = self.nodes[host] = subprocess.Popen(command, stdout=file, stderr=file, env=environment)
        eventually(lambda: node.poll() is not None or "Ray runtime started" in log.read_text(), 120)
        assert node.poll() is None, log.read_text()

    def processes(self, *hosts):
        """Nothing but what we started is in these namespaces."""
        found = []
        for host in hosts or IPS:
            for pid in set(map(int, _run(f"ip netns pids {self._names[host]}").split())) - {os.getpid()}:
                with suppress(psutil.Error):
                    found.append(psutil.Process(pid))
        return found

    def kill(self, host):
        def none_left():
            for process in (found := self.processes(host)):
                with suppress(psutil.Error):
                    if "triton" not in process.name():  # these follow by themselves, and clean up
                        process.kill()
            return not found

        eventually(none_left, 30)
        if node := self.nodes.pop(host, None):
            node.wait(10)

    def folders(self):
        return list(set(rundir.ROOT.glob("omni-backend-*")) - self._folders_before)

    def leftovers(self):
        """The processes and folders of servers."""
        found = self.folders()
        for process in self.processes():
            with suppress(psutil.Error):
                found += [line for line in [" ".join(process.cmdline())] if "triton" in line or "StageActor" in line]
        return found

    @contextmanager
    def cut(self):
        """Packets vanish both ways, and neither side is told."""
        for name in self._names.values():
            _run(f"tc -n {name} qdisc replace dev cable root pfifo limit 0")
        try:
            with pytest.raises(TimeoutError):  # not refused
                socket.create_connection((IPS["worker"], 1), 0.5)
            yield
        finally:
            for name in self._names.values():
                _run(f"tc -n {name} qdisc delete dev cable root")

    def slow_down(self):
        """What the head sends, until the end of the next cut."""
        _run(f"tc -n {self._names['head']} qdisc add dev cable root tbf rate 4mbit burst 16kb latency 200ms")

    def listeners(self, host, pid):
        """The addresses on which a process listens."""
        lines = _run(f"ss -N {self._names[host]} -Hltnp").splitlines()
        found = [line.split()[3].rpartition(":")[0] for line in lines if f"pid={pid}," in line]
        return {address.strip("[]").removeprefix("::ffff:") for address in found}

    def fetch(self, host, url):
        return _run(f"ip netns exec {self._names[host]} curl --silent --fail {url}")

    def bytes_to_worker(self):
        return json.loads(_run(f"ip -n {self._names['worker']} -j -s link show cable"))[0]["stats64"]["rx"]["bytes"]


class OnHead(Served):
    """Its client speaks HTTP, because gRPC's threads may have been started outside the namespace."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.client.close()
        self.client = Client(self.http)


class OnRay(OnHead):
    def __init__(self, hosts, *arguments, names=("image",)):
        super().__init__(f"--ray-address={ADDRESS}", *arguments, name=names[0])
        self._hosts, self._names = hosts, names

    def replicas(self, *arguments):
        done = omni("replicas", *arguments, "--http-port", self.addresses.http)
        return (done.stdout + done.stderr).splitlines()

    def metrics_urls(self, metric):
        if metric == "omni_stage_restarts_total":
            return super().metrics_urls(metric)
        return [line.split()[4] for name in self._names for line in self.replicas("list", "--pipeline", name)]

    def _ready(self):
        return "omni: serving" in self.log

    def _candidates(self):
        return [*self._hosts.processes(), *super()._candidates()]  # so that `tritonserver` is the front one
