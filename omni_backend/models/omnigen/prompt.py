"""Turns an OmniGen request into rows, exactly as diffusers' pipeline does."""

import hashlib
import inspect
import re
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from diffusers.pipelines.omnigen.processor_omnigen import OmniGenMultiModalProcessor, crop_image
from PIL import Image
from torch import Tensor

from omni_backend.config.params import ImageParams
from omni_backend.config.query import Query
from omni_backend.errors import invalid, warn
from omni_backend.kv.sequences import SequenceSpec, Span
from omni_backend.media.images import read_image
from omni_backend.messages import Add
from omni_backend.runners.diffusion import LatentSpec, honour_only
from omni_backend.text.control_tokens import ControlTokens

VAE_SCALE = 8
PATCH = 2
CELL = VAE_SCALE * PATCH  # pixels along one token's side
SIDE = 1024
STEPS = 50
GUIDANCE = 2.5
IMAGE_GUIDANCE = 1.6
MAX_INPUT_SIDE = 1024
PLACEHOLDER = r"<img><\|image_\d+\|></img>"
MAX_PLACEHOLDERS = 16
NEGATIVE_PROMPT: str = inspect.signature(OmniGenMultiModalProcessor.__call__).parameters["negative_prompt"].default
LONG_ROPE = 1  # as a row's variant


@dataclass(frozen=True)
class InputImage:
    pixels: Tensor  # [3, height, width], in bytes
    noise: Tensor  # samples its latents


def latent_spec_of(query: Query, config: Any, with_images: bool) -> LatentSpec:
    params = honour_only(
        query, "image", "img_guidance_scale", "max_input_image_size", "negative_prompt", "step_cache_threshold"
    )
    height = params.height or SIDE
    width = params.width or SIDE
    largest = config.pos_embed_max_size * CELL
    for field, side in (("height", height), ("width", width)):
        if side % CELL or side > largest:
            raise invalid(field, f"must be a multiple of {CELL} and at most {largest}, not {side}")
    for field, value in (
        ("img_guidance_scale", params.img_guidance_scale),
        ("max_input_image_size", params.max_input_image_size),
    ):
        if value is not None and not with_images:
            warn(field, "has no effect without an input image")
    text = GUIDANCE if params.guidance_scale is None else params.guidance_scale
    image = IMAGE_GUIDANCE if params.img_guidance_scale is None else params.img_guidance_scale
    return LatentSpec(
        (config.in_channels, height // VAE_SCALE, width // VAE_SCALE),
        tokens=1 + height * width // CELL**2,  # the first is the time
        steps=params.num_inference_steps or STEPS,
        # The rows are the prompt, the negative prompt, and the images without the prompt.
        weights=(text, 1 - image, image - text) if with_images else (text, 1 - text),
    )


class Templates(OmniGenMultiModalProcessor):
    def __init__(self, tokenizer: Any, config: Any) -> None:
        # Not the base class's constructor, which needs torchvision only to scale pixels.
        self.text_tokenizer = lambda text: tokenizer(text, verbose=False)
        self._control_tokens = ControlTokens(tokenizer)
        self._config = config

    def seqs(self, add: Add) -> tuple[tuple[SequenceSpec, ...], dict[bytes, InputImage]]:
        """The rows, and the image behind each span's digest."""
        query = add.query
        params = add.query.params
        assert isinstance(params, ImageParams)
        spec = latent_spec_of(query, self._config, bool(query.images))
        negative = NEGATIVE_PROMPT if params.negative_prompt is None else params.negative_prompt
        prompt = self._control_tokens.escape_except(query.prompt, PLACEHOLDER)
        only_images = " ".join(f"<img><|image_{i + 1}|></img>" for i in range(len(query.images)))
        if params.place_images and only_images and "<|image_" not in prompt:
            prompt = f"{only_images} {prompt}"
        _check_placeholders(prompt, len(query.images))
        inputs = [
            read_image(i, file, partial(self._pixels, f"image[{i}]", params)) for i, file in enumerate(query.images)
        ]
        parts = [
            self.process_multi_modal_prompt(prompt, inputs),
            self.process_multi_modal_prompt(self._control_tokens.escape(negative), None),
        ]
        if inputs:
            parts.append(self.process_multi_modal_prompt(only_images, inputs))

        length = len(parts[0]["input_ids"])
        longest = max(len(part["input_ids"]) for part in parts)  # diffusers chooses the RoPE of all rows by this one
        is_long = longest + spec.tokens > self._config.original_max_position_embeddings
        variant = LONG_ROPE if is_long else 0
        # diffusers samples the latents from torch's global generator: row by row, and for each of `n`.
        generator = torch.Generator().manual_seed(query.seed)
        seqs = []
        images = {}
        for part in parts:
            tokens = tuple(part["input_ids"])
            spans = []
            if max(tokens) >= self._config.vocab_size:
                raise invalid("text_input", "has a token that the tokenizer knows and the model does not")
            shapes = [
                (self._config.in_channels, *(s // VAE_SCALE for s in p.shape[1:])) for p in part["pixel_values"] or ()
            ]
            noises = [[torch.randn(shape, generator=generator) for shape in shapes] for _ in range(params.n)][add.index]
            for pixels, (start, end), noise in zip(
                part["pixel_values"] or (), part["image_sizes"] or (), noises, strict=True
            ):
                content = repr(pixels.shape).encode() + pixels.numpy().tobytes() + noise.numpy().tobytes()
                spans.append(Span(start, end, hashlib.sha256(content).digest()))
                images[spans[-1].digest] = InputImage(pixels, noise)
            # diffusers gives every row the first one's left-padded positions. So a longer row starts with
            # several at position 0. A shorter one is only shifted, which RoPE cannot tell: it starts at 0 here,
            # and its pages are the same whatever the prompt.
            seqs.append(SequenceSpec(tokens, tuple(spans), params.cache_salt, min(length - len(tokens), 0), variant))
        return tuple(seqs), images

    def _pixels(self, field: str, params: ImageParams, image: Image.Image) -> Tensor:
        side = params.max_input_image_size or MAX_INPUT_SIDE
        if min(image.size) * side < max(image.size):
            raise invalid(field, f"is too narrow to be scaled to a max_input_image_size of {side}")
        image = crop_image(image, side)
        if max(image.size) > self._config.pos_embed_max_size * CELL:
            raise invalid(field, "is larger than this model's position embedding; lower max_input_image_size")
        return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous()


def _check_placeholders(prompt: str, images: int) -> None:
    named = re.findall(r"<\|image_(\d+)\|>", prompt)
    if len(named) > MAX_PLACEHOLDERS:
        raise invalid("text_input", f"has {len(named)} image placeholders, and the limit is {MAX_PLACEHOLDERS}")
    for number in range(1, images + 1):
        if (placeholder := f"<img><|image_{number}|></img>") not in prompt:
            raise invalid("text_input", f"must place image {number} with {placeholder}")
    if set(named) - {str(number) for number in range(1, images + 1)}:
        raise invalid("text_input", f"has a placeholder for an image that is not among the {images} given")
