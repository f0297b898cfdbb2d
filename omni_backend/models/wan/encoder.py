"""Reads Wan's requests as diffusers' pipelines do: for text, and for an image."""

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
from omni_backend.runners.dit.encoder import Encoder, pixels_of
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
from omni_backend.runners.model_cards import ModelCard, given_or

# The defaults, where the model card has none.
WIDTH = 832
HEIGHT = 480
FRAMES = 81
GUIDANCE = 5.0
FPS = 16.0
FPS_OF_5B = 24.0


def default_size(card: ModelCard) -> Size:
    return card.width or WIDTH, card.height or HEIGHT


def default_frames(card: ModelCard) -> int:
    return card.num_frames or FRAMES


class GivenFrame(NamedTuple):
    image: Image.Image
    for_image_encoder: Tensor | None


class WanEncoder(Encoder):
    """A request's first image is the video's first frame, and its second image the last frame."""

    takes_mask = False

    def configure(self, checkpoint: Checkpoint) -> None:
        import_module("ftfy")  # without it, diffusers would clean a prompt in another way
        config = checkpoint.read_json("transformer/config.json")
        # Wan 2.2's 5B puts the first frame into its latents. The others take given frames in further channels.
        self._is_5b = bool(self.index.get("expand_timesteps"))
        self._has_image_encoder = config.get("image_dim") is not None
        if self._has_image_encoder:
            self.processor_names = ("tokenizer", "image_processor")
            self.model_names = ("text_encoder", "image_encoder")
            self._min_images = 2 if config.get("pos_embed_seq_len") else 1
            self._max_images = self._min_images
        elif config["in_channels"] > self.vae.channels:
            self._min_images = 1
            self._max_images = 2
        else:
            self._min_images = 0
            self._max_images = 1 if self._is_5b else 0

    def pipeline_class(self) -> Any:
        return diffusers.WanPipeline

    def plan_request(self, add: Add) -> Plan:
        honoured = ["image", "negative_prompt", "step_cache_threshold", "lora_scale", "flow_shift"]
        if self.index.get("boundary_ratio") is not None:
            honoured.append("guidance_scale_2")
        query = add.query
        params = honour_only(query, *honoured)
        assert isinstance(params, VideoParams)
        check_image_count(query, least=self._min_images, most=self._max_images)
        size = output_size(params, self.cell, default_size(self.card))
        default_fps = FPS_OF_5B if self._is_5b else FPS
        fps = params.fps or default_fps
        frames = frame_count(params, default_frames(self.card), fps, self.vae.frame_stride, size[0] * size[1])

        def as_frame(image: Image.Image) -> GivenFrame:
            processor = self.processors.get("image_processor")
            pixels = processor(images=image, return_tensors="pt").pixel_values if processor else None
            return GivenFrame(resized(image, size), for_image_encoder=pixels)

        images = InputImages(family=[read_image(number, file, as_frame) for number, file in enumerate(query.images)])
        return self.make_plan(add, size, self._guidance(query, params), images, frames=frames, fps=fps)

    def count_tokens(self, prompt: str) -> int:
        return super().count_tokens(prompt_clean(prompt))

    def text_tokens(self, prompt_tokens: int, images: InputImages) -> int:
        return 0  # the text is read in cross attention

    def noise_dtype(self, plan: Plan) -> torch.dtype:
        return torch.float32

    def encode_prompt(self, prompt: str, images: Sequence[Image.Image]) -> Inputs:
        text, _ = self.pipeline.encode_prompt(
            prompt, do_classifier_free_guidance=False, max_sequence_length=self.max_text, device=self.device
        )
        return {"text": text[0]}

    def encode(self, plan: Plan, adapter: Adapter) -> Inputs:
        inputs = super().encode(plan, adapter)
        given = plan.images.family
        if not given:
            return inputs
        frames = [pixels_of(frame.image)[:, None] for frame in given]
        if self._is_5b:
            inputs["first_frame"] = self.vae.encode(frames[0])
            return inputs
        if self._has_image_encoder:
            pixels = torch.cat([frame.for_image_encoder for frame in given]).to(self.device, self.dtype)
            inputs["image_embeds"] = self.models["image_encoder"](pixels, output_hidden_states=True).hidden_states[-2]
        inputs["condition"] = self._condition(frames, plan.diffusion_params.latent_shape)
        return inputs

    def _guidance(self, query: Query, params: VideoParams) -> Guidance:
        """As in diffusers, a request's `guidance_scale` holds for both transformers unless it gives a second."""
        scale = given_or(params.guidance_scale, self.card.guidance_scale or GUIDANCE)
        second_scale = params.guidance_scale_2
        if scale <= 1 and second_scale is not None:
            warn("guidance_scale_2", "has no effect with this guidance_scale")
        if params.guidance_scale is None and second_scale is None:
            second_scale = self.card.guidance_scale_2
        guidance = classifier_free_guidance(
            query, "guidance_scale", scale, guided=scale > 1, default_negative=self.card.negative_prompt
        )
        return replace(guidance, second_scale=second_scale)

    def _condition(self, frames: Sequence[Tensor], latent_shape: tuple[int, ...]) -> Tensor:
        """Returns a mask of the given frames, and then the latents of a grey video that has those frames."""
        _, latent_frames, height, width = latent_shape
        stride = self.vae.frame_stride
        num_frames = (latent_frames - 1) * stride + 1
        video = frames[0].new_zeros(3, num_frames, *frames[0].shape[2:], device=self.device)
        # The mask has `stride` channels for each latent frame. The first latent frame holds only one frame.
        is_given = torch.zeros(latent_frames * stride, device=self.device)
        video[:, :1] = frames[0]
        is_given[:stride] = 1
        if len(frames) > 1:
            video[:, -1:] = frames[1]
            is_given[-1] = 1
        mask = is_given.view(latent_frames, stride).T[..., None, None].expand(-1, -1, height, width)
        return torch.cat([mask, self.vae.encode(video)])
