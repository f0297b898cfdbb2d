"""`omni replicas`: lists, adds and drains the replicas of a server that this user runs on this host."""

import argparse
import time
from collections.abc import Callable
from itertools import count

from omni_backend.config.fields import unknown
from omni_backend.config.settings import MAX_REPLICAS
from omni_backend.errors import StartError, shown
from omni_backend.host import processes, rundir
from omni_backend.launch.access import headers_for_inference
from omni_backend.launch.server import LOOK_SECONDS, START_SECONDS, Addresses, probe
from omni_backend.pipeline.replica_set import FOLLOW_SECONDS, HERE, UP, Members, Post, ReplicaSet


class _Running:
    def __init__(self, name: str, port: int) -> None:
        self.name = name
        self.models = (name, f"{name}_stream")
        self.run = next((run for run in rundir.running() if _http_port(run) == str(port)), None) or _no_server(port)
        self.roster = ReplicaSet(self.run, name)
        if not (name.replace("-", "_").isidentifier() or name.isalnum()) or not self.roster.read():
            raise StartError(f"--pipeline: the server on port {port} has no pipeline {shown(name)}")
        self._url = Addresses(processes.flag(self.run.server_pid, "--http-address") or Addresses.host, port).url("http")
        self._headers = headers_for_inference(self.run.server_pid)
        self.wake()

    def wake(self) -> None:
        """The public models look at their replicas only while they have requests."""
        for model in self.models:
            probe(self._url, model, headers=self._headers)

    def states(self, stage: str, number: int) -> set[str | None]:
        return {self.roster.states(model).get(stage, {}).get(number) for model in self.models}

    def gone(self, stage: str, number: int) -> bool:
        return self.states(stage, number) == {None} and self.roster.post(stage, number) is None

    def replicas(self, members: Members, stage: str) -> dict[int, str]:
        if not processes.loads_models(self.run.server_pid):
            raise StartError("this tritonserver cannot load models; start it with --model-control-mode=explicit")
        if stage not in members:
            raise StartError(f"STAGE: {unknown(stage, members)}")
        return members[stage]

    def wait(self, what: str, done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + START_SECONDS
        while not done():
            if not self.run.alive or time.monotonic() > deadline:
                raise StartError(f"{what}: " + ("is taking too long" if self.run.alive else "the server has stopped"))
            time.sleep(2 * LOOK_SECONDS)
            self.wake()


def _http_port(run: rundir.RunDir) -> str:
    return processes.flag(run.server_pid, "--http-port") or str(Addresses.http)


def _no_server(port: int) -> rundir.RunDir:
    raise StartError(f"--http-port: this user runs no server on port {port} of this host")


def show(args: argparse.Namespace) -> None:
    server = _Running(args.pipeline, args.http_port)
    time.sleep(2 * FOLLOW_SECONDS)
    members = server.roster.read()
    known = server.roster.states(server.name)
    for stage, replicas in members.items():
        for number in sorted({*replicas, *known.get(stage, ())}):
            post = server.roster.post(stage, number) or Post()
            state = known.get(stage, {}).get(number, "starting")
            print(stage, number, state, *filter(None, [post.address, post.metrics, post.error]))


def add(args: argparse.Namespace) -> None:
    server = _Running(args.pipeline, args.http_port)
    stage = args.stage
    with server.roster.changing() as members:
        replicas = server.replicas(members, stage)
        if len(replicas) >= MAX_REPLICAS:
            raise StartError(f"STAGE: has {MAX_REPLICAS} replicas, which is the limit")
        most = processes.pool_threads(server.run.server_pid) - processes.SPARE_THREADS
        if HERE in replicas.values() and sum(map(len, members.values())) >= most:
            raise StartError(f"STAGE: this server has threads for {most} replicas; start it with a larger num_replicas")
        number = next(n for n in count() if n not in replicas and server.gone(stage, n))
        model = f"{server.name}_{stage}_{number}" if number else f"{server.name}_{stage}"
        server.run.unmark(f"{model}.failing")
        replicas[number] = next(iter(replicas.values()))  # here or on Ray, as the others

    def up() -> bool:
        post = server.roster.post(stage, number) or Post()
        if cause := post.error or "".join(server.run.marks(f"{model}.failing")):
            with server.roster.changing() as members:
                members[stage].pop(number, None)
            raise StartError(f"{stage} {number} did not start: {cause}")
        return server.states(stage, number) == {UP}

    server.wait(f"{stage} {number}", up)
    print(stage, number, UP)


def drain(args: argparse.Namespace) -> None:
    server = _Running(args.pipeline, args.http_port)
    stage = args.stage
    with server.roster.changing() as members:
        replicas = server.replicas(members, stage)
        number = max(replicas) if args.replica is None else args.replica
        if number not in replicas:
            raise StartError(f"REPLICA: {stage} has {', '.join(map(str, replicas))}, and no {number}")
        if len(replicas) == 1:
            raise StartError(f"REPLICA: {number} is the last of {stage}; add another first")
        del replicas[number]
    server.wait(f"{stage} {number}", lambda: server.gone(stage, number))
    print(stage, number, "drained")
