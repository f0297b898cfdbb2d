"""Keeps a tritonserver serving some pipelines. This is the core of `omni serve`."""

import logging
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Self

from msgspec.structs import replace

from omni_backend.config.settings import DEFAULT_MODEL, PipelineConfig
from omni_backend.errors import StartError
from omni_backend.host.processes import POOL_THREADS, SPARE_THREADS
from omni_backend.host.rundir import scratch_folder
from omni_backend.launch.access import Access
from omni_backend.launch.downloads import reporting_download
from omni_backend.launch.export import export
from omni_backend.launch.gateway import GatewayProcess
from omni_backend.launch.hang_detector import FROZEN_SECONDS, HttpHangDetector
from omni_backend.launch.other_models import RESTARTER, check_other_models, write_restarter
from omni_backend.launch.server import POLL_SECONDS, Addresses, InstanceState, Server
from omni_backend.loading.hub import pinning, read_pins
from omni_backend.pipeline.replica_set import HERE, RAY, Members, ReplicaSet, as_notes, configured
from omni_backend.worker.checkpoints import lacks_weights, locate

if TYPE_CHECKING:
    from omni_backend.launch.cluster import Cluster

log = logging.getLogger(__name__)

RELOAD_SECONDS = 15.0  # how long a pipeline's other public model may take to reload a dead one
MAX_FAILED_STARTS = 5


class Supervisor:
    """Starts, watches and restarts a tritonserver and its gateway.

    Entering the context starts the server and waits until it is ready. Leaving drains and stops it.
    """

    def __init__(
        self,
        pipelines: Sequence[PipelineConfig],
        addresses: Addresses,
        gateway: GatewayProcess | None = None,
        flags: Sequence[str] = (),
        cluster: "Cluster | None" = None,
        access: Access | None = None,
        other_repositories: Sequence[Path] = (),
    ) -> None:
        """`flags` are passed to tritonserver. With a `cluster`, Triton runs the public models and Ray the stages.

        Triton also loads every model of the `other_repositories`.
        """
        self.addresses = addresses
        self.stop = threading.Event()
        self.stop_now = threading.Event()  # cuts the drain short
        self._pipelines = pipelines
        self._gateway = gateway
        self._flags = flags
        self._cluster = cluster
        self._access = access or Access()
        self._other_repositories = other_repositories
        self._members: dict[str, Members] = {}  # each pipeline's replicas, kept so that a restart has the same ones

    def __enter__(self) -> Self:
        self.addresses.check_free(openai=self._gateway is not None)
        check_other_models(self._pipelines, self._other_repositories)
        for pipeline in self._pipelines:
            models = dict.fromkeys(map(pipeline.model_of, pipeline.model_stages))
            log.info("starting the pipeline %s with %s", pipeline.name, ", ".join(models) or "no checkpoint")
        if not self._cluster and self._must_download():
            from omni_backend.worker.server_plan import check_memory  # imports torch

            check_memory(self._pipelines)
        with ExitStack() as stack:
            self._folder = stack.enter_context(scratch_folder())
            with pinning(self._folder):
                pinned = [_with_local_models(pipeline) for pipeline in self._pipelines]
            export(pinned, self._folder / "repository", copy_functions=False)
            if self._other_repositories:
                write_restarter(self._folder / "repository", self._other_repositories)
            if self._cluster:
                self._members = {pipeline.name: configured(pipeline, RAY) for pipeline in pinned}
                self._cluster.start(self._pipelines, pinned, read_pins(self._folder))
            self._start()
            self._held = stack.pop_all()
        if self._gateway:
            try:
                self._gateway.keep_running()
                self._gateway.wait_until_ready(self.stop)
            except BaseException:
                self.stop_now.set()
                self.__exit__()
                raise
        return self

    def __exit__(self, *error: object) -> None:
        try:
            self.server.drain(self.stop_now)
        finally:
            if self._gateway:
                self._gateway.stop(gently=not self.stop_now.is_set())
            self.server.stop(gently=not self.stop_now.is_set())
            self._held.close()

    def watch(self) -> None:
        """Restarts the gateway and Triton whenever they fail, until `stop` is set.

        Smaller failures need no supervisor: a stage restarts its worker, and the public models reload dead models.
        """
        while not self.stop.is_set():
            with closing(HttpHangDetector(f"{self.addresses.url('http')}/v2/health/live")) as hang_detector:
                cause = self._watch_server(hang_detector)
            if cause:
                self._restart(cause)

    def _must_download(self) -> bool:
        return any(lacks_weights(pipeline, stage) for pipeline in self._pipelines for stage in pipeline.model_stages)

    def _watch_server(self, hang_detector: HttpHangDetector) -> str | None:
        """Returns why Triton must be restarted, or None once `stop` is set."""
        all_alive_at = time.monotonic()
        while not self.stop.wait(2 * POLL_SECONDS):
            if self._gateway:
                self._gateway.keep_running()
            self.server.kill_frozen()
            states = self.server.states()
            if all(state.alive for state in states):
                all_alive_at = time.monotonic()
            if self.server.process.poll() is not None:
                return f"it exited with status {self.server.process.returncode}"
            if hang_detector.is_frozen():
                return f"it has not answered for {FROZEN_SECONDS:g} s"
            if InstanceState(alive=False, busy=True) in states:
                return "a public model died with requests, which only a closed connection can end"
            if time.monotonic() - all_alive_at > RELOAD_SECONDS:
                return "a public model died, and did not come back"
        return None

    def _start(self) -> None:
        models = [model for pipeline in self._pipelines for model in pipeline.public_models]
        cluster = self._cluster
        log.info("starting Triton" if cluster else "starting Triton, and loading the stages")
        notes = as_notes(self._members)
        flags = list(self._flags)
        if cluster:
            notes["secret"] = cluster.secret.decode()
            flags += [f"--load-model={model}" for model in self._models_beside_cluster()]
        else:
            flags += self._thread_flags()
        self.server = Server(
            repository=self._folder / "repository",
            models=models,
            addresses=self.addresses,
            access=self._access,
            flags=flags,
            notes=notes,
            load_all=cluster is None,
            pins=self._folder,
            other_repositories=self._other_repositories,
        )
        if cluster:
            cluster.run = self.server.run
        try:
            self.server.wait_until_ready(self.stop)
        except BaseException:
            self.server.stop(gently=False)
            raise
        if self.stop.is_set():
            self.stop_now.set()

    def _models_beside_cluster(self) -> list[str]:
        """Returns those of our models that Triton runs beside the public ones, when Ray runs the stages."""
        models = [RESTARTER] if self._other_repositories else []
        for pipeline in self._pipelines:
            for stage, replicas in configured(pipeline, RAY).items():
                models += [pipeline.stage_model(stage, number) for number, place in replicas.items() if place == HERE]
        return models

    def _thread_flags(self) -> list[str]:
        """Enlarges Triton's thread pool if necessary. A public model needs a thread to poll each replica."""
        most_replicas = 0
        for pipeline in self._pipelines:
            members = self._members.get(pipeline.name) or configured(pipeline)
            most_replicas = max(most_replicas, sum(len(replicas) for replicas in members.values()))
        threads = SPARE_THREADS + 2 * most_replicas  # twice, to leave room for `omni replicas add`
        if threads <= POOL_THREADS:
            return []
        return [f"--backend-config=python,thread-pool-size={threads}"]

    def _restart(self, cause: str) -> None:
        log.error("restarting tritonserver: %s", cause)
        self._members = {each.name: ReplicaSet(self.server.run, each.name).read() for each in self._pipelines}
        self.server.stop(gently=False)
        for attempt in range(1, MAX_FAILED_STARTS + 1):
            try:
                self._start()
                return
            except StartError as error:
                if attempt == MAX_FAILED_STARTS:
                    raise
                log.error("it did not start: %s", error)
                if self.stop.wait(attempt):
                    return


def _with_local_models(pipeline: PipelineConfig) -> PipelineConfig:
    """Downloads the pipeline's models, so that no stage has to, and returns the pipeline with their folders."""
    stages = {name: replace(stage, resources=None) for name, stage in pipeline.stages.items()}
    for name in pipeline.model_stages:
        model = pipeline.model_of(name)
        downloads = lacks_weights(pipeline, name) and not Path(model).is_dir()
        with reporting_download(model) if downloads else nullcontext():
            _, checkpoint = locate(pipeline, name)
        stages[name] = replace(stages[name], model=str(checkpoint.folder), revision=None)
    return replace(pipeline, model=DEFAULT_MODEL, stages=stages)
