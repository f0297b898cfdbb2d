"""Reads Qwen-Image's requests as diffusers' pipelines do: for text, for an image, for a mask, and for edits."""

from collections.abc import Sequence
from typing import Any, NamedTuple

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
from omni_backend.runners.dit.encoder import HONOURED, Encoder
from omni_backend.runners.dit.plan import (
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
from omni_backend.text.control_tokens import ControlTokens

# The defaults of diffusers' pipelines.
GUIDANCE = 4.0
STRENGTH = 0.6

MAX_EDIT_TEXT = 2048  # an edit's pipeline cuts nothing off a prompt, and its positions end at 4096
TEXT_ENCODER_CELL = 28  # pixels along the side of an image token in the text encoder


class _Processor(Qwen2VLProcessor):
    """Accepts None for the video processor, which would need torchvision."""

    def check_argument_for_proper_class(self, argument_name: str, argument: object) -> None:
        pass


class _EditImage(NamedTuple):
    for_vae: Image.Image
    for_text_encoder: Image.Image


class QwenEncoder(Encoder):
    has_chat_template = True

    def configure(self, checkpoint: Checkpoint) -> None:
        self._pipeline_name = checkpoint.architecture
        self._is_edit = "Edit" in self._pipeline_name
        self._is_edit_plus = "Plus" in self._pipeline_name
        self.takes_mask = not self._is_edit_plus
        if self._is_edit:
            self.max_text = MAX_EDIT_TEXT
            folder = checkpoint.folder / "processor"
            tokenizer = load_tokenizer(folder)
            ControlTokens(tokenizer)  # this changes the tokenizer, so that it too can read escaped prompts
            self.processors["processor"] = _Processor(Qwen2VLImageProcessorPil.from_pretrained(folder), tokenizer)

    def prune(self, model: Any) -> None:
        super().prune(model)
        if not self._is_edit:
            model.model.visual = None

    def pipeline_class(self) -> Any:
        return getattr(diffusers, self._pipeline_name)

    def plan_request(self, add: Add) -> Plan:
        query = add.query
        honoured = {*HONOURED, "true_cfg_scale"}
        if not self.takes_mask:
            honoured -= {"mask", "strength"}
        params = honour_only(query, *honoured)
        if params.true_cfg_scale is not None and params.guidance_scale not in (None, params.true_cfg_scale):
            warn("guidance_scale", "has no effect beside true_cfg_scale")
        field = "guidance_scale" if params.true_cfg_scale is None else "true_cfg_scale"
        scale = given_or(getattr(params, field), GUIDANCE)
        if self._is_edit:
            size, images = self._edit_images(query, params)
        else:
            size, images = self.image_to_image(query, STRENGTH)
        guidance = classifier_free_guidance(
            query, field, scale, guided=scale > 1, default_negative=self.card.negative_prompt
        )
        return self.make_plan(add, size, guidance, images)

    def count_tokens(self, prompt: str) -> int:
        """The pipeline puts the prompt into a template, and drops the tokens of the template's start."""
        in_template = self.pipeline.prompt_template_encode.format(prompt)
        return super().count_tokens(in_template) - self.pipeline.prompt_template_encode_start_idx

    def report_long_prompt(self, field: str, count: int) -> None:
        if self._is_edit:
            raise invalid(field, f"has {count} tokens, and the limit is {self.max_text}")
        super().report_long_prompt(field, count)

    def text_tokens(self, prompt_tokens: int, images: InputImages) -> int:
        pixels = sum(image.width * image.height for image in images.for_text_encoder)
        return prompt_tokens + pixels // TEXT_ENCODER_CELL**2

    def encode_prompt(self, prompt: str, images: Sequence[Image.Image]) -> Inputs:
        options: dict[str, Any] = {"device": self.device, "max_sequence_length": self.max_text}
        if images:
            options["image"] = list(images) if self._is_edit_plus else images[0]
        text, _ = self.pipeline.encode_prompt(prompt, **options)
        return {"text": text[0]}

    def _edit_images(self, query: Query, params: ImageParams) -> tuple[Size, InputImages]:
        check_image_count(query, least=1, most=MAX_FILES["image"] if self._is_edit_plus else 1)

        def scale(image: Image.Image) -> _EditImage:
            ratio = image.width / image.height
            size = calculate_dimensions(VAE_IMAGE_SIZE, ratio)
            if query.mask is not None:
                size = output_size(params, self.cell, size)
            for_vae = resized(image, size)
            if self._is_edit_plus:
                return _EditImage(for_vae, resized(image, calculate_dimensions(CONDITION_IMAGE_SIZE, ratio)))
            return _EditImage(for_vae, for_vae)

        scaled = [read_image(number, file, scale) for number, file in enumerate(query.images)]
        for_vae = [image.for_vae for image in scaled]
        for_text_encoder = [image.for_text_encoder for image in scaled]
        if query.mask is None:
            size = output_size(params, self.cell, for_vae[-1].size)
            return size, InputImages(references=for_vae, for_text_encoder=for_text_encoder)
        source = for_vae[0]
        images = InputImages(
            source=source, strength=STRENGTH, source_is_reference=True, for_text_encoder=for_text_encoder
        )
        return source.size, images
