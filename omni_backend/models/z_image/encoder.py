"""Z-Image's requests, as diffusers' pipelines for text, an image and a mask take them."""

from collections.abc import Sequence
from typing import Any

import diffusers
import torch
from PIL import Image

from omni_backend.messages import Add
from omni_backend.runners.diffusion import honour_only
from omni_backend.runners.dit.encoder import HONOURED, Encoder, Plan
from omni_backend.runners.dit.plan import (
    Edit,
    contrast,
)
from omni_backend.runners.dit.state import Inputs
from omni_backend.runners.model_cards import given_or


class ZImageEncoder(Encoder):
    has_chat_template = True

    def pipeline_class(self) -> Any:
        return diffusers.ZImagePipeline

    def plan_request(self, add: Add) -> Plan:
        """Its guidance_scale is 0 where other models' is 1."""
        query = add.query
        params = honour_only(add.query, *HONOURED)
        size, edit = self.image_to_image(query, 0.6 if query.mask is None else 1.0, own_size=True)
        scale = given_or(params.guidance_scale, self.card.guidance_scale or 0.0)
        return self.planned(add, size, contrast(query, "guidance_scale", scale + 1, scale > 0), edit)

    def count(self, prompt: str) -> int:
        return self.count_as_chat(prompt, thinking=True)

    def text_tokens(self, counted: int, edit: Edit) -> int:
        return counted

    def noise_dtype(self, plan: Plan) -> torch.dtype:
        return self.dtype if plan.edit.source else torch.float32

    def embed(self, prompt: str, shown: Sequence[Image.Image]) -> Inputs:
        (text,), _ = self.pipeline.encode_prompt(prompt, self.device, False, max_sequence_length=self.max_text)
        return {"text": text}
