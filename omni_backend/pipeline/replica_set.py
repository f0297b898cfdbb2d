"""Records which replicas a running pipeline should have, and their states, in the server's private folder."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import msgspec

from omni_backend.config.settings import PipelineConfig
from omni_backend.host.rundir import RunDir

# A replica's placement.
HERE = ""  # in the same Triton as the public models
RAY = "ray"  # on whichever host Ray chooses

# A replica's state.
UP = "up"
DOWN = "down"
DRAINING = "draining"

FOLLOW_SECONDS = 0.5  # A public model reads the replica set this often.

Members = dict[str, dict[int, str]]  # a placement or a state, by stage name and replica number


class RemoteStatus(msgspec.Struct, frozen=True):
    """Holds the latest status that a replica on Ray has reported."""

    address: str = ""  # the replica's gRPC address, which is empty while it starts
    metrics: str = ""  # the address of its metrics
    restarts: int = 0
    starting_at: float = 0.0  # when the replica last reported that it is starting, by this host's monotonic clock
    error: str = ""  # why the replica fails to start


def configured(pipeline: PipelineConfig, placement: str = HERE) -> Members:
    """Returns the replicas that the pipeline's settings ask for. `placement` is for the stages that Ray can run."""
    members = {}
    for name, stage in pipeline.stages.items():
        own = placement if name in stages_on_ray(pipeline) else HERE
        members[name] = dict.fromkeys(range(stage.num_replicas), own)
    return members


def stages_on_ray(pipeline: PipelineConfig) -> list[str]:
    """Returns the stages that Ray runs. One that calls a Triton model stays in the Triton that has that model."""
    return [name for name, stage in pipeline.stages.items() if not stage.triton_model]


def as_notes(pipelines: Mapping[str, Members]) -> dict[str, str]:
    """Returns the files, by name, that give a server each pipeline's replicas at its start."""
    return {f"{pipeline}.replica_set": json.dumps(members) for pipeline, members in pipelines.items()}


class ReplicaSet:
    """Reads and changes the replicas that one pipeline should have.

    The public models follow this set: they load a replica that is added, and drain and unload one that is removed.
    """

    def __init__(self, run: RunDir, pipeline: str) -> None:
        self._run = run
        self._name = f"{pipeline}.replica_set"

    def read(self) -> Members:
        """Returns each replica's placement."""
        return _decode(self._run.marks(self._name))

    @contextmanager
    def changing(self) -> Iterator[Members]:
        """Yields the replicas under a lock between processes, and stores the changes."""
        with self._run.turn(self._name):
            members = self.read()
            yield members
            self._run.put(self._name, json.dumps(members))

    def apply_settings(self, pipeline: PipelineConfig) -> Members:
        """Updates the set from the settings when a public model loads, and returns the set.

        A stage keeps the replicas that were added and drained at run time, unless its `num_replicas` has changed.
        """
        current = configured(pipeline)
        with self.changing() as members:
            before = _decode(self._run.marks(f"{self._name}.configured")) or current
            self._run.put(f"{self._name}.configured", json.dumps(current))
            for stage, replicas in current.items():
                if stage not in members or replicas != before.get(stage):
                    members[stage] = replicas
        return members

    def remote_status(self, stage: str, replica: int) -> RemoteStatus | None:
        """Returns the status of a replica on Ray."""
        found = self._run.marks(f"{self._name}.{stage}.{replica}")
        return msgspec.json.decode(found[0], type=RemoteStatus) if found else None

    def set_remote_status(self, stage: str, replica: int, status: RemoteStatus | None) -> None:
        if status:
            self._run.put(f"{self._name}.{stage}.{replica}", msgspec.json.encode(status).decode())
        else:
            self._run.unmark(f"{self._name}.{stage}.{replica}")

    def report(self, public_model: str, states: Members) -> None:
        """Publishes the replicas' states, as this public model sees them."""
        self._run.put(f"{public_model}.replicas", json.dumps(states))

    def states(self, public_model: str) -> Members:
        """Returns whether each replica is up, down or draining, as this public model sees it."""
        return _decode(self._run.marks(f"{public_model}.replicas"))


def _decode(files: Sequence[str]) -> Members:
    stages = json.loads(files[0]) if files else {}
    return {stage: {int(number): value for number, value in replicas.items()} for stage, replicas in stages.items()}
