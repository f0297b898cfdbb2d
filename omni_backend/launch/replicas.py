"""Implements `omni replicas`, which lists, adds and drains the replicas of this user's server on this host."""

import argparse
import time
from collections.abc import Callable
from itertools import count

from omni_backend.config.fields import unknown
from omni_backend.config.settings import MAX_REPLICAS
from omni_backend.errors import StartError, shown
from omni_backend.host import processes, rundir
from omni_backend.launch.server import POLL_SECONDS, START_SECONDS, Addresses, is_pipeline_name, probe
from omni_backend.pipeline.replica_set import FOLLOW_SECONDS, HERE, UP, Members, RemoteStatus, ReplicaSet


class _RunningPipeline:
    """Reaches a running pipeline's ReplicaSet, through its server's private folder."""

    def __init__(self, name: str, port: int) -> None:
        self.name = name
        self.public_models = (name, f"{name}_stream")
        self.run = _find_server(port)
        self.replica_set = ReplicaSet(self.run, name)
        if not is_pipeline_name(name) or not self.replica_set.read():
            raise StartError(f"--pipeline: the server on port {port} has no pipeline {shown(name)}")
        host = processes.flag(self.run.server_pid, "--http-address") or Addresses.host
        self._url = Addresses(host=host, http=port).url("http")
        self._headers = processes.headers_for_inference(self.run.server_pid)
        self.wake()

    def wake(self) -> None:
        """Sends each public model a request, because they read the ReplicaSet only while they have requests."""
        for model in self.public_models:
            probe(self._url, model, headers=self._headers)

    def states(self, stage: str, number: int) -> set[str | None]:
        """Returns a replica's state as each public model sees it. A model that does not know the replica gives None."""
        return {self.replica_set.states(model).get(stage, {}).get(number) for model in self.public_models}

    def is_gone(self, stage: str, number: int) -> bool:
        return self.states(stage, number) == {None} and self.replica_set.remote_status(stage, number) is None

    def replicas_to_change(self, members: Members, stage: str) -> dict[int, str]:
        """Returns one stage's entry in `members`. Raises if the server could not follow a change to it."""
        if not processes.loads_models(self.run.server_pid):
            raise StartError("this tritonserver cannot load models; start it with --model-control-mode=explicit")
        if stage not in members:
            raise StartError(f"STAGE: {unknown(stage, members)}")
        return members[stage]

    def wait(self, what: str, is_done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + START_SECONDS
        while not is_done():
            if not self.run.alive:
                raise StartError(f"{what}: the server has stopped")
            if time.monotonic() > deadline:
                raise StartError(f"{what}: is taking too long")
            time.sleep(2 * POLL_SECONDS)
            self.wake()


def _find_server(port: int) -> rundir.RunDir:
    for run in rundir.running():
        its_port = processes.flag(run.server_pid, "--http-port") or str(Addresses.http)
        if its_port == str(port):
            return run
    raise StartError(f"--http-port: this user runs no server on port {port} of this host")


def show(args: argparse.Namespace) -> None:
    pipeline = _RunningPipeline(args.pipeline, args.http_port)
    time.sleep(2 * FOLLOW_SECONDS)  # gives the public models time to report
    members = pipeline.replica_set.read()
    reported = pipeline.replica_set.states(pipeline.name)
    for stage, replicas in members.items():
        states = reported.get(stage, {})
        for number in sorted({*replicas, *states}):
            status = pipeline.replica_set.remote_status(stage, number) or RemoteStatus()
            details = [text for text in (status.address, status.metrics, status.error) if text]
            print(stage, number, states.get(number, "starting"), *details)


def add(args: argparse.Namespace) -> None:
    pipeline = _RunningPipeline(args.pipeline, args.http_port)
    stage = args.stage
    with pipeline.replica_set.changing() as members:
        replicas = pipeline.replicas_to_change(members, stage)
        if len(replicas) >= MAX_REPLICAS:
            raise StartError(f"STAGE: has {MAX_REPLICAS} replicas, which is the limit")
        most = processes.pool_threads(pipeline.run.server_pid) - processes.SPARE_THREADS
        total = sum(len(each) for each in members.values())
        if HERE in replicas.values() and total >= most:
            raise StartError(f"STAGE: this server has threads for {most} replicas; start it with a larger num_replicas")
        number = next(n for n in count() if n not in replicas and pipeline.is_gone(stage, n))
        model = f"{pipeline.name}_{stage}_{number}" if number else f"{pipeline.name}_{stage}"
        pipeline.run.unmark(f"{model}.failing")
        replicas[number] = next(iter(replicas.values()))  # it runs where the others do: here, or on Ray

    def is_up() -> bool:
        status = pipeline.replica_set.remote_status(stage, number) or RemoteStatus()
        cause = status.error or "".join(pipeline.run.marks(f"{model}.failing"))
        if cause:
            with pipeline.replica_set.changing() as members:
                members[stage].pop(number, None)
            raise StartError(f"{stage} {number} did not start: {cause}")
        return pipeline.states(stage, number) == {UP}

    pipeline.wait(f"{stage} {number}", is_up)
    print(stage, number, UP)


def drain(args: argparse.Namespace) -> None:
    pipeline = _RunningPipeline(args.pipeline, args.http_port)
    stage = args.stage
    with pipeline.replica_set.changing() as members:
        replicas = pipeline.replicas_to_change(members, stage)
        number = max(replicas) if args.replica is None else args.replica
        if number not in replicas:
            raise StartError(f"REPLICA: {stage} has {', '.join(map(str, replicas))}, and no {number}")
        if len(replicas) == 1:
            raise StartError(f"REPLICA: {number} is the last of {stage}; add another first")
        del replicas[number]
    pipeline.wait(f"{stage} {number}", lambda: pipeline.is_gone(stage, number))
    print(stage, number, "drained")
