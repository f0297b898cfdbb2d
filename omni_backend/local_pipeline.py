"""Runs a whole pipeline in this process, with the real router, engines and connectors, and without Triton."""

import json
import queue
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from omni_backend.config.settings import PipelineConfig
from omni_backend.engine.engine import Engine
from omni_backend.errors import RequestError
from omni_backend.messages import Call, Reply
from omni_backend.metrics import Metric
from omni_backend.pipeline.frontend import Frontend, NoCoordinator
from omni_backend.pipeline.replicas import ReplicaId
from omni_backend.pipeline.responses import Tensors
from omni_backend.worker.build import build_stage
from omni_backend.worker.estimate import plan_pipelines, without_sharing
from omni_backend.worker.local_executor import LocalExecutor
from omni_backend.worker.memory_plan import MemoryPlan

CALL_SECONDS = 30.0
# Every request sets these inputs.
_FLAGS = ("exclude_input_in_output", "return_logprobs", "return_finish_reason", "return_num_output_tokens")


class _Stage:
    """Holds one replica's engine and worker, and is the frontend's transport to them."""

    pauses_when_idle = True

    def __init__(self, pipeline: PipelineConfig, name: str, replica: int, plan: MemoryPlan) -> None:
        budgets = plan.get(pipeline.stage_model(name, replica), ())
        self.parts = build_stage(pipeline, name, replica, budgets)
        self.executor = LocalExecutor(self.parts)
        self.totals: Counter[str] = Counter()  # the value of each counter metric
        self.deaths: list[str] = []
        self.engine = Engine(pipeline, name, self.executor, self._record, self.deaths.append)
        self.engine.start()

    def call(self, call: Call) -> Reply:
        replies: queue.SimpleQueue[Reply] = queue.SimpleQueue()
        self.engine.call(call, replies.put)
        return replies.get(timeout=CALL_SECONDS)

    def expected_back(self) -> bool:
        return False

    def stalled(self, since: float) -> None:
        pass

    def _record(self, metric: Metric, value: float, **labels: str) -> None:
        if metric.kind == "COUNTER":
            self.totals[metric.name] += int(value)


class Responses:
    """Collects one request's responses. Iterating over it yields them as they come."""

    def __init__(self, timeout: float) -> None:
        self._queue: queue.SimpleQueue[tuple[Tensors, bool] | RequestError] = queue.SimpleQueue()
        self._timeout = timeout
        self.leaving = False  # Setting this cancels the request.

    def cancelled(self) -> bool:
        return self.leaving

    def send(self, tensors: Tensors, last: bool) -> None:
        self._queue.put((tensors, last))

    def fail(self, error: RequestError) -> None:
        self._queue.put(error)

    def __iter__(self) -> Iterator[Tensors]:
        last = False
        while not last:
            response = self._queue.get(timeout=self._timeout)
            if isinstance(response, RequestError):
                raise response
            tensors, last = response
            yield tensors

    def last(self) -> Any:
        return list(self)[-1]


def _ignore_metric(metric: Metric, value: float, **labels: str) -> None:
    pass


class LocalPipeline:
    def __init__(self, pipeline: PipelineConfig) -> None:
        self.stages: dict[str, _Stage] = {}  # From a stage's second replica on, the key ends in its number.
        self._timeout = pipeline.request_timeout + 1
        self._frontend = Frontend(pipeline, decoupled=True, record=_ignore_metric, coordinator=NoCoordinator())
        plan = plan_pipelines([without_sharing(pipeline)])
        for index, (name, config) in enumerate(pipeline.stages.items()):
            for replica in range(config.num_replicas):
                stage = _Stage(pipeline, name, replica, plan)
                key = f"{name}{replica}" if replica else name
                self.stages[key] = stage
                self._frontend.add_replica(ReplicaId(index, replica), stage)

    def submit(
        self,
        prompt: str,
        images: Sequence[bytes] = (),
        stream: bool = False,
        tensors: Mapping[str, Sequence[object]] | None = None,
        **parameters: Any,
    ) -> Responses:
        """Sends a request. `images` are in base64. `tensors` are further inputs, and an empty one removes an input."""
        inputs: dict[str, Sequence[object]] = {"text_input": [prompt.encode()], "image": images, "stream": [stream]}
        inputs.update({flag: [True] for flag in _FLAGS})
        inputs.update(tensors or {})
        given = {name: values for name, values in inputs.items() if values}
        responses = Responses(self._timeout)
        self._frontend.handle_request(given, json.dumps(parameters), responses)
        return responses

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._frontend.close()
        for stage in self.stages.values():
            stage.engine.stop()
            stage.engine.join()
            stage.executor.close()
