"""Builds the gateway's FastAPI application, and serves it with uvicorn."""

import gc
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from importlib.resources import files
from pathlib import PurePath

import prometheus_client
import uvicorn
from fastapi import APIRouter, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.routing import BaseRoute
from starlette.types import ASGIApp

from omni_backend.gateway import (
    adapters,
    audio,
    capabilities,
    chat,
    completions,
    embeddings,
    images,
    rerank,
    responses,
    speech_stream,
    tokens,
    transcriptions,
    videos,
    voices,
    wire,
)
from omni_backend.gateway.admission import Admission
from omni_backend.gateway.backend import KINDS, Backend, Model, Triton
from omni_backend.gateway.connections import Connection, Server
from omni_backend.gateway.errors import ApiError, from_validation
from omni_backend.gateway.middleware import METRICS, RequestGuard
from omni_backend.gateway.realtime import session
from omni_backend.gateway.video_jobs import VideoJobs
from omni_backend.gateway.video_store import video_folder
from omni_backend.host.network import allow_many_connections

DRAIN_SECONDS = 10
KEEP_ALIVE_SECONDS = 75
# A WebSocket's pong arrives behind the messages that its session has not read yet, which may be minutes of audio.
PONG_SECONDS = 600.0
_STARTED = int(time.time())
_PAGE_POLICY = (
    "default-src 'self'; img-src 'self' data: blob:; media-src data: blob:; frame-ancestors 'none'; base-uri 'none'"
)
_PAGE_FILES = {f"/{file.name}": file for file in files(__package__).joinpath("playground").iterdir()}
_PAGE_FILES["/"] = _PAGE_FILES["/index.html"]
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_ROUTE_MODULES = (
    completions,
    chat,
    responses,
    tokens,
    embeddings,
    rerank,
    images,
    videos,
    audio,
    speech_stream,
    voices,
    transcriptions,
    adapters,
    session,
    capabilities,
)

router = APIRouter()


@dataclass(frozen=True)
class GatewayOptions:
    url: str
    max_body: int
    metrics_url: str | None = None
    api_key: str | None = None
    aliases: Sequence[tuple[str, str]] = ()  # pairs of an alias and the pipeline that it stands for


def _model_object(name: str, model: Model) -> dict[str, object]:
    """Returns OpenAI's model object, with the pipeline's kind and, for an adapter, its parent."""
    result = {"id": name, "object": "model", "created": _STARTED, "owned_by": "omni-backend", "kind": model.kind}
    if model.adapter:
        result["parent"] = model.pipeline
    return result


@router.get("/v1/models")
async def models(triton: Triton) -> Response:
    known: dict[str, Model] = {}
    for name, model in await triton.models():
        known.setdefault(name, model)
    data = [_model_object(name, model) for name, model in known.items()]
    return wire.as_json({"object": "list", "data": data})


@router.get("/v1/models/{model:path}")
async def one_model(model: str, triton: Triton) -> Response:
    found = await triton.choose(model, *KINDS)
    listed_names = dict(await triton.models())
    name = model if model in listed_names else found.pipeline  # an alias is not listed
    return wire.as_json(_model_object(name, found))


@router.get("/health")
async def health(triton: Triton) -> Response:
    await triton.check()
    return wire.as_json({"status": "healthy"})


@router.get("/health/live")
async def live() -> Response:
    """Reports that the gateway is alive, without asking Triton, which may be restarting."""
    return wire.as_json({"status": "live"})


@router.get("/metrics", include_in_schema=False)
async def metrics() -> Response:
    return Response(prometheus_client.generate_latest(METRICS), media_type="text/plain; version=0.0.4")


@router.get("/pools", include_in_schema=False)
async def pools(triton: Triton) -> Response:
    return wire.as_json(await triton.pools())


async def _page(request: Request) -> Response:
    file = _PAGE_FILES[request.scope["route"].path]
    media_type = _MEDIA_TYPES.get(PurePath(file.name).suffix)
    return Response(file.read_bytes(), headers={"Content-Security-Policy": _PAGE_POLICY}, media_type=media_type)


for _path in _PAGE_FILES:
    router.add_api_route(_path, _page, include_in_schema=False)


async def _error_response(request: Request, error: Exception) -> Response:
    """Turns any exception from a route into OpenAI's error body."""
    if isinstance(error, RequestValidationError):
        error = from_validation(error.errors())
    if isinstance(error, HTTPException):
        response = ApiError(error.status_code, error.detail).response()
        response.headers.update(error.headers or {})
        return response
    if not isinstance(error, ApiError):
        error = ApiError(500, "the gateway failed; its log has more")
    return error.response()


def make_app(options: GatewayOptions, address: str = "") -> RequestGuard:
    """Makes the application. `address` is where it listens, which also names its folder of video jobs."""

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        app.state.backend = Backend(options.url, options.metrics_url, options.aliases, options.api_key)
        app.state.videos = VideoJobs(app.state.backend, video_folder(address))
        yield
        await app.state.videos.close()
        await app.state.backend.close()

    # FastAPI's documentation pages are off, because they load their scripts from another site.
    app = FastAPI(
        title="omni-backend", version=version("omni-backend"), lifespan=lifespan, docs_url=None, redoc_url=None
    )
    routers = [router] + [module.router for module in _ROUTE_MODULES]
    routes: list[BaseRoute] = []
    for each in routers:
        app.include_router(each)
        routes += each.routes
    for error_type in (ApiError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(error_type, _error_response)
    return RequestGuard(app, api_key=options.api_key, max_body=options.max_body, routes=routes)


def serve(options: GatewayOptions, host: str, port: int) -> None:
    prometheus_client.disable_created_metrics()
    allow_many_connections()
    app = Admission(make_app(options, address=f"{host}-{port}"))
    # Each full garbage collection would otherwise walk the libraries' objects, and pause every stream meanwhile.
    gc.freeze()
    with suppress(KeyboardInterrupt):  # uvicorn raises it again once it has shut down
        Server(server_config(app, host, port, options.max_body)).run()


def server_config(app: ASGIApp, host: str, port: int, max_body: int) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        host=host,
        port=port,
        http=Connection,
        log_config=None,  # keeps our own log handler, which never blocks
        log_level="warning",
        access_log=False,
        timeout_graceful_shutdown=DRAIN_SECONDS,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        ws_max_size=max_body,
        ws_per_message_deflate=False,
        ws_ping_timeout=PONG_SECONDS,
    )
