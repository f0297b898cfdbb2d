"""A whole pipeline in this process: the same router, engines and connectors, without Triton."""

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
from omni_backend.pipeline.frontend import Alone, Frontend
from omni_backend.pipeline.replicas import ReplicaId
from omni_backend.pipeline.responses import Tensors
from omni_backend.worker.build import build_stage
from omni_backend.worker.estimate import plan_pipelines
from omni_backend.worker.local_executor import LocalExecutor
from omni_backend.worker.memory_plan import MemoryPlan


class _Stage:
    rests = True

    def __init__(self, pipeline: PipelineConfig, name: str, replica: int, plan: MemoryPlan) -> None:
        self.parts = build_stage(pipeline, name, replica, plan.get(pipeline.stage_model(name, replica), ()))
        self.executor = LocalExecutor(self.parts)
        self.totals: Counter[str] = Counter()
        self.deaths: list[str] = []
        self.engine = Engine(pipeline, name, self.executor, self._record, self.deaths.append)
        self.engine.start()

    def call(self, call: Call) -> Reply:
        replies: queue.SimpleQueue[Reply] = queue.SimpleQueue()
        self.engine.call(call, replies.put)
        return replies.get(timeout=30)

    def expected_back(self) -> bool:
        return False

    def stalled(self, since: float) -> None:
        pass

    def _record(self, metric: Metric, value: float, **labels: str) -> None:
        if metric.kind == "COUNTER":
            self.totals[metric.name] += int(value)


class Responses:
    """One request's responses, as they come."""

    def __init__(self, timeout: float) -> None:
        self._queue: queue.SimpleQueue[tuple[Tensors, bool] | RequestError] = queue.SimpleQueue()
        self._timeout = timeout
        self.leaving = False  # set it to cancel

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


class LocalPipeline:
    def __init__(self, pipeline: PipelineConfig) -> None:
        self.stages: dict[str, _Stage] = {}  # a further replica's name ends in its number
        self._timeout = pipeline.request_timeout + 1
        self._frontend = Frontend(pipeline, True, lambda metric, value, **labels: None, Alone())
        plan = plan_pipelines([pipeline])
        for index, (name, config) in enumerate(pipeline.stages.items()):
            for replica in range(config.num_replicas):
                self.stages[f"{name}{replica or ''}"] = stage = _Stage(pipeline, name, replica, plan)
                self._frontend.add(ReplicaId(index, replica), stage)

    def submit(
        self,
        prompt: str,
        images: Sequence[bytes] = (),
        stream: bool = False,
        tensors: Mapping[str, Sequence[object]] | None = None,
        **parameters: Any,
    ) -> Responses:
        """`images` are in base64. `tensors` are further inputs, and an empty one takes an input away."""
        flags = ("exclude_input_in_output", "return_logprobs", "return_finish_reason", "return_num_output_tokens")
        inputs = {"text_input": [prompt.encode()], "image": images, "stream": [stream]} | {f: [True] for f in flags}
        responses = Responses(self._timeout)
        given = {name: values for name, values in {**inputs, **(tensors or {})}.items() if values}
        self._frontend.take(given, json.dumps(parameters), responses)
        return responses

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._frontend.close()
        for stage in self.stages.values():
            stage.engine.stop()
            stage.engine.join()
            stage.executor.close()
