"""Qwen-Image's requests, as diffusers' pipelines for text, an image, a mask and edits take them."""

from collections.abc import Sequence
from typing import Any

import diffusers
from diffusers.pipelines.qwenimage.pipeline_qwenimage_edit_plus import (
    CONDITION_IMAGE_SIZE,
    VAE_IMAGE_SIZE,
    calculate_dimensions,
)
from PIL import Image
from transformers import Qwen2VLImageProcessorPil, Qwen2VLProcessor

from omni_backend.config.params import ImageParams
from omni_backend.config.query import MAX_FILES, Query
from omni_backend.errors import invalid, warn
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.tokenizer import load_tokenizer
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
from omni_backend.text.control_tokens import ControlTokens

GUIDANCE = 4.0
MAX_EDIT_TEXT = 2048  # an edit's pipeline cuts nothing off, and its positions end at 4096
AREAS = VAE_IMAGE_SIZE, CONDITION_IMAGE_SIZE
SHOWN_CELL = 28  # pixels along the side of a token of the text's encoder


class _Processor(Qwen2VLProcessor):
    """Without its part for video, which needs torchvision."""

    def check_argument_for_proper_class(self, argument_name: str, argument: object) -> None:
        pass


class QwenEncoder(Encoder):
    has_chat_template = True

    def configure(self, checkpoint: Checkpoint) -> None:
        self._name = checkpoint.architecture
        self._edits = "Edit" in self._name
        self._plus = "Plus" in self._name
        self.takes_mask = not self._plus
        if self._edits:
            folder = checkpoint.folder / "processor"
            self.max_text = MAX_EDIT_TEXT
            tokenizer = load_tokenizer(folder)
            ControlTokens(tokenizer)  # so that it too reads escaped prompts
            self.found["processor"] = _Processor(Qwen2VLImageProcessorPil.from_pretrained(folder), tokenizer)

    def prune(self, model: Any) -> None:
        super().prune(model)
        if not self._edits:
            model.model.visual = None

    def pipeline_class(self) -> Any:
        return getattr(diffusers, self._name)

    def plan_request(self, add: Add) -> Plan:
        query = add.query
        honoured = [name for name in HONOURED if self.takes_mask or name not in ("mask", "strength")]
        params = honour_only(query, *honoured, "true_cfg_scale")
        if params.true_cfg_scale is not None and params.guidance_scale not in (None, params.true_cfg_scale):
            warn("guidance_scale", "has no effect beside true_cfg_scale")
        field = "guidance_scale" if params.true_cfg_scale is None else "true_cfg_scale"
        scale = given_or(getattr(params, field), GUIDANCE)
        size, edit = self._edit(query, params) if self._edits else self.image_to_image(query, 0.6)
        guidance = contrast(query, field, scale, guided=scale > 1, default_negative=self.card.negative_prompt)
        return self.planned(add, size, guidance, edit)

    def count(self, prompt: str) -> int:
        pipeline = self.pipeline
        return super().count(pipeline.prompt_template_encode.format(prompt)) - pipeline.prompt_template_encode_start_idx

    def too_long(self, field: str, count: int) -> None:
        if self._edits:
            raise invalid(field, f"has {count} tokens, and the limit is {self.max_text}")
        super().too_long(field, count)

    def text_tokens(self, counted: int, edit: Edit) -> int:
        return counted + sum(image.width * image.height for image in edit.shown) // SHOWN_CELL**2

    def embed(self, prompt: str, shown: Sequence[Image.Image]) -> Inputs:
        images = {"image": list(shown) if self._plus else shown[0]} if shown else {}
        text, _ = self.pipeline.encode_prompt(prompt, device=self.device, max_sequence_length=self.max_text, **images)
        return {"text": text[0]}

    def _edit(self, query: Query, params: ImageParams) -> tuple[Size, Edit]:
        check_count(query, 1, MAX_FILES["image"] if self._plus else 1)

        def scale(image: Image.Image) -> tuple[Image.Image, Image.Image]:
            """For the VAE, and for the text's encoder."""
            own, small = (calculate_dimensions(area, image.width / image.height) for area in AREAS)
            own = own if query.mask is None else output_size(params, self.cell, own)
            return (encoded := resized(image, own)), resized(image, small) if self._plus else encoded

        images, shown = zip(*(read_image(n, file, scale) for n, file in enumerate(query.images)), strict=True)
        if query.mask is not None:
            return images[0].size, Edit(images[0], 0.6, shows_source=True, shown=shown)
        return output_size(params, self.cell, images[-1].size), Edit(references=images, shown=shown)
