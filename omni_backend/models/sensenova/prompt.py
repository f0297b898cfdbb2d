"""Turns a SenseNova request into rows, with the defaults of its authors' scripts."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from omni_backend.config.params import ImageParams
from omni_backend.config.query import Query
from omni_backend.errors import StartError, invalid, warn
from omni_backend.kv.sequences import SequenceSpec, Span
from omni_backend.media.images import read_image
from omni_backend.runners.autoregressive import TextGenerator
from omni_backend.runners.diffusion import honour_only
from omni_backend.runners.prefill import Prompt, text_params

SIDE = 2048
STEPS = 50
GUIDANCE = 4.0
IMAGE_GUIDANCE = 1.0
SHIFT = 3.0
MAX_TOKENS = 1024
# An input image is enlarged to the area of a square with this side.
LEAST_TO_EDIT = 512
LEAST_TO_ANSWER = 256
PLACE = "<image>"
OPEN = "<img>"
PATCH = "<IMG_CONTEXT>"
CLOSE = "</img>"
END = "<|im_end|>"
THOUGHT_END = "</think>"
# What the model was trained with: SYSTEM_MESSAGE_FOR_GEN of OpenSenseNova/SenseNova-U1, under the Apache License 2.0.
SYSTEM_PROMPT = """\
You are an image generation and editing assistant that accurately understands and executes user intent.

You support two modes:

1. Think Mode:
If the task requires reasoning, you MUST start with a <think></think> block. Put all reasoning inside the block using \
plain text. DO NOT include any image tags. Keep it reasonable and directly useful for producing the final image.

2. Non-Think Mode:
If no reasoning is needed, directly produce the final image.

Task Types:

A. Text-to-Image Generation:
- Generate a high-quality image based on the user's description.
- Ensure visual clarity, semantic consistency, and completeness.
- DO NOT introduce elements that contradict or override the user's intent.

B. Image Editing:
- Use the provided image(s) as input or reference for modification or transformation.
- The result can be an edited image or a new image based on the reference(s).
- Preserve all unspecified attributes unless explicitly changed.

General Rules:
- For any visible text in the image, follow the language specified for the rendered text in the user's description, \
not the language of the prompt. If no language is specified, use the user's input language."""


@dataclass(frozen=True)
class Inputs:
    pixels: Mapping[bytes, Tensor]  # behind each span's digest, as [3, height, width] in bytes
    others: tuple[SequenceSpec, ...] = ()  # the rows that guide, which wait for the thought


def guidance(params: ImageParams, with_images: bool) -> tuple[float, float, float]:
    """The weights of the prompt, of the images alone, and of an empty prompt. A later row with none is left out."""
    text = GUIDANCE if params.guidance_scale is None else params.guidance_scale
    image = IMAGE_GUIDANCE if params.img_guidance_scale is None else params.img_guidance_scale
    if not with_images:
        text = image = max(text, 1.0)
    return text, image - text, 1 - image


class Templates:
    def __init__(self, text_generator: TextGenerator, cell: int) -> None:
        self._text_generator = text_generator
        self._cell = cell
        known = text_generator.tokenizer.get_added_vocab()
        if missing := [token for token in (OPEN, PATCH, CLOSE, END, THOUGHT_END) if token not in known]:
            raise StartError(f"model: SenseNova's tokenizer lacks {missing[0]}")
        self._patch = known[PATCH]
        self._end = known[END]
        self._thought_end = known[THOUGHT_END]
        self._after_thought = tuple(text_generator.encode(f"\n\n{OPEN}", add_special_tokens=False))

    def first(self, query: Query, max_model_len: int) -> Prompt:
        params = self._checked(query)
        count = len(query.images)
        area = (params.max_input_image_size or SIDE) ** 2
        area = 2 * area // count if count > 2 and not params.max_input_image_size else area

        def scaled(image: Image.Image) -> tuple[tuple[int, int], tuple[bytes, Tensor]]:
            if not params.answers:
                image = image.resize(self._fit(image.size, area, area), Image.Resampling.LANCZOS)
            return image.size, self._image(image, params.answers, count)

        read = [read_image(index, file, scaled) for index, file in enumerate(query.images)]
        images = [image for _, image in read]
        text = _with_places(self._escaped(query), count)
        salt = params.cache_salt
        if params.answers:
            seq = self._seq(_chat(params.system_prompt or "", text), images, salt)
            writes = text_params(params, max_tokens=MAX_TOKENS, temperature=0.0)
            return Prompt((seq,), Inputs(dict(images)), writes=writes, ends={self._end})

        system = SYSTEM_PROMPT if params.system_prompt is None else params.system_prompt
        opening = "<think>\n" if params.think else f"<think>\n\n{THOUGHT_END}\n\n{OPEN}"
        seq = self._seq(_chat(system, text) + opening, images, salt)
        others = tuple(
            self._seq(_chat("", PLACE * len(shown)) + OPEN, shown, salt)
            for shown, weight in zip((images, []), guidance(params, bool(images))[1:], strict=True)
            if weight
        )
        width, height = self._fit(read[0][0], SIDE**2, SIDE**2) if read else (SIDE, SIDE)
        prompt = Prompt((seq, *others), Inputs(dict(images), others), {"height": height, "width": width})
        if not params.think:
            return prompt
        room = max_model_len - len(seq.tokens) - len(self._after_thought)
        if room < (params.max_tokens or 1):
            field = "max_tokens" if room > 0 else "text_input"
            raise invalid(field, f"there is room for a thought of {max(room, 0)} tokens in a row of {max_model_len}")
        writes = text_params(params, max_tokens=min(MAX_TOKENS, room), temperature=0.0)
        return replace(prompt, seqs=(seq,), writes=writes, ends={self._end, self._thought_end})

    def after_thought(self, prompt: Prompt, written: Sequence[int]) -> Prompt:
        (seq,) = prompt.seqs
        thought = written[:-1] if written[-1] == self._end else written
        seq = SequenceSpec((*seq.tokens, *thought, *self._after_thought), seq.spans, seq.salt)
        return Prompt((seq, *prompt.family.others), prompt.family, prompt.facts)

    def _checked(self, query: Query) -> ImageParams:
        params = honour_only(
            query,
            *("image", "img_guidance_scale", "max_input_image_size", "system_prompt", "think", "modalities"),
            *("flow_shift", "step_cache_threshold"),
        )
        for field in ("height", "width"):
            if (side := getattr(params, field)) and side % self._cell:
                raise invalid(field, f"must be a multiple of {self._cell}, not {side}")
        for field in ("img_guidance_scale", "max_input_image_size"):
            if getattr(params, field) is not None and not query.images:
                warn(field, "has no effect without an input image")
        for field in ("think", "max_input_image_size"):
            if getattr(params, field) and params.answers:
                warn(field, "has no effect on this model with text alone as the modalities")
        if (params.max_input_image_size or SIDE) < LEAST_TO_EDIT:
            raise invalid("max_input_image_size", f"must be at least {LEAST_TO_EDIT} for this model")
        for token in (OPEN, PATCH, PLACE):
            if token in (params.system_prompt or ""):
                raise invalid("system_prompt", f"must not have {token}, which this model keeps for images")
        return params

    def _escaped(self, query: Query) -> str:
        control_tokens = self._text_generator.control_tokens
        if query.images:
            return control_tokens.escape_except(query.prompt, PLACE)
        return control_tokens.escape(query.prompt)

    def _fit(self, size: tuple[int, int], least: int, most: int) -> tuple[int, int]:
        height, width = smart_resize(size[1], size[0], self._cell, least, most)
        return width, height

    def _image(self, image: Image.Image, answers: bool, count: int) -> tuple[bytes, Tensor]:
        areas = (LEAST_TO_ANSWER**2, SIDE**2) if answers else (LEAST_TO_EDIT**2, 4 * SIDE**2 // max(count, 4))
        pixels = np.array(image.resize(self._fit(image.size, *areas), Image.Resampling.BICUBIC))
        digest = hashlib.sha256(repr(pixels.shape).encode() + pixels.tobytes()).digest()
        return digest, torch.from_numpy(pixels).permute(2, 0, 1)

    def _seq(self, text: str, images: Sequence[tuple[bytes, Tensor]], salt: str) -> SequenceSpec:
        tokens: list[int] = []
        spans: list[Span] = []
        for token in self._text_generator.encode(text.replace(PLACE, OPEN + PATCH + CLOSE, len(images))):
            length = 1
            if token == self._patch:
                digest, pixels = images[len(spans)]
                length = pixels[0].numel() // self._cell**2
                spans.append(Span(len(tokens), len(tokens) + length, digest))
            tokens += [token] * length
        return SequenceSpec(tuple(tokens), tuple(spans), salt)


def _chat(system: str, user: str) -> str:
    opening = f"<|im_start|>system\n{system}{END}\n" if system else ""
    return f"{opening}<|im_start|>user\n{user}{END}\n<|im_start|>assistant\n"


def _with_places(prompt: str, images: int) -> str:
    """Images that the prompt does not place go before it."""
    placed = prompt.count(PLACE)
    if 0 < images < placed:
        raise invalid("text_input", f"has {PLACE} {placed} times, for {images} image(s)")
    if images > 1 and not placed:
        return "".join(f"Image-{number + 1}:{PLACE}\n" for number in range(images)) + prompt
    return f"{PLACE}\n" * (images - placed) + prompt
