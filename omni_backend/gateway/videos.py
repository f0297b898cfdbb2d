"""Serves /v1/videos."""

import asyncio
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Query, Request
from pydantic import BaseModel, Field
from starlette.responses import FileResponse, Response

from omni_backend.config.params import MAX_PROMPT_BYTES
from omni_backend.gateway import wire
from omni_backend.gateway.backend import Triton
from omni_backend.gateway.errors import ApiError, bad
from omni_backend.gateway.fields import refused
from omni_backend.gateway.images import SIZE, Reference, parse_size
from omni_backend.gateway.video_files import thumbnail_of
from omni_backend.gateway.video_jobs import REFERENCE, VideoJobs

router = APIRouter()

_MEDIA_TYPES = {"mp4": "video/mp4", "webm": "video/webm", "apng": "image/apng"}


class VideoOptions(BaseModel):
    """Holds the video parameters. Triton's models know them by the same names."""

    height: int | None = None
    width: int | None = None
    seconds: float | None = None
    num_frames: int | None = None
    fps: float | None = None
    negative_prompt: str | None = None
    num_inference_steps: int | None = None
    guidance_scale: float | None = None
    guidance_scale_2: float | None = None
    flow_shift: float | None = None
    step_cache_threshold: float | None = None
    lora_scale: float | None = None
    output_format: Literal["mp4", "webm", "apng"] = "mp4"


class VideoBody(wire.Body, VideoOptions):
    prompt: str = Field(max_length=MAX_PROMPT_BYTES)
    size: str | None = Field(default=None, pattern=SIZE)
    input_reference: Reference | None = None

    UNUSED = {"n": refused("a job makes one video", 1, "1")}


async def _jobs(request: Request) -> VideoJobs:
    return request.app.state.videos


Jobs = Annotated[VideoJobs, Depends(_jobs)]


@router.post("/v1/videos", openapi_extra=wire.form_or_json_schema(VideoBody, VideoBody, optional=[REFERENCE]))
async def create(request: Request, triton: Triton, jobs: Jobs) -> Response:
    body, images = await _read_body(request)
    model = await triton.choose(body.model, "video")
    options = body.parameters(VideoOptions)
    options |= parse_size(body.size, options)
    size = "auto"
    if "width" in options and "height" in options:
        size = f"{options['width']}x{options['height']}"
    video_fields = {
        "model": body.model or model.pipeline,
        "prompt": body.prompt,
        "seconds": f"{body.seconds:g}" if body.seconds else "auto",
        "size": size,
        "output_format": body.output_format,
    }
    job = await jobs.start(model, video_fields, options, input_image=images[0] if images else None)
    return wire.as_json(job.video_object)


async def _read_body(request: Request) -> tuple[VideoBody, list[bytes]]:
    """Returns the body, from a form or from JSON, and a list with its reference image if it has one."""
    if wire.is_form(request):
        body, files = await wire.read_form(request, VideoBody, optional=[REFERENCE])
        return body, files[REFERENCE]
    body = await wire.read_json(request, VideoBody)
    if body.input_reference is None:
        return body, []
    return body, [wire.inline_file(REFERENCE, body.input_reference.image_url)]


@router.get("/v1/videos")
async def listing(
    jobs: Jobs,
    after: str | None = None,
    limit: Annotated[int, Query(ge=0, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
) -> Response:
    found = jobs.after(after, newest_first=order == "desc")
    page = [dict(job.video_object) for job in found[:limit]]
    for video_object in page:
        video_object.pop("outputs", None)  # They may hold large files.
    return wire.as_json(
        {
            "object": "list",
            "data": page,
            "first_id": page[0]["id"] if page else None,
            "last_id": page[-1]["id"] if page else None,
            "has_more": len(found) > limit,
        }
    )


@router.get("/v1/videos/{video_id}")
async def retrieve(video_id: str, jobs: Jobs) -> Response:
    return wire.as_json(jobs.get(video_id).video_object)


@router.delete("/v1/videos/{video_id}")
async def delete(video_id: str, jobs: Jobs) -> Response:
    await jobs.delete(jobs.get(video_id))
    return wire.as_json({"id": video_id, "object": "video.deleted", "deleted": True})


@router.get("/v1/videos/{video_id}/content")
async def content(video_id: str, jobs: Jobs, variant: Literal["video", "thumbnail"] = "video") -> Response:
    job = jobs.get(video_id)
    if job.video_object["error"]:
        message = job.video_object["error"]["message"]
        raise bad("video_id", f"this video has failed: {message}")
    if not job.has_ended:
        raise ApiError(404, "video_id: this video is not ready; wait until its status is completed", "video_id")
    path = jobs.video_path(job)
    if not path.exists():
        raise ApiError(404, "video_id: this video's file has been removed from the gateway's disk", "video_id")
    if variant == "thumbnail":
        return Response(await asyncio.to_thread(thumbnail_of, path), media_type="image/webp")
    suffix = job.video_object["output_format"]
    return FileResponse(path, filename=f"{job.id}.{suffix}", media_type=_MEDIA_TYPES[suffix])
