"""The Triton behind the gateway: which pipelines it has, and calls to them."""

import asyncio
import json
import math
import re
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Annotated, Any

import aiohttp
import tritonclient.grpc.aio as triton_grpc
from fastapi import Depends
from starlette.requests import HTTPConnection
from tritonclient.utils import InferenceServerException

from omni_backend.errors import shown
from omni_backend.gateway.errors import ApiError, bad, from_triton
from omni_backend.gateway.middleware import CALL
from omni_client import AsyncClient, OmniError, Result
from omni_client._wire import CHANNEL_OPTIONS

ASK_SECONDS = 5.0
FRESH_SECONDS = 1.0  # for which a name that was not found is not looked for again
RESTART_SECONDS = 120.0  # for which requests wait for a Triton that has gone away
LONGEST = 86_410.0  # the server has a deadline for each request, and this is beyond any
_KINDS = {"image_output": "image", "audio_output": "speech", "text_output": "text"}

Events = AsyncGenerator[Result, None]


class Backend:
    def __init__(self, url: str, metrics_url: str | None, aliases: Sequence[tuple[str, str]]) -> None:
        """Must be made inside the event loop."""
        self._client = AsyncClient(url, timeout=LONGEST)
        self._address = url.removeprefix("grpc://").rstrip("/")
        self._triton = triton_grpc.InferenceServerClient(self._address, channel_args=CHANNEL_OPTIONS)
        self._http = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(ASK_SECONDS))
        self._metrics_url = metrics_url
        self._aliases = aliases
        self._kinds: dict[str, str] = {}
        self._asked_at = -FRESH_SECONDS
        self._down_since = math.inf

    async def close(self) -> None:
        for each in (self._client, self._triton, self._http):
            await each.close()

    async def pipelines(self) -> dict[str, str]:
        """Each one's kind, by its name. From the statistics, since the repository's index may be closed to clients."""
        if time.monotonic() - self._asked_at >= FRESH_SECONDS:
            kinds, options = {}, {"client_timeout": ASK_SECONDS}
            try:
                loaded = (await self._triton.get_inference_statistics(**options)).model_stats
                for name in sorted({model.name for model in loaded if model.name.endswith("_stream")}):
                    model = await self._triton.get_model_metadata(name, **options)
                    tensors = {tensor.name for tensor in (*model.inputs, *model.outputs)}
                    if {"health_check", "stats"} <= tensors:
                        kinds[name.removesuffix("_stream")] = next(_KINDS[key] for key in _KINDS if key in tensors)
            except InferenceServerException as error:
                raise ApiError(503, f"Triton cannot be reached: {error.message()}") from None
            self._kinds, self._asked_at = kinds, time.monotonic()
        return self._kinds

    async def choose(self, model: str | None, *kinds: str) -> tuple[str, str]:
        """The pipeline that a request means, and its kind. Where several could serve, the earlier kind wins."""
        try:
            known = self._kinds if model in self._kinds else await self.pipelines()
        except ApiError:
            if not (known := self._kinds):  # else Triton may be restarting
                raise
        aliased = [name for alias, name in self._aliases if alias == model and name in known]
        names = list(known) if model is None else [model] if model in known else aliased
        if fitting := [(name, kind) for kind in kinds for name in names if known[name] == kind]:
            return fitting[0]
        if model is not None and names:
            raise bad("model", f"{shown(model)} is of the kind {known[names[0]]}, and this route needs {kinds[0]}")
        wanted = f"of the kind {kinds[0]}" if model is None else f"named {shown(model)}"
        raise ApiError(404, f"model: there is none {wanted}; there are {', '.join(known)}", "model", "model_not_found")

    async def events(self, model: str, prompt: Any, prompt_field: str, **parameters: Any) -> Events:
        """Always from the decoupled model, because only there does Triton notice a cancel."""
        given = {name: value for name, value in parameters.items() if value is not None} | CALL.get({})
        try:
            async with aclosing(self._across_restarts(f"{model}_stream", prompt, given)) as events:
                async for event in events:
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
                        may_repeat, self._down_since = False, math.inf
                        yield event
                return
            except OmniError as error:
                refused = error.code == "INVALID_ARG" or str(error).startswith(("the queue is full", "timeout: "))
                if refused or not (may_repeat and await self._came_back(deadline)):
                    raise
            may_repeat = False
            if "timeout" in parameters:
                parameters = parameters | {"timeout": max(deadline - time.monotonic(), 0.01)}

    async def _came_back(self, deadline: float) -> bool:
        """False if Triton was not away, or stays away."""
        was_away = False
        while not await self._is_live():
            was_away, self._down_since = True, min(self._down_since, time.monotonic())
            if time.monotonic() > min(deadline, self._down_since + RESTART_SECONDS):
                return False
            await asyncio.sleep(FRESH_SECONDS / 2)
        self._down_since = math.inf
        return was_away

    async def _is_live(self) -> bool:
        try:
            return await self._triton.is_server_live(client_timeout=ASK_SECONDS)
        except InferenceServerException:
            return False

    async def answer(self, model: str, prompt: Any, prompt_field: str, **parameters: Any) -> Result:
        (result,) = [event async for event in self.events(model, prompt, prompt_field, stream=False, **parameters)]
        return result

    async def check(self) -> None:
        """Raises unless every pipeline and all its stages answer."""
        if not (names := await self.pipelines()):
            raise ApiError(503, "Triton serves no pipeline")
        for name in names:
            async with aclosing(self.events(name, "", "", health_check=True)) as events:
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


async def _backend(connection: HTTPConnection) -> Backend:
    return connection.app.state.backend


Triton = Annotated[Backend, Depends(_backend)]
