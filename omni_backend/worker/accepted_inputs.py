"""Finds out which inputs a stage takes, by putting trial requests through its own checks.

A trial is only prepared, and never runs a step. No model family has to declare its inputs, so the answer cannot differ
from what happens to a real request.
"""

import io
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace
from PIL import Image

from omni_backend.config.chat import Message
from omni_backend.config.params import ImageParams, TextParams
from omni_backend.config.query import Query
from omni_backend.errors import RequestError, collecting_warnings, split_warning
from omni_backend.media.inputs import SharedInputs
from omni_backend.media.wav import wav_file
from omni_backend.messages import BYTES_PER_SAMPLE, Add
from omni_backend.worker.build import Parts

PROMPT = "a red circle"
IMAGE_SIDE = 256
SAMPLE_RATE = 16_000
STRENGTH = 0.75

DIFFUSION_INPUTS = (
    ("text_input",),
    ("text_input", "image"),
    ("text_input", "image", "strength"),
    ("text_input", "image", "mask"),
    ("text_input", "image", "mask", "strength"),
    ("text_input", "image", "second_image"),
)
TEXT_INPUTS = (
    ("text_input",),
    ("messages",),
    ("messages", "image"),
    ("messages", "audio"),
    ("messages", "image", "audio"),
    ("messages", "video"),
    ("messages", "image", "video"),
    ("messages", "audio", "video"),
    ("messages", "image", "audio", "video"),
)
# The widths and heights that published checkpoints are commonly used at.
USUAL_SIZES = (
    (256, 256),
    (512, 512),
    (768, 768),
    (1024, 1024),
    (832, 480),
    (1280, 720),
    (1152, 896),
    (1344, 768),
    (480, 832),
    (720, 1280),
    (896, 1152),
    (768, 1344),
)


def accepted_inputs(parts: Parts, add: Add) -> dict[str, Any]:
    """Returns the combinations of inputs that the stage takes and, for diffusion, its sizes and previews."""

    def accepts(query: Query) -> bool:
        return _accepts(parts, replace(add, query=query))

    params = replace(add.query.params, lora=None)
    if isinstance(params, TextParams):
        return {"inputs": [inputs for inputs in TEXT_INPUTS if accepts(_text_query(params, inputs))]}

    assert isinstance(params, ImageParams)
    combinations = [inputs for inputs in DIFFUSION_INPUTS if accepts(_diffusion_query(params, inputs))]
    simplest = combinations[0] if combinations else DIFFUSION_INPUTS[0]
    sizes = []
    for width, height in USUAL_SIZES:
        if accepts(_diffusion_query(replace(params, width=width, height=height), simplest)):
            sizes.append(f"{width}x{height}")
    previews = accepts(_diffusion_query(replace(params, num_previews=1), simplest))
    return {"inputs": combinations, "sizes": sizes, "previews": previews}


def _accepts(parts: Parts, add: Add) -> bool:
    """Tells whether the stage would take the request. A size that it would round counts as refused."""
    # Each trial decodes its own images, since they are scaled to fit the request.
    with SharedInputs().reading(go_on=lambda: None, readers=1), collecting_warnings() as warnings:
        try:
            job, _ = parts.worker.runner.prepare(add)
            parts.limits.check(job, parts.pages)
        except RequestError:
            return False
    warned_fields = {field for field, _ in map(split_warning, warnings)}
    return warned_fields.isdisjoint({"width", "height"})


def _diffusion_query(params: ImageParams, inputs: Sequence[str]) -> Query:
    image = _blank_image()
    return Query(
        params=replace(params, place_images=True, strength=STRENGTH if "strength" in inputs else None),
        seed=0,
        prompt=PROMPT,
        images=tuple(image for name in inputs if name in ("image", "second_image")),
        mask=image if "mask" in inputs else None,
    )


def _text_query(params: TextParams, inputs: Sequence[str]) -> Query:
    params = replace(params, max_tokens=1)
    if "messages" not in inputs:
        return Query(params=params, seed=0, prompt=PROMPT)
    message = Message(
        role="user",
        content=PROMPT,
        images=(_blank_image(),) if "image" in inputs else (),
        audio=(_second_of_silence(),) if "audio" in inputs else (),
        videos=(_two_frames(),) if "video" in inputs else (),
    )
    return Query(params=params, seed=0, messages=(message,), chat=True)


def _blank_image() -> bytes:
    file = io.BytesIO()
    Image.new("RGB", (IMAGE_SIDE, IMAGE_SIDE), "white").save(file, "png")
    return file.getvalue()


def _two_frames() -> bytes:
    file = io.BytesIO()
    first, second = (Image.new("RGB", (IMAGE_SIDE, IMAGE_SIDE), colour) for colour in ("white", "black"))
    first.save(file, "gif", save_all=True, append_images=[second], duration=500)
    return file.getvalue()


def _second_of_silence() -> bytes:
    return wav_file(bytes(BYTES_PER_SAMPLE * SAMPLE_RATE), SAMPLE_RATE)
