"""Which replicas a running pipeline should have, and which it has. Both lie in the server's private folder."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from omni_backend.config.settings import PipelineConfig
from omni_backend.rundir import RunDir

HERE = ""  # as an address: in the same Triton as the public models
Members = dict[str, dict[int, str]]  # for each stage, and the number of each of its replicas
UP, DOWN, DRAINING = "up", "down", "draining"


def configured(pipeline: PipelineConfig) -> Members:
    return {name: dict.fromkeys(range(stage.num_replicas), HERE) for name, stage in pipeline.stages.items()}


class Roster:
    """The public models follow it: they load a replica that is added, and drain and unload one that is taken out."""

    def __init__(self, run: RunDir, pipeline: str) -> None:
        self._run = run
        self._name = f"{pipeline}.roster"

    def read(self) -> Members:
        """Each replica's address."""
        return _decode(self._run.marks(self._name))

    @contextmanager
    def changing(self) -> Iterator[Members]:
        with self._run.turn(self._name):
            members = self.read()
            yield members
            self._run.put(self._name, json.dumps(members))

    def report(self, public_model: str, states: Members) -> None:
        self._run.put(f"{public_model}.replicas", json.dumps(states))

    def states(self, public_model: str) -> Members:
        """Whether each replica is up, down or draining, as this model sees it."""
        return _decode(self._run.marks(f"{public_model}.replicas"))


def _decode(files: Sequence[str]) -> Members:
    stages = json.loads(files[0]) if files else {}
    return {stage: {int(number): value for number, value in replicas.items()} for stage, replicas in stages.items()}
