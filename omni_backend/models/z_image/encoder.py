"""Reads Z-Image's requests as diffusers' pipelines do: for text, for an image, and for a mask."""

from collections.abc import Sequence
from typing import Any

import diffusers
import torch
from PIL import Image

from omni_backend.messages import Add
from omni_backend.runners.diffusion import honour_only
from omni_backend.runners.dit.encoder import HONOURED, Encoder
from omni_backend.runners.dit.plan import InputImages, Plan, classifier_free_guidance
from omni_backend.runners.dit.state import Inputs
from omni_backend.runners.model_cards import given_or

# The defaults of diffusers' pipelines.
STRENGTH = 0.6
INPAINTING_STRENGTH = 1.0


class ZImageEncoder(Encoder):
    has_chat_template = True

    def pipeline_class(self) -> Any:
        return diffusers.ZImagePipeline

    def plan_request(self, add: Add) -> Plan:
        query = add.query
        params = honour_only(query, *HONOURED)
        strength = STRENGTH if query.mask is None else INPAINTING_STRENGTH
        size, images = self.image_to_image(query, strength, keeps_size=True)
        scale = given_or(params.guidance_scale, self.card.guidance_scale or 0.0)
        # Z-Image's scale is 0 where that of other models is 1.
        guidance = classifier_free_guidance(query, "guidance_scale", scale + 1, guided=scale > 0)
        return self.make_plan(add, size, guidance, images)

    def count_tokens(self, prompt: str) -> int:
        return self.count_chat_tokens(prompt, thinking=True)

    def text_tokens(self, prompt_tokens: int, images: InputImages) -> int:
        return prompt_tokens

    def noise_dtype(self, plan: Plan) -> torch.dtype:
        return self.dtype if plan.images.source else torch.float32

    def encode_prompt(self, prompt: str, images: Sequence[Image.Image]) -> Inputs:
        texts, _ = self.pipeline.encode_prompt(
            prompt, device=self.device, do_classifier_free_guidance=False, max_sequence_length=self.max_text
        )
        return {"text": texts[0]}
