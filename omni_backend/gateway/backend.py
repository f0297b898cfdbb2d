"""The Triton behind the gateway: which pipelines it has, and calls to them."""

import asyncio
import json
import math
import re
import time
from collections.abc import AsyncGenerator, Collection, Sequence
from contextlib import aclosing, suppress
from enum import Enum
from typing import Annotated, Any, NamedTuple

import aiohttp
import tritonclient.grpc.aio as triton_grpc
from fastapi import Depends
from starlette.requests import HTTPConnection
from tritonclient.utils import InferenceServerException

from omni_backend.config.roles import Role
from omni_backend.errors import shown, split_warning, warnings_so_far
from omni_backend.gateway.context import CALL
from omni_backend.gateway.errors import ApiError, api_field, bad, from_triton, key_refused_by_triton
from omni_client import AsyncClient, OmniError, Result
from omni_client._wire import CHANNEL_OPTIONS, key_headers, translated

ASK_SECONDS = 5.0
FRESH_SECONDS = 1.0  # for which a name that was not found is not looked for again
RESTART_SECONDS = 120.0  # for which requests wait for a Triton that has gone away
LONGEST = 86_410.0  # the server has a deadline for each request, and this is beyond any
_KINDS = {"video_output": "video", "image_output": "image", "audio_output": "speech", "text_output": "text"}
KINDS = tuple(reversed(_KINDS.values()))

Events = AsyncGenerator[Result, None]


class Task(Enum):
    """What a route may need of a pipeline, beyond its kind. Each value completes "it cannot" in a message."""

    ANSWER = "answer a prompt"
    TRANSCRIBE = "transcribe"
    SPEAK = "speak"


_TASK_OF_ROLE = {Role.TRANSCRIBE.value: Task.TRANSCRIBE, Role.SPEAK.value: Task.SPEAK, Role.VOCODE.value: Task.SPEAK}


class Model(NamedTuple):
    """What one of the names in /v1/models stands for."""

    pipeline: str
    kind: str
    adapter: str | None = None
    tasks: frozenset[Task] = frozenset(Task)  # all, until the pipeline has described itself


class Backend:
    def __init__(
        self, url: str, metrics_url: str | None, aliases: Sequence[tuple[str, str]], api_key: str | None = None
    ) -> None:
        """Must be made inside the event loop."""
        self._client = AsyncClient(url, timeout=LONGEST, api_key=api_key)
        self._call_options = {"client_timeout": ASK_SECONDS, "headers": key_headers(api_key, "grpc")}
        self._address = url.removeprefix("grpc://").rstrip("/")
        self._triton = triton_grpc.InferenceServerClient(self._address, channel_args=CHANNEL_OPTIONS)
        self._http = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(ASK_SECONDS))
        self._metrics_url = metrics_url
        self._aliases = aliases
        self._models: list[tuple[str, Model]] = []
        self._descriptions: dict[str, dict[str, Any]] = {}
        self._asked_at = -FRESH_SECONDS
        self._asking: asyncio.Task[list[tuple[str, Model]]] | None = None
        self._down_since = math.inf

    async def close(self) -> None:
        for each in (self._client, self._triton, self._http):
            await each.close()

    async def models(self) -> list[tuple[str, Model]]:
        """With their names: the pipelines, then their further names, and then their adapters."""
        if time.monotonic() - self._asked_at < FRESH_SECONDS:
            return self._models
        # Requests that arrive meanwhile share this one's question, or a burst would ask Triton thousands of times.
        if self._asking is None or self._asking.done():
            self._asking = asyncio.create_task(self._ask_for_models())
        return await asyncio.shield(self._asking)

    async def _ask_for_models(self) -> list[tuple[str, Model]]:
        pipelines = await self._pipelines()
        await asyncio.gather(*(self._describe(each.pipeline) for each in pipelines))
        models = self._named(pipelines)
        if asyncio.current_task() is self._asking:  # else they have changed since it asked
            self._models = models
            self._asked_at = time.monotonic()
        return models

    def _named(self, pipelines: Sequence[Model]) -> list[tuple[str, Model]]:
        own_names = []
        further_names = []
        adapters = []
        for model in pipelines:
            facts = self._descriptions.get(model.pipeline, {})
            if "roles" in facts:
                tasks = frozenset(_TASK_OF_ROLE.get(role, Task.ANSWER) for role in facts["roles"])
                model = model._replace(tasks=tasks)
            own_names.append((model.pipeline, model))
            further_names += [(name, model) for name in facts.get("served_model_name", ())]
            adapters += [(name, model._replace(adapter=name)) for name in facts.get("adapters", ())]
        return own_names + further_names + adapters

    def forget_models(self) -> None:
        self._asked_at = -math.inf
        self._asking = None

    def loads_adapters(self, model: Model) -> bool:
        return bool(self._descriptions.get(model.pipeline, {}).get("loads_adapters"))

    async def _pipelines(self) -> list[Model]:
        """From the statistics, since the repository's index may be closed to clients."""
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
                kind = next(kind for output, kind in _KINDS.items() if output in tensors)
                found.append(Model(model.name.removesuffix("_stream"), kind))
        return found

    async def _describe(self, pipeline: str) -> None:
        """One that does not answer keeps the names that it had."""
        with suppress(OmniError, TimeoutError):
            async with asyncio.timeout(ASK_SECONDS), aclosing(self._client.stream(pipeline, describe=True)) as events:
                async for event in events:
                    self._descriptions[pipeline] = event.stats or {}

    async def choose(self, name: str | None, *kinds: str, tasks: Collection[Task] = ()) -> Model:
        """Finds the model that a request means, among those that can do its tasks. The earlier kind wins."""
        known = await self._known_models(name)
        aliased = [pipeline for alias, pipeline in self._aliases if alias == name]
        named = [each for own, each in known if name in (own, None)] or [each for own, each in known if own in aliased]
        of_a_kind = [each for kind in kinds for each in named if each.kind == kind]
        for model in of_a_kind:
            if model.tasks.issuperset(tasks):
                return model
        work = " and ".join(task.value for task in tasks)
        if name is None:
            wanted = f"that can {work}" if of_a_kind else f"of the kind {kinds[0]}"
        elif of_a_kind:
            raise bad("model", f"{shown(name)} cannot {work}")
        elif named:
            raise bad("model", f"{shown(name)} is of the kind {named[0].kind}, and this route needs {kinds[0]}")
        else:
            wanted = f"named {shown(name)}"
        names = ", ".join(dict(known))
        raise ApiError(404, f"model: there is none {wanted}; there are {names}", "model", "model_not_found")

    async def _known_models(self, name: str | None) -> list[tuple[str, Model]]:
        """Asks Triton only if the name could have changed its meaning, as an adapter's can."""
        if any(name == own and not each.adapter for own, each in self._models):
            return self._models
        try:
            return await self.models()
        except ApiError:
            if not self._models:
                raise
            return self._models  # Triton may be restarting

    async def events(self, model: Model, prompt: Any, prompt_field: str, **parameters: Any) -> Events:
        """Always from the decoupled model, because only there does Triton notice a cancel."""
        given = {name: value for name, value in parameters.items() if value is not None} | CALL.get({})
        if model.adapter and given.setdefault("lora", model.adapter) != model.adapter:
            raise bad("lora", "differs from the adapter that model names")
        try:
            async with aclosing(self._across_restarts(f"{model.pipeline}_stream", prompt, given)) as events:
                async for event in events:
                    if event.stats is not None and (warnings := _all_warnings(event.stats, prompt_field)):
                        event.stats["warnings"] = warnings
                    yield event
        except OmniError as error:
            if "timeout" in given and error.code == "UNAVAILABLE" and str(error).startswith("timeout: "):
                raise ApiError(408, str(error), "timeout") from None  # the client's own limit, not a fault
            raise from_triton(error, prompt_field) from None
        except UnicodeEncodeError:
            raise bad(prompt_field, "is not valid Unicode") from None

    async def _across_restarts(self, model: str, prompt: Any, parameters: dict[str, Any]) -> Events:
        """A request that has had nothing yet is sent again once Triton is back. Only once: it may be the cause."""
        may_repeat = "health_check" not in parameters
        deadline = time.monotonic() + parameters.get("timeout", math.inf)
        while True:
            try:
                async with aclosing(self._client.stream(model, prompt, **parameters)) as events:
                    async for event in events:
                        may_repeat = False
                        self._down_since = math.inf
                        yield event
                return
            except OmniError as error:
                refused = error.code in ("INVALID_ARG", "UNAUTHENTICATED")
                refused = refused or str(error).startswith(("the queue is full", "timeout: "))
                if refused or not (may_repeat and await self._came_back(deadline)):
                    raise
            may_repeat = False
            if "timeout" in parameters:
                parameters = parameters | {"timeout": max(deadline - time.monotonic(), 0.01)}

    async def _came_back(self, deadline: float) -> bool:
        """False if Triton was not away, or stays away."""
        was_away = False
        while not await self._is_live():
            was_away = True
            self._down_since = min(self._down_since, time.monotonic())
            if time.monotonic() > min(deadline, self._down_since + RESTART_SECONDS):
                return False
            await asyncio.sleep(FRESH_SECONDS / 2)
        self._down_since = math.inf
        return was_away

    async def _is_live(self) -> bool:
        try:
            return await self._triton.is_server_live(**self._call_options)
        except InferenceServerException:
            return False

    async def answer(self, model: Model, prompt: Any, prompt_field: str, **parameters: Any) -> Result:
        (result,) = [event async for event in self.events(model, prompt, prompt_field, stream=False, **parameters)]
        return result

    async def check(self) -> None:
        """Raises unless every pipeline and all its stages answer."""
        await self.models()  # so that they are known, should Triton go away before the first request
        if not (pipelines := await self._pipelines()):
            raise ApiError(503, "Triton serves no pipeline")
        for pipeline in pipelines:
            async with aclosing(self.events(pipeline, "", "", health_check=True)) as events:
                await anext(events)

    async def pools(self) -> list[dict[str, Any]]:
        if self._metrics_url is None:
            raise ApiError(404, "this gateway was started without --metrics-url")
        try:
            async with self._http.get(self._metrics_url, raise_for_status=True) as response:
                text = await response.text()
        except (aiohttp.ClientError, TimeoutError):
            raise ApiError(503, "Triton's metrics cannot be reached") from None
        pools: dict[tuple[str, ...], dict[str, int]] = {}
        for labels, value in re.findall(r"^omni_kv_pages\{(.*)\} (\S+)$", text, re.M):
            found = json.loads("{" + re.sub(r'(\w+)=(?=")', r'"\1":', labels) + "}")
            pages = pools.setdefault((found["pipeline"], found["stage"]), {})
            pages[found["state"]] = pages.get(found["state"], 0) + int(float(value))  # over the replicas
        return [{"pipeline": key[0], "stage": key[1], "pages": pages} for key, pages in sorted(pools.items())]


def _all_warnings(stats: dict[str, Any], prompt_field: str) -> list[str]:
    theirs = (split_warning(warning) for warning in stats.get("warnings", ()))
    return [*warnings_so_far(), *(f"{api_field(field, prompt_field)}: {cause}" for field, cause in theirs)]


async def _backend(connection: HTTPConnection) -> Backend:
    return connection.app.state.backend


Triton = Annotated[Backend, Depends(_backend)]
