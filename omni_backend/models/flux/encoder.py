"""Reads FLUX.1's requests as diffusers' pipelines do: for text, for an image, for a mask, and for Kontext."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import diffusers
from diffusers.pipelines.flux.pipeline_flux_kontext import PREFERRED_KONTEXT_RESOLUTIONS
from PIL import Image

from omni_backend.config.params import ImageParams
from omni_backend.config.query import Query
from omni_backend.errors import warn
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.media.images import read_image
from omni_backend.messages import Add
from omni_backend.runners.diffusion import honour_only
from omni_backend.runners.dit.encoder import HONOURED, Encoder
from omni_backend.runners.dit.plan import (
    Guidance,
    InputImages,
    Plan,
    Size,
    check_image_count,
    classifier_free_guidance,
    output_size,
    resized,
)
from omni_backend.runners.dit.state import Inputs
from omni_backend.runners.model_cards import given_or

# The defaults of diffusers' pipelines.
GUIDANCE = 3.5
EDIT_GUIDANCE = 7.0
STRENGTH = 0.6


class FluxEncoder(Encoder):
    processor_names = ("tokenizer", "tokenizer_2")
    model_names = ("text_encoder", "text_encoder_2")
    main_tokenizer = "tokenizer_2"
    default_steps = 28

    def configure(self, checkpoint: Checkpoint) -> None:
        self._is_kontext = checkpoint.architecture == "FluxKontextPipeline"
        self._embeds_guidance = checkpoint.read_json("transformer/config.json").get("guidance_embeds")

    def pipeline_class(self) -> Any:
        return diffusers.FluxPipeline

    def plan_request(self, add: Add) -> Plan:
        query = add.query
        params = honour_only(query, *HONOURED, "true_cfg_scale")
        if self._is_kontext:
            size, images = self._kontext_images(query, params)
        else:
            size, images = self.image_to_image(query, STRENGTH)
        return self.make_plan(add, size, self._guidance(query, params), images)

    def encode_prompt(self, prompt: str, images: Sequence[Image.Image]) -> Inputs:
        text, pooled, _ = self.pipeline.encode_prompt(prompt, device=self.device, max_sequence_length=self.max_text)
        return {"text": text[0], "pooled": pooled}

    def _guidance(self, query: Query, params: ImageParams) -> Guidance:
        if params.guidance_scale and not self._embeds_guidance:
            warn("guidance_scale", "has no effect on this model; true_cfg_scale with a negative_prompt guides it")
        pipeline_default = EDIT_GUIDANCE if query.images else GUIDANCE
        default = given_or(self.card.guidance_scale, pipeline_default)
        embedded = given_or(params.guidance_scale, default)

        scale = given_or(params.true_cfg_scale, 1.0)
        has_negative = params.negative_prompt is not None
        if scale > 1 and not has_negative:
            warn("true_cfg_scale", "has no effect without a negative_prompt, which may be empty")
        guidance = classifier_free_guidance(query, "true_cfg_scale", scale, guided=scale > 1 and has_negative)
        return replace(guidance, embedded=embedded)

    def _kontext_images(self, query: Query, params: ImageParams) -> tuple[Size, InputImages]:
        """With a mask, the first image is inpainted. It is also the reference, unless there is a second image."""
        first_reference = 0 if query.mask is None else 1
        check_image_count(query, least=0, most=first_reference + 1)

        def as_reference(image: Image.Image) -> Image.Image:
            return resized(image, self._preferred_size(image))

        def as_source(image: Image.Image) -> Image.Image:
            return resized(image, output_size(params, self.cell, self._preferred_size(image)))

        numbers = range(first_reference, len(query.images))
        references = [read_image(number, query.images[number], as_reference) for number in numbers]
        if query.mask is None:
            return output_size(params, self.cell), InputImages(references=references)
        source = read_image(0, query.images[0], as_source)
        images = InputImages(
            source=source, samples_source=False, source_is_reference=not references, references=references
        )
        return source.size, images

    def _preferred_size(self, image: Image.Image) -> Size:
        """Returns the size that has the nearest aspect ratio, of those that Kontext was trained on."""
        columns = max(image.width // self.cell, 1)
        rows = max(image.height // self.cell, 1)
        width, height = min(PREFERRED_KONTEXT_RESOLUTIONS, key=lambda size: abs(columns / rows - size[0] / size[1]))
        return width // self.cell * self.cell, height // self.cell * self.cell
