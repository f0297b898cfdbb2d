"""Reads FLUX.2's requests as diffusers' pipelines do: with reference images, or in FLUX.2-klein with a mask."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import diffusers
from diffusers.pipelines.flux2.pipeline_flux2 import format_input
from PIL import Image
from torch import nn

from omni_backend.config.params import ImageParams
from omni_backend.config.query import Query
from omni_backend.errors import invalid, warn
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.tokenizer import load_tokenizer
from omni_backend.media.images import read_image
from omni_backend.messages import Add
from omni_backend.runners.diffusion import honour_only
from omni_backend.runners.dit.encoder import HONOURED, Encoder
from omni_backend.runners.dit.plan import (
    DEFAULT_SIZE,
    Guidance,
    InputImages,
    Plan,
    Size,
    classifier_free_guidance,
    output_size,
    resized,
)
from omni_backend.runners.dit.state import Inputs
from omni_backend.runners.model_cards import given_or

# The defaults of diffusers' pipelines.
GUIDANCE = 4.0
INPAINTING_GUIDANCE = 8.0
INPAINTING_STRENGTH = 0.8
MAX_INPUT_PIXELS = 1024 * 1024
LAST_MISTRAL_LAYER = 30  # FLUX.2-dev reads the hidden states after the layers 10, 20 and 30


class Flux2Encoder(Encoder):
    patch = 1  # its latents are patches already
    has_chat_template = True

    def encode_prompt(self, prompt: str, images: Sequence[Image.Image]) -> Inputs:
        text, _ = self.pipeline.encode_prompt(prompt, self.device, max_sequence_length=self.max_text)
        return {"text": text[0]}

    def _references(self, query: Query, first: int = 0) -> list[Image.Image]:
        numbers = range(first, len(query.images))
        return [read_image(number, query.images[number], self._as_reference) for number in numbers]

    def _size_and_references(self, query: Query, params: ImageParams) -> tuple[Size, InputImages]:
        references = self._references(query)
        default_size = references[0].size if references else DEFAULT_SIZE
        return output_size(params, self.cell, default_size), InputImages(references=references)

    def _as_reference(self, image: Image.Image) -> Image.Image:
        """Crops an image about its middle, to whole tokens."""
        try:
            image = _within_max_pixels(self.pipeline.image_processor.check_image_input(image))
        except ValueError as error:
            raise invalid("image", f"FLUX.2 says: {error}") from None
        width = image.width // self.cell * self.cell
        height = image.height // self.cell * self.cell
        left = (image.width - width) // 2
        top = (image.height - height) // 2
        return image.crop((left, top, left + width, top + height))


class DevEncoder(Flux2Encoder):
    """FLUX.2-dev reads its prompt with Mistral Small, and takes the guidance scale as an input."""

    processor_names = ()
    takes_mask = False

    def configure(self, checkpoint: Checkpoint) -> None:
        # The checkpoint names Pixtral's processor, which needs torchvision. Its tokenizer is enough for text.
        self.processors["tokenizer"] = load_tokenizer(checkpoint.folder / "tokenizer")

    def prune(self, model: Any) -> None:
        """Also removes the vision tower and the layers whose output is not read."""
        super().prune(model)
        model.model.vision_tower = nn.Identity()
        model.model.multi_modal_projector = nn.Identity()
        # One more layer stays, since the last layer's hidden states are given after the final norm.
        del model.model.language_model.layers[LAST_MISTRAL_LAYER + 1 :]

    def pipeline_class(self) -> Any:
        return diffusers.Flux2Pipeline

    def plan_request(self, add: Add) -> Plan:
        query = add.query
        honoured = set(HONOURED) - {"mask", "strength"}
        params = honour_only(query, *honoured)
        size, images = self._size_and_references(query, params)
        scale = given_or(params.guidance_scale, GUIDANCE)
        guidance = classifier_free_guidance(query, "model", scale, guided=False)
        return self.make_plan(add, size, replace(guidance, embedded=scale), images)

    def count_tokens(self, prompt: str) -> int:
        (chat,) = format_input([prompt])
        text = self._tokenizer.apply_chat_template(chat, tokenize=False)
        return len(self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids)


class KleinEncoder(Flux2Encoder):
    mask_interpolation = "bilinear"

    def pipeline_class(self) -> Any:
        return diffusers.Flux2KleinPipeline

    def plan_request(self, add: Add) -> Plan:
        query = add.query
        params = honour_only(query, *HONOURED)
        size, images = self._images(query, params)
        return self.make_plan(add, size, self._guidance(query, params), images)

    def count_tokens(self, prompt: str) -> int:
        return self.count_chat_tokens(prompt, thinking=False)

    def _guidance(self, query: Query, params: ImageParams) -> Guidance:
        default = GUIDANCE if query.mask is None else INPAINTING_GUIDANCE
        scale = given_or(params.guidance_scale, default)
        if not self.index.get("is_distilled"):
            return classifier_free_guidance(query, "guidance_scale", scale, guided=scale > 1)
        if params.guidance_scale is not None and params.guidance_scale > 1:
            warn("guidance_scale", "has no effect on a distilled model")
        return classifier_free_guidance(query, "model", scale, guided=False)

    def _images(self, query: Query, params: ImageParams) -> tuple[Size, InputImages]:
        """All images are references. With a mask, the first is also inpainted."""

        def as_source(image: Image.Image) -> Image.Image:
            image = _within_max_pixels(image)
            return resized(image, output_size(params, self.cell, image.size))

        if query.mask is None:
            return self._size_and_references(query, params)
        references = self._references(query, first=1)
        source = read_image(0, query.images[0], as_source)
        images = InputImages(
            source=source,
            strength=INPAINTING_STRENGTH,
            samples_source=False,
            source_is_reference=True,
            references=references,
        )
        return source.size, images


def _within_max_pixels(image: Image.Image) -> Image.Image:
    scale = (MAX_INPUT_PIXELS / (image.width * image.height)) ** 0.5
    if scale >= 1:
        return image
    return resized(image, (int(image.width * scale), int(image.height * scale)))
