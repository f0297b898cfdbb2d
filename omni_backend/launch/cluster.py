"""Keeps a Ray actor running for each replica in a pipeline's ReplicaSet, and tells the public models where it is."""

import logging
import os
import secrets
import signal
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec
import ray
from msgspec.structs import replace

from omni_backend.config.roles import KV, Role
from omni_backend.config.settings import PipelineConfig
from omni_backend.errors import StartError
from omni_backend.functions.sources import SourceFiles
from omni_backend.host.rundir import RunDir
from omni_backend.launch.actor import CHOOSE_DTYPE_SECONDS, Report, StageActor
from omni_backend.launch.replica_spec import ReplicaSpec, Source, source_of
from omni_backend.launch.server import START_SECONDS
from omni_backend.loading.checkpoint import first_line
from omni_backend.pipeline.replica_set import RemoteStatus, ReplicaSet, stages_on_ray

log = logging.getLogger(__name__)

TICK_SECONDS = 0.25
PLACEMENT_SECONDS = 60.0  # how long Ray may take to find a host with free resources
STOP_SECONDS = 10.0

Resources = dict[str, float]  # amounts, by Ray's name for each resource


class _Key(NamedTuple):
    pipeline: str
    stage: str
    replica: int


def _last_line(error: Exception) -> str:
    """Returns the cause of a Ray error, which is at the end of its message."""
    return (str(error).strip() or type(error).__name__).splitlines()[-1]


def _listed(resources: Resources) -> str:
    return ", ".join(f"{name}: {amount:g}" for name, amount in resources.items()) or "a worker"


class _Replica:
    """Tracks one replica's actor. It never blocks, and has at most one call to the actor under way."""

    def __init__(self, name: str, resources: Resources) -> None:
        self.name = name
        self.status = RemoteStatus()  # what the public models are told
        self.report: Report | None = None  # the actor's latest report
        self.stop_deadline: float | None = None  # set once the replica is being stopped
        self._resources = resources
        self._placement_deadline = time.monotonic() + PLACEMENT_SECONDS
        self._call: Any = None
        actor_class = ray.remote(StageActor).options(
            num_cpus=resources.get("CPU", 0),
            num_gpus=resources.get("GPU", 0),
            resources={name: amount for name, amount in resources.items() if name not in ("CPU", "GPU")},
            max_restarts=-1,
            scheduling_strategy="SPREAD",
        )
        self.actor: Any = actor_class.remote()

    def poll(self, spec: ReplicaSpec | None) -> None:
        """Takes the actor's answer to the last poll, if that has arrived, and sends the next."""
        if self._call is not None and self._call_has_returned():
            call = self._call
            self._call = None
            try:
                self._update(ray.get(call, timeout=STOP_SECONDS))
            except ray.exceptions.ActorDiedError as error:
                self.status = replace(self.status, error=f"Ray could not run it: {_last_line(error)}")
            except ray.exceptions.RayError:  # the actor is being restarted, or cannot be reached
                pass
        if self._call is None:
            is_serving = self.report is not None and self.report.addresses is not None
            self._call = self.actor.poll.remote(None if is_serving else spec)  # A spec may have large files.
        unplaced = not self.report and not self.status.error
        if unplaced and time.monotonic() > self._placement_deadline:
            wanted = _listed(self._resources)
            self.status = RemoteStatus(error=f"no host of the cluster had {wanted} free within {PLACEMENT_SECONDS:g} s")

    def try_to_stop(self) -> bool:
        """Asks the actor to stop, and tells whether it is gone. Call this until it is."""
        if self.stop_deadline is None:
            grace = STOP_SECONDS if self.report else 0  # an actor that has never answered runs nothing
            self.stop_deadline = time.monotonic() + grace
            self._call = self.actor.stop.remote()
        if self._call_has_returned() or time.monotonic() >= self.stop_deadline:
            ray.kill(self.actor)
            return True
        return False

    def _call_has_returned(self) -> bool:
        returned, _ = ray.wait([self._call], timeout=0)
        return bool(returned)

    def _update(self, report: Report) -> None:
        previous = self.report
        self.report = report
        restarts = self.status.restarts
        if previous and previous.addresses and previous.incarnation != report.incarnation:
            log.error("%s has died, and Ray has restarted it on %s", self.name, report.host)
            restarts += 1
        if report.addresses:
            self.status = RemoteStatus(
                address=f"{report.addresses.host}:{report.addresses.grpc}",
                metrics=f"{report.addresses.url('metrics')}/metrics",
                restarts=restarts,
                starting_at=self.status.starting_at,
            )
            return
        if report.error:
            error = f"{report.error} (on {report.host})"
        elif previous:
            error = self.status.error  # the error of a failed start is kept while the actor retries
        else:
            error = ""
        if error != self.status.error and self.status.restarts:
            log.error("%s did not start: %s", self.name, error)
        self.status = RemoteStatus(restarts=restarts, starting_at=time.monotonic(), error=error)


class Cluster:
    """Connects to Ray as its driver, and runs the stages of some pipelines there."""

    def __init__(self, address: str) -> None:
        self.secret = secrets.token_hex(32).encode()
        self.run: RunDir | None = None  # the folder of the Triton that has the public models
        self._pipelines: dict[str, PipelineConfig] = {}
        self._sources: dict[tuple[str, str], Source | SourceFiles] = {}  # by pipeline and stage
        self._resources: dict[tuple[str, str], Resources] = {}  # by pipeline and stage
        self._replicas: dict[_Key, _Replica] = {}
        self._pins: dict[str, str] = {}
        self._dtypes_chosen = False
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._reconcile_until_closed, name="omni-cluster", daemon=True)
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        handler = signal.getsignal(signal.SIGTERM)  # ray.init replaces it
        try:
            ray.init(address, logging_level=logging.ERROR)
        except Exception as error:  # Ray's errors share no base class
            cause = first_line(error)
            raise StartError(f"--ray-address: cannot join; is this host one of its nodes? {cause}") from None
        finally:
            signal.signal(signal.SIGTERM, handler)

    def start(self, given: Sequence[PipelineConfig], pinned: Sequence[PipelineConfig], pins: dict[str, str]) -> None:
        """Returns when every replica serves. `pinned` are the `given` pipelines, with local folders as their models."""
        self._pins = pins
        for pipeline, local in zip(given, pinned, strict=True):
            self._pipelines[pipeline.name] = local
            for stage in stages_on_ray(pipeline):
                self._sources[pipeline.name, stage] = source_of(pipeline, local, stage)
                self._resources[pipeline.name, stage] = _resources_of(pipeline, stage)
        for name, stage in self._resources:
            for number in range(self._pipelines[name].stages[stage].num_replicas):
                self._add(_Key(name, stage, number))
        # The dtypes depend on the hosts, so every actor is placed before any replica starts.
        self._wait_for_all(lambda replica: replica.report)
        self._pipelines = {name: self._with_dtypes(pipeline) for name, pipeline in self._pipelines.items()}
        self._dtypes_chosen = True
        self._wait_for_all(lambda replica: replica.status.address)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        if self._thread.is_alive():
            self._thread.join(STOP_SECONDS)
        remaining = list(self._replicas.values())
        while True:
            remaining = [replica for replica in remaining if not replica.try_to_stop()]
            if not remaining:
                break
            time.sleep(TICK_SECONDS)
        ray.shutdown()

    def _add(self, key: _Key) -> None:
        name = f"{key.pipeline} {key.stage} {key.replica}"
        self._replicas[key] = _Replica(name, self._resources[key.pipeline, key.stage])

    def _devices(self, key: _Key) -> str:
        return "auto" if "GPU" in self._resources[key.pipeline, key.stage] else "cpu"

    def _poll(self, key: _Key) -> None:
        spec = None
        if self._dtypes_chosen:
            spec = ReplicaSpec(
                settings=msgspec.json.encode(self._pipelines[key.pipeline]),
                stage=key.stage,
                replica=key.replica,
                source=self._sources[key.pipeline, key.stage],
                devices=self._devices(key),
                secret=self.secret,
                pins=self._pins,
            )
        self._replicas[key].poll(spec)

    def _wait_for_all(self, is_done: Callable[[_Replica], object]) -> None:
        deadline = time.monotonic() + START_SECONDS
        while True:
            waiting = [replica for replica in self._replicas.values() if not is_done(replica)]
            if not waiting:
                return
            if time.monotonic() > deadline:
                raise StartError(f"{waiting[0].name} was not ready after {START_SECONDS:g} s")
            time.sleep(TICK_SECONDS)
            for key, replica in self._replicas.items():
                self._poll(key)
                if replica.status.error:
                    raise StartError(f"{replica.name} did not start: {replica.status.error}")

    def _with_dtypes(self, pipeline: PipelineConfig) -> PipelineConfig:
        """Resolves `dtype: auto` for stages that share pages, to one dtype that suits all of their hosts."""
        stages = dict(pipeline.stages)
        for edge in pipeline.edges:
            if edge.type == KV and stages[edge.source].dtype == "auto":
                pair = (edge.source, edge.target)
                keys = [key for key in self._replicas if key.pipeline == pipeline.name and key.stage in pair]
                dtype = self._common_dtype(keys)
                stages |= {name: replace(stages[name], dtype=dtype) for name in pair}
        return replace(pipeline, stages=stages)

    def _common_dtype(self, keys: Sequence[_Key]) -> str:
        calls = [self._replicas[key].actor.choose_dtype.remote(self._devices(key)) for key in keys]
        try:
            dtypes = set(ray.get(calls, timeout=CHOOSE_DTYPE_SECONDS))
        except ray.exceptions.RayError as error:
            raise StartError(f"dtype: a host could not choose one: {_last_line(error)}") from None
        return dtypes.pop() if len(dtypes) == 1 else "float32"

    def _reconcile_until_closed(self) -> None:
        while not self._closed.wait(TICK_SECONDS):
            try:
                for pipeline in self._pipelines.values():
                    if self.run:
                        self._reconcile(pipeline, ReplicaSet(self.run, pipeline.name))
            except FileNotFoundError:  # the Triton with the public models is being restarted
                pass
            except Exception:
                log.exception("the replicas could not be changed")
                self._closed.wait(STOP_SECONDS)

    def _reconcile(self, pipeline: PipelineConfig, replica_set: ReplicaSet) -> None:
        """Starts and stops actors. A replica stays while it is in the set, or while a public model still drains it."""
        members = replica_set.read()
        in_use = [replica_set.states(model) for model in pipeline.public_models]
        if not members or not replica_set.read():  # the server's folder is being removed
            return
        wanted = set()
        for listing in (members, *in_use):
            for stage, numbers in listing.items():
                if stage in stages_on_ray(pipeline):
                    wanted |= {_Key(pipeline.name, stage, number) for number in numbers}
        for key in wanted - self._replicas.keys():
            self._add(key)
        for key, replica in list(self._replicas.items()):
            if key.pipeline != pipeline.name:
                continue
            if key in wanted and replica.stop_deadline is None:
                self._poll(key)
                if replica_set.remote_status(key.stage, key.replica) != replica.status:
                    replica_set.set_remote_status(key.stage, key.replica, replica.status)
            elif replica.try_to_stop():
                del self._replicas[key]
                replica_set.set_remote_status(key.stage, key.replica, None)


def _resources_of(pipeline: PipelineConfig, stage: str) -> Resources:
    """Returns what each replica of a stage asks Ray for. Raises if no host is large enough."""
    config = pipeline.stages[stage]
    hosts = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    resources = dict(config.resources or {})
    if config.cpu_threads:
        resources["CPU"] = config.cpu_threads * config.parallel.ranks
    can_use_gpu = config.devices != "cpu" and pipeline.role(stage) is not Role.SPEAK
    if config.function:
        can_use_gpu = config.function_asks_for_gpu
    if can_use_gpu and any("GPU" in host for host in hosts):
        resources["GPU"] = config.parallel.ranks
    for host in hosts:
        if all(host.get(name, 0) >= amount for name, amount in resources.items()):
            return resources
    raise StartError(f"stages.{stage}: no host of the cluster has {_listed(resources)}")
