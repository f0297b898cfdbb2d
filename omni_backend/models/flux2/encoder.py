"""FLUX.2-klein's requests, as diffusers' pipelines for references and for a mask take them."""

from collections.abc import Sequence
from typing import Any

import diffusers
from PIL import Image

from omni_backend.errors import invalid, warn
from omni_backend.media.images import read_image
from omni_backend.messages import Add
from omni_backend.runners.diffusion import honour_only
from omni_backend.runners.dit.encoder import HONOURED, Encoder, Plan
from omni_backend.runners.dit.plan import (
    USUAL_SIZE,
    Edit,
    contrast,
    output_size,
    resized,
)
from omni_backend.runners.dit.state import Inputs
from omni_backend.runners.model_cards import given_or

GUIDANCE = 4.0
INPAINTING_GUIDANCE = 8.0
MAX_AREA = 1024 * 1024  # of an input image


class KleinEncoder(Encoder):
    patch = 1  # its latents are patches already
    mask_mode = "bilinear"
    has_chat_template = True

    def pipeline_class(self) -> Any:
        return diffusers.Flux2KleinPipeline

    def plan_request(self, add: Add) -> Plan:
        query = add.query
        params = honour_only(add.query, *HONOURED)
        masked = query.mask is not None
        distilled = self.index.get("is_distilled")

        def as_source(image: Image.Image) -> Image.Image:
            image = _limited(image)
            return resized(image, output_size(params, self.cell, image.size))

        references = [read_image(n, file, self._cropped) for n, file in list(enumerate(query.images))[masked:]]
        if masked:
            source = read_image(0, query.images[0], as_source)
            size = source.size
            edit = Edit(source, 0.8, sampled=False, shows_source=True, references=references)
        else:
            size = output_size(params, self.cell, references[0].size if references else USUAL_SIZE)
            edit = Edit(references=references)
        scale = given_or(params.guidance_scale, INPAINTING_GUIDANCE if masked else GUIDANCE)
        if distilled and (params.guidance_scale or 1) > 1:
            warn("guidance_scale", "has no effect on a distilled model")
        guidance = contrast(query, "model" if distilled else "guidance_scale", scale, scale > 1 and not distilled)
        return self.planned(add, size, guidance, edit)

    def count(self, prompt: str) -> int:
        return self.count_as_chat(prompt, thinking=False)

    def embed(self, prompt: str, shown: Sequence[Image.Image]) -> Inputs:
        return {"text": self.pipeline.encode_prompt(prompt, self.device, max_sequence_length=self.max_text)[0][0]}

    def _cropped(self, image: Image.Image) -> Image.Image:
        """To whole tokens, about its middle."""
        try:
            image = _limited(self.pipeline.image_processor.check_image_input(image))
        except ValueError as error:
            raise invalid("image", f"FLUX.2 says: {error}") from None
        width, height = (side // self.cell * self.cell for side in image.size)
        left = (image.width - width) // 2
        top = (image.height - height) // 2
        return image.crop((left, top, left + width, top + height))


def _limited(image: Image.Image) -> Image.Image:
    scale = (MAX_AREA / (image.width * image.height)) ** 0.5
    return resized(image, (int(image.width * scale), int(image.height * scale))) if scale < 1 else image
