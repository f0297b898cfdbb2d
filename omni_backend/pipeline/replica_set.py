"""Which replicas a running pipeline should have, and which it has. Both lie in the server's private folder."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import msgspec

from omni_backend.config.settings import PipelineConfig
from omni_backend.host.rundir import RunDir

HERE, RAY = "", "ray"  # a replica's place: in the same Triton as the public models, or wherever Ray puts it
Members = dict[str, dict[int, str]]  # for each stage, and the number of each of its replicas
FOLLOW_SECONDS = 0.5  # between a public model's looks at the roster
UP, DOWN, DRAINING = "up", "down", "draining"


class Post(msgspec.Struct, frozen=True):
    """The last word of a replica on Ray."""

    address: str = ""  # for gRPC; none while it starts
    metrics: str = ""
    restarts: int = 0
    starting_at: float = 0.0  # when it was last heard to be starting, by this host's monotonic clock
    error: str = ""  # why it does not start


def configured(pipeline: PipelineConfig, place: str = HERE) -> Members:
    return {name: dict.fromkeys(range(stage.num_replicas), place) for name, stage in pipeline.stages.items()}


def as_notes(rosters: Mapping[str, Members]) -> dict[str, str]:
    """For the folder of a server that is about to start, from each pipeline's members."""
    return {f"{pipeline}.roster": json.dumps(members) for pipeline, members in rosters.items()}


class ReplicaSet:
    """The public models follow it: they load a replica that is added, and drain and unload one that is taken out."""

    def __init__(self, run: RunDir, pipeline: str) -> None:
        self._run = run
        self._name = f"{pipeline}.roster"

    def read(self) -> Members:
        """Each replica's place."""
        return _decode(self._run.marks(self._name))

    @contextmanager
    def changing(self) -> Iterator[Members]:
        with self._run.turn(self._name):
            members = self.read()
            yield members
            self._run.put(self._name, json.dumps(members))

    def take_up(self, pipeline: PipelineConfig) -> Members:
        """A stage keeps the replicas that were added and drained, unless a reload has changed its num_replicas."""
        now = configured(pipeline)
        with self.changing() as members:
            before = _decode(self._run.marks(f"{self._name}.configured")) or now
            self._run.put(f"{self._name}.configured", json.dumps(now))
            members |= {name: each for name, each in now.items() if name not in members or each != before.get(name)}
        return members

    def post(self, stage: str, replica: int) -> Post | None:
        found = self._run.marks(f"{self._name}.{stage}.{replica}")
        return msgspec.json.decode(found[0], type=Post) if found else None

    def set_post(self, stage: str, replica: int, post: Post | None) -> None:
        if post:
            self._run.put(f"{self._name}.{stage}.{replica}", msgspec.json.encode(post).decode())
        else:
            self._run.unmark(f"{self._name}.{stage}.{replica}")

    def report(self, public_model: str, states: Members) -> None:
        self._run.put(f"{public_model}.replicas", json.dumps(states))

    def states(self, public_model: str) -> Members:
        """Whether each replica is up, down or draining, as this model sees it."""
        return _decode(self._run.marks(f"{public_model}.replicas"))


def _decode(files: Sequence[str]) -> Members:
    stages = json.loads(files[0]) if files else {}
    return {stage: {int(number): value for number, value in replicas.items()} for stage, replicas in stages.items()}
