"""Serves /v1/images/generations and /v1/images/edits."""

import io
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from itertools import count
from typing import Any, Literal

from fastapi import APIRouter, Request
from PIL import Image
from pydantic import BaseModel, Field
from starlette.responses import Response

from omni_backend.gateway import wire
from omni_backend.gateway.backend import Backend, Events, Triton
from omni_backend.gateway.errors import bad
from omni_backend.gateway.fields import FailFastList, Json, StrictModel, no_effect, refused
from omni_backend.gateway.further_outputs import outputs_field

router = APIRouter()

SIZE = r"^(auto|[0-9]{1,5}[xX][0-9]{1,5})$"


class ImageOptions(BaseModel):
    """Holds the diffusion parameters. Triton's models know them by the same names."""

    n: int | None = None
    height: int | None = None
    width: int | None = None
    negative_prompt: str | None = None
    num_inference_steps: int | None = None
    guidance_scale: float | None = None
    img_guidance_scale: float | None = None
    true_cfg_scale: float | None = None
    strength: float | None = None
    lora_scale: float | None = None
    max_input_image_size: int | None = None
    step_cache_threshold: float | None = None
    flow_shift: float | None = None
    think: bool | None = None
    recaption: bool | None = None
    system_prompt: str | None = None
    output_format: Literal["png", "jpeg", "webp"] | None = None


def parse_size(size: str | None, parameters: Json) -> Json:
    """Returns the `width` and `height` of a size such as 1024x768, or nothing if the model is to choose them."""
    if size is None or size == "auto":
        return {}
    if parameters.get("height") or parameters.get("width"):
        raise bad("size", "give it, or height and width, but not both")
    width, height = size.lower().split("x")
    return {"width": int(width), "height": int(height)}


class ImageGenerationBody(wire.Body, ImageOptions):
    size: str | None = Field(default=None, pattern=SIZE)

    def image_parameters(self) -> dict[str, Any]:
        parameters = self.parameters(ImageOptions)
        return parameters | parse_size(self.size, parameters)


class Thinking(BaseModel):
    """Holds the sampling parameters of the text that some models generate before the image."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None


class ImageBody(ImageGenerationBody, Thinking):
    prompt: str
    response_format: Literal["b64_json", "url"] = "b64_json"
    stream: bool = False
    partial_images: int | None = None

    UNUSED = {
        "quality": no_effect("it follows from num_inference_steps", "auto", "standard"),
        "style": no_effect("it follows from the prompt", "natural"),
        "moderation": no_effect("only a checkpoint's own safety checker runs", "auto", "low"),
        "output_compression": no_effect("JPEG and WebP have a quality of 95"),
        "input_fidelity": no_effect("it follows from img_guidance_scale"),
        "background": refused("no model here generates transparency", "auto", "opaque"),
        "complexity": no_effect("a model that can plan does so with think"),
        "store": no_effect(wire.NO_STORE, False, "false"),
        "images": refused("send them to /v1/images/edits, as JSON or as files named image"),
        "mask": refused("send it as a file to /v1/images/edits, with the image"),
        "markup": refused("mark the part that is to change with a mask"),
        **dict.fromkeys(("previous_request_id", "encrypted_edit_state"), refused(f"{wire.NO_STORE}; send the image")),
        **dict.fromkeys(("svg", "frame_count", "frame_duration_ms"), refused("an image is one PNG, JPEG or WebP")),
    }


class Reference(StrictModel):
    image_url: str

    UNUSED = {"file_id": refused(wire.NO_FILES)}


class JsonEditBody(ImageBody):
    """Holds an edit that is sent as JSON, with data URLs in place of a form's files."""

    images: FailFastList[Reference] = Field(min_length=1)
    mask: Reference | None = None

    UNUSED = {"image": refused('is the name in a form; in JSON, send "images": [{"image_url": DATA_URL}]')}


def data_url(file: bytes, file_format: str | None) -> str:
    return f"data:image/{file_format or 'png'};base64,{wire.to_base64(file)}"


def _usage(stats: Json | None, num_images: int) -> Json:
    """Returns OpenAI's `usage` for the images of one prompt. A user's own model family may count no tokens."""
    tokens = (stats or {}).get("tokens", {})
    text_tokens = tokens.get("input_text", 0)
    image_tokens = tokens.get("input_images", 0)
    output_tokens = tokens.get("output", 0) * num_images
    return {
        "input_tokens": text_tokens + image_tokens,
        "input_tokens_details": {"text_tokens": text_tokens, "image_tokens": image_tokens},
        "output_tokens": output_tokens,
        "total_tokens": text_tokens + image_tokens + output_tokens,
    }


@router.post("/v1/images/generations")
async def generations(body: ImageBody, triton: Triton) -> Response:
    return await _generate(triton, body, "image_generation")


@router.post(
    "/v1/images/edits", openapi_extra=wire.form_or_json_schema(ImageBody, JsonEditBody, "image", optional=["mask"])
)
async def edits(request: Request, triton: Triton) -> Response:
    body, images, mask = await _read_edit(request)
    return await _generate(triton, body, "image_edit", images=images, mask=mask)


async def _read_edit(request: Request) -> tuple[ImageBody, list[bytes], bytes | None]:
    """Returns an edit's body, its images and its mask, from a form or from JSON."""
    if wire.is_form(request):
        form, files = await wire.read_form(request, ImageBody, "image", optional=["mask"])
        return form, files["image"], files["mask"][0] if files["mask"] else None
    body = await wire.read_json(request, JsonEditBody)
    images = [wire.inline_file(f"images.{index}.image_url", each.image_url) for index, each in enumerate(body.images)]
    mask = wire.inline_file("mask.image_url", body.mask.image_url) if body.mask else None
    return body, images, mask


async def _generate(triton: Backend, body: ImageBody, event_name: str, **files: object) -> Response:
    """Serves either route. `event_name` is the prefix of the streamed events' types."""
    model = await triton.choose(body.model, "image")
    options = {**files, "place_images": True, "num_previews": body.partial_images}
    options |= body.image_parameters()
    options |= body.parameters(Thinking)
    if body.stream:
        results = triton.events(model, body.prompt, "prompt", **options)
        return await wire.server_sent(_stream_events(results, body, event_name))

    result = await triton.answer(model, body.prompt, "prompt", **options)
    data = []
    for file in result.image_files:
        if body.response_format == "url":
            data.append({"url": data_url(file, body.output_format)})
        else:
            data.append({"b64_json": wire.to_base64(file)})
    for index, image in enumerate(data):
        image.update(outputs_field(result, index))
    for image, reasoning in zip(data, result.texts, strict=False):
        image["revised_prompt"] = reasoning
    return wire.as_json(
        {
            "created": int(time.time()),
            "data": data,
            **_size_and_format(result.image_files[0], body),
            "usage": _usage(result.stats, num_images=len(data)),
            "stats": result.stats,
        }
    )


async def _stream_events(results: Events, body: ImageBody, event_name: str) -> AsyncGenerator[Json | None, None]:
    """Yields the events for previews, reasoning and finished images, and None for progress that shows nothing."""

    def image_event(kind: str, file: bytes, **fields: Any) -> Json:
        return {
            "type": f"{event_name}.{kind}",
            "created_at": int(time.time()),
            "background": "opaque",
            "quality": "auto",
            "b64_json": wire.to_base64(file),
            **_size_and_format(file, body),
            **fields,
        }

    preview_indices = count()
    async with aclosing(results):
        async for result in results:
            progress = result.progress
            if progress and progress.preview_file:
                yield image_event(
                    "partial_image",
                    progress.preview_file,
                    partial_image_index=next(preview_indices),
                    index=progress.index,
                    step=progress.step,
                    steps=progress.steps,
                )
            elif progress:
                yield None
            for index, text in enumerate(result.texts):
                yield {"type": f"{event_name}.thought", "index": index, "delta": text} if text else None
            for index, file in enumerate(result.image_files):
                usage = _usage(result.stats, num_images=1)
                outputs = outputs_field(result, index)
                yield image_event("completed", file, index=index, usage=usage, stats=result.stats, **outputs)


def _size_and_format(file: bytes, body: ImageBody) -> Json:
    with Image.open(io.BytesIO(file)) as image:
        return {"size": f"{image.width}x{image.height}", "output_format": body.output_format or "png"}
