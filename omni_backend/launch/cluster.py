"""Asks Ray for an actor for each replica in the rosters, and tells the public models where each one is."""

import logging
import os
import secrets
import signal
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import ray
from msgspec.structs import replace

from omni_backend.config.roles import KV, Role
from omni_backend.config.settings import PipelineConfig
from omni_backend.errors import StartError
from omni_backend.host.rundir import RunDir
from omni_backend.launch.actor import CHOOSE_SECONDS, Report, StageActor
from omni_backend.launch.replica_spec import ReplicaSpec, Source
from omni_backend.launch.server import START_SECONDS
from omni_backend.loading.checkpoint import first_line
from omni_backend.pipeline.replica_set import Post, ReplicaSet

log = logging.getLogger(__name__)

TICK_SECONDS, PLACE_SECONDS, STOP_SECONDS = 0.25, 60.0, 10.0


class _Key(NamedTuple):
    pipeline: str
    stage: str
    replica: int


def _last_line(error: Exception) -> str:
    """Ray's errors end with their cause."""
    return (str(error).strip() or type(error).__name__).splitlines()[-1]


def _listed(needs: dict[str, float]) -> str:
    return ", ".join(f"{name}: {amount:g}" for name, amount in needs.items()) or "a worker"


class _Replica:
    """An actor, with at most one call under way."""

    def __init__(self, name: str, needs: dict[str, float]) -> None:
        self.name, self.post = name, Post()
        self.report: Report | None = None
        self.leave_by: float | None = None
        self._needs = needs
        self._place_by = time.monotonic() + PLACE_SECONDS
        self._call: Any = None
        self.actor: Any = (
            ray.remote(StageActor)
            .options(
                num_cpus=needs.get("CPU", 0),
                num_gpus=needs.get("GPU", 0),
                resources={name: amount for name, amount in needs.items() if name not in ("CPU", "GPU")},
                max_restarts=-1,
                scheduling_strategy="SPREAD",
            )
            .remote()
        )

    def attend(self, spec: ReplicaSpec | None) -> None:
        if self._call is not None and self._returned():
            call, self._call = self._call, None
            try:
                self._hear(ray.get(call, timeout=STOP_SECONDS))
            except ray.exceptions.ActorDiedError as error:
                self.post = replace(self.post, error=f"Ray could not run it: {_last_line(error)}")
            except ray.exceptions.RayError:  # it is being restarted, or cannot be reached
                pass
        if self._call is None:
            self._call = self.actor.attend.remote(spec)
        if not (self.report or self.post.error) and time.monotonic() > self._place_by:
            self.post = Post(error=f"no host of the cluster had {_listed(self._needs)} free within {PLACE_SECONDS:g} s")

    def leave(self) -> bool:
        """True once it has."""
        if self.leave_by is None:
            self.leave_by = time.monotonic() + STOP_SECONDS * bool(self.report)
            self._call = self.actor.stop.remote()
        if left := self._returned() or time.monotonic() >= self.leave_by:
            ray.kill(self.actor)
        return left

    def _returned(self) -> bool:
        return bool(ray.wait([self._call], timeout=0)[0])

    def _hear(self, report: Report) -> None:
        last, self.report = self.report, report
        died = bool(last and last.addresses and last.life != report.life)
        if died:
            log.error("%s has died, and Ray has restarted it on %s", self.name, report.host)
        restarts = self.post.restarts + died
        if at := report.addresses:
            self.post = Post(f"{at.host}:{at.grpc}", f"{at.url('metrics')}/metrics", restarts, self.post.starting_at)
            return
        error = f"{report.error} (on {report.host})" if report.error else self.post.error * bool(last)
        if error != self.post.error and self.post.restarts:
            log.error("%s did not start: %s", self.name, error)
        self.post = Post(restarts=restarts, starting_at=time.monotonic(), error=error)


class Cluster:
    def __init__(self, address: str) -> None:
        self.secret = secrets.token_hex(32).encode()
        self.run: RunDir | None = None  # of the present front Triton
        self._pipelines: dict[str, PipelineConfig] = {}
        self._sources: dict[tuple[str, str], Source] = {}
        self._needs: dict[tuple[str, str], dict[str, float]] = {}
        self._replicas: dict[_Key, _Replica] = {}
        self._pins: dict[str, str] = {}
        self._settled = False
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="omni-cluster", daemon=True)
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        handler = signal.getsignal(signal.SIGTERM)
        try:
            ray.init(address, logging_level=logging.ERROR)
        except Exception as error:  # Ray's errors share no base class
            raise StartError(
                f"--ray-address: cannot join; is this host one of its nodes? {first_line(error)}"
            ) from None
        finally:
            signal.signal(signal.SIGTERM, handler)

    def start(self, given: Sequence[PipelineConfig], pinned: Sequence[PipelineConfig], pins: dict[str, str]) -> None:
        """Returns when every replica serves. `pinned` are the same pipelines, with folders as their models."""
        self._pins = pins
        for pipeline, found in zip(given, pinned, strict=True):
            self._pipelines[pipeline.name] = found
            for stage in pipeline.stages:
                self._sources[pipeline.name, stage] = Source.of(pipeline, stage, Path(found.model_of(stage)))
                self._needs[pipeline.name, stage] = _needs_of(pipeline, stage)
        for name, stage in self._needs:
            for number in range(self._pipelines[name].stages[stage].num_replicas):
                self._add(_Key(name, stage, number))
        self._wait(lambda replica: replica.report)
        self._pipelines = {name: self._settle(pipeline) for name, pipeline in self._pipelines.items()}
        self._settled = True
        self._wait(lambda replica: replica.post.address)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        if self._thread.is_alive():
            self._thread.join(STOP_SECONDS)
        leaving = list(self._replicas.values())
        while leaving := [replica for replica in leaving if not replica.leave()]:
            time.sleep(TICK_SECONDS)
        ray.shutdown()

    def _add(self, key: _Key) -> None:
        self._replicas[key] = _Replica(" ".join(map(str, key)), self._needs[key[:2]])

    def _devices(self, key: _Key) -> str:
        return "auto" if "GPU" in self._needs[key[:2]] else "cpu"

    def _attend(self, key: _Key) -> None:
        pipeline, source = self._pipelines[key.pipeline], self._sources[key[:2]]
        spec = ReplicaSpec(
            msgspec.json.encode(pipeline), key.stage, key.replica, source, self._devices(key), self.secret, self._pins
        )
        self._replicas[key].attend(spec if self._settled else None)

    def _wait(self, done: Callable[[_Replica], object]) -> None:
        deadline = time.monotonic() + START_SECONDS
        while waiting := [replica for replica in self._replicas.values() if not done(replica)]:
            if time.monotonic() > deadline:
                raise StartError(f"{waiting[0].name} was not ready after {START_SECONDS:g} s")
            time.sleep(TICK_SECONDS)
            for key, replica in self._replicas.items():
                self._attend(key)
                if replica.post.error:
                    raise StartError(f"{replica.name} did not start: {replica.post.error}")

    def _settle(self, pipeline: PipelineConfig) -> PipelineConfig:
        """Stages that share pages get one dtype, which suits all the hosts that they start on."""
        stages = dict(pipeline.stages)
        for pair in ((edge.source, edge.target) for edge in pipeline.edges if edge.type == KV):
            if stages[pair[0]].dtype == "auto":
                keys = [key for key in self._replicas if key.pipeline == pipeline.name and key.stage in pair]
                calls = [self._replicas[key].actor.choose.remote(self._devices(key)) for key in keys]
                try:
                    dtypes = set(ray.get(calls, timeout=CHOOSE_SECONDS))
                except ray.exceptions.RayError as error:
                    raise StartError(f"dtype: a host could not choose one: {_last_line(error)}") from None
                dtype = dtypes.pop() if len(dtypes) == 1 else "float32"
                stages |= {name: replace(stages[name], dtype=dtype) for name in pair}
        return replace(pipeline, stages=stages)

    def _follow(self) -> None:
        while not self._closed.wait(TICK_SECONDS):
            try:
                for pipeline in self._pipelines.values():
                    if self.run:
                        self._reconcile(pipeline, ReplicaSet(self.run, pipeline.name))
            except FileNotFoundError:  # the front Triton is being restarted
                pass
            except Exception:
                log.exception("the replicas could not be changed")
                self._closed.wait(STOP_SECONDS)

    def _reconcile(self, pipeline: PipelineConfig, roster: ReplicaSet) -> None:
        """A replica stays while the roster has it, or a public model still drains it."""
        lists = [roster.read(), *map(roster.states, pipeline.public_models)]
        if not lists[0] or not roster.read():  # the folder is being removed
            return
        wanted = {_Key(pipeline.name, stage, number) for each in lists for stage in each for number in each[stage]}
        for key in wanted - self._replicas.keys():
            self._add(key)
        for key, replica in [item for item in self._replicas.items() if item[0].pipeline == pipeline.name]:
            if key in wanted and replica.leave_by is None:
                self._attend(key)
                if roster.post(key.stage, key.replica) != replica.post:
                    roster.set_post(key.stage, key.replica, replica.post)
            elif replica.leave():
                del self._replicas[key]
                roster.set_post(key.stage, key.replica, None)


def _needs_of(pipeline: PipelineConfig, stage: str) -> dict[str, float]:
    """What each replica asks Ray for. Raises if no host is large enough."""
    config, hosts = pipeline.stages[stage], [node["Resources"] for node in ray.nodes() if node["Alive"]]
    needs = dict(config.resources or {})
    if config.cpu_threads:
        needs["CPU"] = config.cpu_threads * config.parallel.ranks
    if config.devices != "cpu" and pipeline.role(stage) is not Role.SPEAK and any("GPU" in host for host in hosts):
        needs["GPU"] = config.parallel.ranks
    if not any(all(host.get(name, 0) >= amount for name, amount in needs.items()) for host in hosts):
        raise StartError(f"stages.{stage}: no host of the cluster has {_listed(needs)}")
    return needs
