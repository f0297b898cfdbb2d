"""FLUX.1's requests, as diffusers' pipelines for text, an image, a mask and Kontext take them."""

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
from omni_backend.runners.dit.encoder import HONOURED, Encoder, Plan
from omni_backend.runners.dit.plan import (
    Edit,
    Size,
    check_count,
    contrast,
    output_size,
    resized,
)
from omni_backend.runners.dit.state import Inputs
from omni_backend.runners.model_cards import given_or

GUIDANCE = 3.5
EDIT_GUIDANCE = 7.0


class FluxEncoder(Encoder):
    parts = ("tokenizer", "tokenizer_2")
    model_names = ("text_encoder", "text_encoder_2")
    counter = "tokenizer_2"
    default_steps = 28

    def configure(self, checkpoint: Checkpoint) -> None:
        self._kontext = checkpoint.architecture == "FluxKontextPipeline"
        self._embeds_guidance = checkpoint.read_json("transformer/config.json").get("guidance_embeds")

    def pipeline_class(self) -> Any:
        return diffusers.FluxPipeline

    def plan_request(self, add: Add) -> Plan:
        query = add.query
        params = honour_only(query, *HONOURED, "true_cfg_scale")
        size, edit = self._in_context(query, params) if self._kontext else self.image_to_image(query, 0.6)
        if params.guidance_scale and not self._embeds_guidance:
            warn("guidance_scale", "has no effect on this model; true_cfg_scale with a negative_prompt guides it")
        class_scale = EDIT_GUIDANCE if query.images else GUIDANCE
        embedded = given_or(params.guidance_scale, given_or(self.card.guidance_scale, class_scale))

        scale = given_or(params.true_cfg_scale, 1.0)
        has_negative = params.negative_prompt is not None
        if scale > 1 and not has_negative:
            warn("true_cfg_scale", "has no effect without a negative_prompt, which may be empty")
        guidance = contrast(query, "true_cfg_scale", scale, guided=scale > 1 and has_negative)
        return self.planned(add, size, replace(guidance, embedded=embedded), edit)

    def embed(self, prompt: str, shown: Sequence[Image.Image]) -> Inputs:
        text, pooled, _ = self.pipeline.encode_prompt(prompt, device=self.device, max_sequence_length=self.max_text)
        return {"text": text[0], "pooled": pooled}

    def _in_context(self, query: Query, params: ImageParams) -> tuple[Size, Edit]:
        """With a mask, a second image is the reference in the first one's place."""
        masked = query.mask is not None
        check_count(query, 0, 1 + masked)

        def as_reference(image: Image.Image) -> Image.Image:
            return resized(image, self._preferred(image))

        def as_source(image: Image.Image) -> Image.Image:
            return resized(image, output_size(params, self.cell, self._preferred(image)))

        references = [read_image(n, file, as_reference) for n, file in list(enumerate(query.images))[masked:]]
        if not masked:
            return output_size(params, self.cell), Edit(references=references)
        source = read_image(0, query.images[0], as_source)
        return source.size, Edit(source, sampled=False, shows_source=not references, references=references)

    def _preferred(self, image: Image.Image) -> Size:
        """The size in Kontext's training that has the nearest shape."""
        width, height = (max(side // self.cell, 1) for side in image.size)
        _, width, height = min((abs(width / height - w / h), w, h) for w, h in PREFERRED_KONTEXT_RESOLUTIONS)
        return width // self.cell * self.cell, height // self.cell * self.cell
