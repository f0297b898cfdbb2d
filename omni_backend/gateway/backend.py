"""Connects the gateway to its Triton: finds the pipelines that Triton serves, and sends requests to them."""

import asyncio
import math
import time
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, Collection, Sequence
from contextlib import aclosing, suppress
from enum import Enum
from typing import Annotated, Any, NamedTuple

import aiohttp
import tritonclient.grpc.aio as triton_grpc
from fastapi import Depends
from prometheus_client.parser import text_string_to_metric_families
from starlette.requests import HTTPConnection
from tritonclient.utils import InferenceServerException

from omni_backend import metrics
from omni_backend.config.outputs import KIND_OF_OUTPUT
from omni_backend.config.params import MAX_TIMEOUT
from omni_backend.config.roles import Role, only_speaks, only_transcribes
from omni_backend.errors import Reason, shown, split_warning, warnings_so_far
from omni_backend.gateway.context import CALL
from omni_backend.gateway.errors import ApiError, api_field, bad, from_triton, key_refused_by_triton
from omni_client import AsyncClient, OmniError, Result
from omni_client._wire import CHANNEL_OPTIONS, key_headers, translated

METADATA_TIMEOUT_SECONDS = 5.0  # the timeout for metadata, descriptions and metrics
MODEL_CACHE_SECONDS = 1.0  # The list of models is cached for this long.
RESTART_SECONDS = 120.0  # Requests wait this long for a Triton that has gone away.
LIVENESS_POLL_SECONDS = 0.5
MIN_TIMEOUT_SECONDS = 0.01
CLIENT_TIMEOUT_SECONDS = MAX_TIMEOUT + 10.0  # The server enforces each request's deadline, so the client's is later.
KINDS = tuple(reversed(KIND_OF_OUTPUT.values()))

Events = AsyncGenerator[Result, None]


class Task(Enum):
    """Lists what a route may need of a pipeline, beyond its kind. The values appear in errors: "MODEL cannot speak"."""

    ANSWER = "answer a prompt"
    TRANSCRIBE = "transcribe"
    SPEAK = "speak"


class Model(NamedTuple):
    """Says what one of the names in /v1/models stands for."""

    pipeline: str
    kind: str
    adapter: str | None = None
    tasks: frozenset[Task] = frozenset(Task)  # All are assumed until the pipeline has described itself.
    inputs: frozenset[str] = frozenset()  # the names of the request's inputs that its stages take
    roles: frozenset[Role] = frozenset()

    def has_role(self, *roles: Role) -> bool:
        return not self.roles.isdisjoint(roles)


def _described(model: Model, description: dict[str, Any]) -> Model:
    """Adds what a pipeline's description says."""
    roles = frozenset(map(Role, description["roles"]))
    tasks = set()
    if Role.TRANSCRIBE in roles:
        tasks.add(Task.TRANSCRIBE)
    if "audio_output" in description["main_outputs"]:
        tasks.add(Task.SPEAK)
    if not (only_transcribes(roles) or only_speaks(roles)):
        tasks.add(Task.ANSWER)
    return model._replace(tasks=frozenset(tasks), inputs=frozenset(description["inputs"]), roles=roles)


class Backend:
    def __init__(
        self, url: str, metrics_url: str | None, aliases: Sequence[tuple[str, str]], api_key: str | None = None
    ) -> None:
        """Opens the connections. It must be called inside the event loop."""
        self._client = AsyncClient(url, timeout=CLIENT_TIMEOUT_SECONDS, api_key=api_key, retry=False)
        self._call_options = {"client_timeout": METADATA_TIMEOUT_SECONDS, "headers": key_headers(api_key, "grpc")}
        self._address = url.removeprefix("grpc://").rstrip("/")
        self._triton = triton_grpc.InferenceServerClient(self._address, channel_args=CHANNEL_OPTIONS)
        self._http = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(METADATA_TIMEOUT_SECONDS))
        self._metrics_url = metrics_url
        self._aliases = aliases
        self._models: list[tuple[str, Model]] = []
        self._descriptions: dict[str, dict[str, Any]] = {}
        self._fetched_at = -MODEL_CACHE_SECONDS
        self._fetch_task: asyncio.Task[list[tuple[str, Model]]] | None = None
        self._down_since = math.inf

    async def close(self) -> None:
        await self._client.close()
        await self._triton.close()
        await self._http.close()

    async def models(self) -> list[tuple[str, Model]]:
        """Returns each model with its name: first the pipelines, then their served model names, then their adapters."""
        if time.monotonic() - self._fetched_at < MODEL_CACHE_SECONDS:
            return self._models
        # Concurrent requests share one task. Otherwise a burst of requests would ask Triton thousands of times.
        if self._fetch_task is None or self._fetch_task.done():
            self._fetch_task = asyncio.create_task(self._fetch_models())
        return await asyncio.shield(self._fetch_task)

    async def _fetch_models(self) -> list[tuple[str, Model]]:
        pipelines = await self._pipelines()
        descriptions = [self._describe(model.pipeline) for model in pipelines]
        await asyncio.gather(*descriptions)
        models = self._with_names(pipelines)
        if asyncio.current_task() is self._fetch_task:  # Otherwise `forget_models` was called meanwhile.
            self._models = models
            self._fetched_at = time.monotonic()
        return models

    def _with_names(self, pipelines: Sequence[Model]) -> list[tuple[str, Model]]:
        pipeline_names = []
        served_names = []
        adapters = []
        for model in pipelines:
            description = self._descriptions.get(model.pipeline, {})
            if "roles" in description:
                model = _described(model, description)
            pipeline_names.append((model.pipeline, model))
            served_names += [(name, model) for name in description.get("served_model_name", ())]
            adapters += [(name, model._replace(adapter=name)) for name in description.get("adapters", ())]
        return pipeline_names + served_names + adapters

    def forget_models(self) -> None:
        """Empties the cache of models, after an adapter was loaded or unloaded."""
        self._fetched_at = -math.inf
        self._fetch_task = None

    def loads_adapters(self, model: Model) -> bool:
        return bool(self._descriptions.get(model.pipeline, {}).get("loads_adapters"))

    async def _pipelines(self) -> list[Model]:
        """Finds the pipelines in Triton's statistics, since the repository's index may be closed to clients."""
        try:
            with translated(OSError):
                statistics = await self._triton.get_inference_statistics(**self._call_options)
                names = sorted({model.name for model in statistics.model_stats if model.name.endswith("_stream")})
                streams = [await self._triton.get_model_metadata(name, **self._call_options) for name in names]
        except OmniError as error:
            if error.code == "UNAUTHENTICATED":
                raise key_refused_by_triton() from None
            raise ApiError(503, f"Triton cannot be reached: {error}") from None
        found = []
        for model in streams:
            tensors = {tensor.name for tensor in (*model.inputs, *model.outputs)}
            if {"health_check", "stats"} <= tensors:
                kind = next(kind for output, kind in KIND_OF_OUTPUT.items() if output in tensors)
                found.append(Model(model.name.removesuffix("_stream"), kind))
        return found

    async def _describe(self, pipeline: str) -> None:
        """Fetches a pipeline's description. If the pipeline does not answer, its previous description is kept."""
        with suppress(OmniError, TimeoutError):
            async with (
                asyncio.timeout(METADATA_TIMEOUT_SECONDS),
                aclosing(self._client.stream(pipeline, describe=True)) as events,
            ):
                async for event in events:
                    self._descriptions[pipeline] = event.stats or {}

    async def choose(self, name: str | None, *kinds: str, tasks: Collection[Task] = ()) -> Model:
        """Finds the model with this name, or any model if `name` is None, that has one of `kinds` and can do `tasks`.

        If several match, the one whose kind comes first in `kinds` is chosen.
        """
        known = await self._known_models(name)
        aliased = [pipeline for alias, pipeline in self._aliases if alias == name]
        named = [model for model_name, model in known if name is None or model_name == name]
        if not named:
            named = [model for model_name, model in known if model_name in aliased]
        right_kind = [model for kind in kinds for model in named if model.kind == kind]
        for model in right_kind:
            if model.tasks.issuperset(tasks):
                return model
        work = " and ".join(task.value for task in tasks)
        if name is None:
            wanted = f"that can {work}" if right_kind else f"of the kind {kinds[0]}"
        elif right_kind:
            raise bad("model", f"{shown(name)} cannot {work}")
        elif named:
            raise bad("model", f"{shown(name)} is of the kind {named[0].kind}, and this route needs {kinds[0]}")
        else:
            wanted = f"named {shown(name)}"
        names = ", ".join(dict(known))
        raise ApiError(404, f"model: there is none {wanted}; there are {names}", param="model", code="model_not_found")

    async def _known_models(self, name: str | None) -> list[tuple[str, Model]]:
        """Returns the models.

        A known pipeline's name needs no call to Triton. Any other name does, since adapters are loaded and unloaded at
        run time.
        """
        if any(name == model_name and not model.adapter for model_name, model in self._models):
            return self._models
        try:
            return await self.models()
        except ApiError:
            if not self._models:
                raise
            return self._models  # Triton may be restarting.

    async def events(self, model: Model, prompt: Any, prompt_field: str, **parameters: Any) -> Events:
        """Sends a request, and yields its responses. `prompt_field` is the route's name for the prompt.

        It always calls the decoupled model, because only there does Triton notice a cancellation.
        """
        given = {name: value for name, value in parameters.items() if value is not None} | CALL.get({})
        if "outputs" in given:
            given["outputs"] = [*self._main_outputs(model, given), *given["outputs"]]
        if model.adapter and given.setdefault("lora", model.adapter) != model.adapter:
            raise bad("lora", "differs from the adapter that model names")
        try:
            async with aclosing(self._stream_with_retry(f"{model.pipeline}_stream", prompt, given)) as events:
                async for event in events:
                    if event.stats is not None:
                        _merge_warnings(event.stats, prompt_field)
                    yield event
        except OmniError as error:
            if "timeout" in given and error.reason == Reason.TIMEOUT.value:
                raise ApiError(408, str(error), param="timeout") from None  # The client set this timeout itself.
            raise from_triton(error, prompt_field) from None
        except UnicodeEncodeError:
            raise bad(prompt_field, "is not valid Unicode") from None

    def _main_outputs(self, model: Model, parameters: dict[str, Any]) -> list[str]:
        """Returns the outputs that a route needs for its own result. A request chooses only among the others."""
        if parameters.get("verbatim"):
            return ["audio_output"]
        if parameters.get("transcribe"):
            return ["transcript"]
        return self._descriptions.get(model.pipeline, {}).get("main_outputs", [])

    async def _stream_with_retry(self, model: str, prompt: Any, parameters: dict[str, Any]) -> Events:
        """Streams a request, and sends it again if Triton restarts before the first response.

        It is sent again only once, because the request itself may be what crashed Triton.
        """
        may_retry = "health_check" not in parameters
        deadline = time.monotonic() + parameters.get("timeout", math.inf)
        while True:
            try:
                async with aclosing(self._client.stream(model, prompt, **parameters)) as events:
                    async for event in events:
                        may_retry = False
                        self._down_since = math.inf
                        yield event
                return
            except OmniError as error:
                # An error with a `reason` comes from a running pipeline, so Triton has not restarted.
                refused = error.code in ("INVALID_ARG", "UNAUTHENTICATED") or error.reason is not None
                if refused or not (may_retry and await self._wait_for_restart(deadline)):
                    raise
            may_retry = False
            if "timeout" in parameters:
                parameters = parameters | {"timeout": max(deadline - time.monotonic(), MIN_TIMEOUT_SECONDS)}

    async def _wait_for_restart(self, deadline: float) -> bool:
        """Waits until Triton is live. Returns False if it was live all along, or does not come back in time."""
        was_away = False
        while not await self._is_live():
            was_away = True
            self._down_since = min(self._down_since, time.monotonic())
            if time.monotonic() > min(deadline, self._down_since + RESTART_SECONDS):
                return False
            await asyncio.sleep(LIVENESS_POLL_SECONDS)
        self._down_since = math.inf
        return was_away

    async def _is_live(self) -> bool:
        try:
            return await self._triton.is_server_live(**self._call_options)
        except InferenceServerException:
            return False

    async def answer(self, model: Model, prompt: Any, prompt_field: str, **parameters: Any) -> Result:
        """Sends a request without streaming, and returns its one response."""
        (result,) = [event async for event in self.events(model, prompt, prompt_field, stream=False, **parameters)]
        return result

    async def check(self) -> None:
        """Raises unless every pipeline and all its stages answer."""
        await self.models()  # The models are then known even if Triton goes away before the first request.
        pipelines = await self._pipelines()
        if not pipelines:
            raise ApiError(503, "Triton serves no pipeline")
        for pipeline in pipelines:
            async with aclosing(self.events(pipeline, prompt="", prompt_field="", health_check=True)) as events:
                await anext(events)

    async def pools(self) -> list[dict[str, Any]]:
        """Returns each stage's KV pages by state, summed over its replicas."""
        if self._metrics_url is None:
            raise ApiError(404, "this gateway was started without --metrics-url")
        try:
            async with self._http.get(self._metrics_url, raise_for_status=True) as response:
                text = await response.text()
        except (aiohttp.ClientError, TimeoutError):
            raise ApiError(503, "Triton's metrics cannot be reached") from None
        # The parser is slow, and runs on the event loop. So it gets only the lines of the one metric.
        lines = [line for line in text.splitlines() if line.startswith(metrics.PAGES.name + "{")]
        pools: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        for family in text_string_to_metric_families("\n".join(lines)):
            for sample in family.samples:
                pages = pools[sample.labels["pipeline"], sample.labels["stage"]]
                pages[sample.labels["state"]] += int(sample.value)
        return [
            {"pipeline": pipeline, "stage": stage, "pages": dict(pages)}
            for (pipeline, stage), pages in sorted(pools.items())
        ]


def _merge_warnings(stats: dict[str, Any], prompt_field: str) -> None:
    """Adds the gateway's own warnings to the pipeline's, and gives the pipeline's fields the route's names."""
    warnings = warnings_so_far()
    for warning in stats.get("warnings", ()):
        field, cause = split_warning(warning)
        warnings.append(f"{api_field(field, prompt_field)}: {cause}")
    if warnings:
        stats["warnings"] = warnings


async def _backend(connection: HTTPConnection) -> Backend:
    return connection.app.state.backend


Triton = Annotated[Backend, Depends(_backend)]
