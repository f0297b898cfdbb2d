"""Wan's requests, as diffusers' pipelines for text and for an image take them."""

from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any, NamedTuple

import diffusers
import torch
from diffusers.pipelines.wan.pipeline_wan import prompt_clean
from PIL import Image
from torch import Tensor

from omni_backend.config.params import VideoParams
from omni_backend.config.query import Query
from omni_backend.errors import warn
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.media.images import read_image
from omni_backend.media.video import frame_count
from omni_backend.messages import Add
from omni_backend.runners.adapter_manager import Adapter
from omni_backend.runners.diffusion import honour_only
from omni_backend.runners.dit.encoder import Encoder, Plan, pixels_of
from omni_backend.runners.dit.plan import (
    Edit,
    Guidance,
    Size,
    check_count,
    contrast,
    output_size,
    resized,
)
from omni_backend.runners.dit.state import Inputs
from omni_backend.runners.model_cards import ModelCard, given_or

WIDTH = 832
HEIGHT = 480
FRAMES = 81
GUIDANCE = 5.0


def default_size(card: ModelCard) -> Size:
    return card.width or WIDTH, card.height or HEIGHT


def default_frames(card: ModelCard) -> int:
    return card.num_frames or FRAMES


class Frame(NamedTuple):
    image: Image.Image
    seen: Tensor | None  # as the encoder of images takes it


class WanEncoder(Encoder):
    """An image is the first frame, and a second the last."""

    takes_mask = False

    def configure(self, checkpoint: Checkpoint) -> None:
        import_module("ftfy")  # without which diffusers would clean a prompt otherwise
        config = checkpoint.read_json("transformer/config.json")
        self._pins = bool(self.index.get("expand_timesteps"))
        self._sees = config.get("image_dim") is not None
        if self._sees:
            self.parts = ("tokenizer", "image_processor")
            self.model_names = ("text_encoder", "image_encoder")
            self._images = (2, 2) if config.get("pos_embed_seq_len") else (1, 1)
        elif config["in_channels"] > self.vae.channels:
            self._images = 1, 2
        else:
            self._images = 0, int(self._pins)

    def pipeline_class(self) -> Any:
        return diffusers.WanPipeline

    def plan_request(self, add: Add) -> Plan:
        honoured = ["image", "negative_prompt", "step_cache_threshold", "lora_scale", "flow_shift"]
        if self.index.get("boundary_ratio") is not None:
            honoured.append("guidance_scale_2")
        query = add.query
        params = honour_only(query, *honoured)
        assert isinstance(params, VideoParams)
        check_count(query, *self._images)
        size = output_size(params, self.cell, default_size(self.card))
        fps = params.fps or (24.0 if self._pins else 16.0)
        frames = frame_count(params, default_frames(self.card), fps, self.vae.frame_stride, size[0] * size[1])

        def scale_frame(image: Image.Image) -> Frame:
            processor = self.found.get("image_processor")
            seen = processor(images=image, return_tensors="pt").pixel_values if processor else None
            return Frame(resized(image, size), seen)

        edit = Edit(family=[read_image(n, file, scale_frame) for n, file in enumerate(query.images)])
        return self.planned(add, size, self._guidance(query, params), edit, frames, fps)

    def _guidance(self, query: Query, params: VideoParams) -> Guidance:
        """As in diffusers, a request's `guidance_scale` holds for both transformers unless it gives a second."""
        scale = given_or(params.guidance_scale, self.card.guidance_scale or GUIDANCE)
        second_scale = params.guidance_scale_2
        if scale <= 1 and second_scale is not None:
            warn("guidance_scale_2", "has no effect with this guidance_scale")
        if params.guidance_scale is None and second_scale is None:
            second_scale = self.card.guidance_scale_2
        negative = self.card.negative_prompt
        guidance = contrast(query, "guidance_scale", scale, guided=scale > 1, default_negative=negative)
        return replace(guidance, second_scale=second_scale)

    def count(self, prompt: str) -> int:
        return super().count(prompt_clean(prompt))

    def text_tokens(self, counted: int, edit: Edit) -> int:
        return 0

    def noise_dtype(self, plan: Plan) -> torch.dtype:
        return torch.float32

    def embed(self, prompt: str, shown: Sequence[Image.Image]) -> Inputs:
        options = {"do_classifier_free_guidance": False, "max_sequence_length": self.max_text, "device": self.device}
        return {"text": self.pipeline.encode_prompt(prompt, **options)[0][0]}

    def encode(self, plan: Plan, adapter: Adapter) -> Inputs:
        inputs = super().encode(plan, adapter)
        given = plan.edit.family
        if not given:
            return inputs
        frames = [pixels_of(frame.image)[:, None] for frame in given]
        if self._pins:
            return inputs | {"first_frame": self.vae.encode(frames[0])}
        if self._sees:
            seen = torch.cat([frame.seen for frame in given]).to(self.device, self.dtype)
            inputs["image_embeds"] = self.models["image_encoder"](seen, output_hidden_states=True).hidden_states[-2]
        return inputs | {"condition": self._condition(frames, *plan.diffusion_params.latent_shape[1:])}

    def _condition(self, frames: Sequence[Tensor], depth: int, height: int, width: int) -> Tensor:
        """Which frames are given, and the latents of a grey video that has those."""
        stride = self.vae.frame_stride
        video = frames[0].new_zeros(3, (depth - 1) * stride + 1, *frames[0].shape[2:], device=self.device)
        given = torch.zeros(depth * stride, device=self.device)
        video[:, :1] = frames[0]
        given[:stride] = 1
        if frames[1:]:
            video[:, -1:] = frames[1]
            given[-1] = 1
        return torch.cat(
            [given.view(depth, stride).T[..., None, None].expand(-1, -1, height, width), self.vae.encode(video)]
        )
