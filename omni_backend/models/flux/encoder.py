"""FLUX.1's requests, as diffusers' pipelines for text, an image, a mask and Kontext take them."""

from collections.abc import Sequence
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
from omni_backend.runners.dit.drawing import Inputs
from omni_backend.runners.dit.encoder import HONOURED, Encoder, Plan
from omni_backend.runners.dit.plan import (
    Edit,
    Size,
    check_count,
    output_size,
    resized,
    true_cfg,
)


class FluxEncoder(Encoder):
    parts, model_names, counter = ("tokenizer", "tokenizer_2"), ("text_encoder", "text_encoder_2"), "tokenizer_2"
    default_steps = 28

    def configure(self, checkpoint: Checkpoint) -> None:
        self._kontext = checkpoint.architecture == "FluxKontextPipeline"
        self._embeds_guidance = checkpoint.read_json("transformer/config.json").get("guidance_embeds")

    def pipeline_class(self) -> Any:
        return diffusers.FluxPipeline

    def plan(self, add: Add) -> Plan:
        query, params = add.query, honour_only(add.query, *HONOURED, "true_cfg_scale")
        size, edit = self._in_context(query, params) if self._kontext else self.image_to_image(query, 0.6)
        embedded = params.guidance_scale
        if embedded is None:
            embedded = 7.0 if query.images and not self._kontext else 3.5
        elif not self._embeds_guidance:
            warn("guidance_scale", "has no effect on this model; true_cfg_scale with a negative_prompt guides it")
        guidance = true_cfg(query, "true_cfg_scale", params.true_cfg_scale, 1.0, embedded)
        return self.planned(add, size, guidance, edit)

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
