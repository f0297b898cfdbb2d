"""Runs the layers before and after Wan's blocks, and chooses one of Wan 2.2's two transformers for each step."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import diffusers
import torch
from torch import Tensor
from torch.nn import functional as F

from omni_backend.errors import StartError
from omni_backend.loading.weights import Weights
from omni_backend.models.wan.encoder import WanEncoder, default_frames, default_size
from omni_backend.models.wan.model import WanModel
from omni_backend.ops.device import Placement, upload
from omni_backend.runners.dit.denoiser import Denoiser
from omni_backend.runners.dit.load import load_stage
from omni_backend.runners.dit.packing import DitSequence, Segment
from omni_backend.runners.dit.positions import ROPE_THETA, position_grid, rope_cos_sin
from omni_backend.runners.dit.state import DitState
from omni_backend.runners.vae import Vae

SCHEDULERS = ("UniPCMultistepScheduler", "FlowMatchEulerDiscreteScheduler")
# These are one sequence's inputs to cross attention: the text, and in some checkpoints the input image.
Contexts = tuple[Tensor, ...]


class _Constants(NamedTuple):
    cos_sin: Tensor
    contexts: dict[str, list[Contexts]]  # by the transformer's name


class WanDenoiser(Denoiser[WanModel]):
    diffusers_class = diffusers.WanTransformer3DModel
    block_lists = ("blocks",)
    in_float32 = ("scale_shift_table", "condition_embedder.time_embedder")

    def build_model(self, weights: Sequence[Weights], placement: Placement) -> WanModel:
        scheduler = self.index.get("scheduler") or [""]
        if scheduler[-1] not in SCHEDULERS:
            raise StartError("model: Wan needs a UniPCMultistepScheduler or a FlowMatchEulerDiscreteScheduler")
        if tuple(self.config.patch_size) != (1, 2, 2) or not self.config.cross_attn_norm:
            raise StartError("model: Wan needs cross_attn_norm, and a patch_size of 1, 2, 2")
        has_boundary = self.index.get("boundary_ratio") is not None
        if has_boundary != ("transformer_2" in self.transformers):
            raise StartError("model: Wan needs a boundary_ratio and a transformer_2, or neither")
        return WanModel(self.config, weights, placement)

    def default_request_tokens(self, vae: Vae) -> int:
        width, height = default_size(self.card)
        cell = vae.scale * self.patch
        latent_frames = (default_frames(self.card) - 1) // vae.frame_stride + 1
        # The default request uses classifier-free guidance, so it has two sequences.
        return 2 * latent_frames * (width // cell) * (height // cell)

    def set_steps(self, task: DitState) -> None:
        if task.params.flow_shift is not None:
            config = task.schedule.config
            option = "flow_shift" if "flow_shift" in config else "shift"
            task.schedule = task.schedule.from_config(config, **{option: task.params.flow_shift})
        task.schedule.set_timesteps(task.diffusion_params.steps)

    def layers(self, task: DitState) -> range:
        blocks = self.model.low_noise_blocks if self._is_low_noise_step(task) else self.model.high_noise_blocks
        return blocks.indices

    def begin(self, task: DitState) -> _Constants:
        _, frames, height, width = task.spec.latent_shape
        head_dim = self.config.attention_head_dim
        side_dim = head_dim // 6 * 2
        axis_dims = (head_dim - 2 * side_dim, side_dim, side_dim)
        positions = position_grid(range(frames), range(height // 2), range(width // 2))
        return _Constants(
            cos_sin=rope_cos_sin(positions, axis_dims, ROPE_THETA, self.device),
            contexts={name: self._embed_contexts(task, outer) for name, outer in self.transformers.items()},
        )

    def sequences(self, task: DitState) -> list[DitSequence]:
        name = self._transformer_name(task)
        outer = self.transformers[name]
        latents = task.latents
        if "condition" in task.inputs:
            latents = torch.cat([latents, task.inputs["condition"]])
        video = outer.patch_embedding(latents.to(self.dtype)).flatten(1).T
        segments, times = self._segments(task)
        conditioning = outer.condition_embedder.time_proj(F.silu(self._embed_times(outer, times)))
        constants: _Constants = task.constants
        return [
            DitSequence(
                hidden=video, cos_sin=constants.cos_sin, conditioning=conditioning, segments=segments, contexts=contexts
            )
            for contexts in constants.contexts[name]
        ]

    def predict(self, task: DitState, hidden: Sequence[Tensor]) -> Tensor:
        """Predicts all frames with the current timestep.

        A first frame that the request supplies has timestep 0 in the blocks. Its prediction is discarded, so the
        mismatch does not matter.
        """
        outer = self.transformers[self._transformer_name(task)]
        channels, frames, height, width = task.spec.latent_shape
        shift, scale = outer.scale_shift_table[0] + self._embed_times(outer, [_timestep(task)])
        weight = (1 + scale).to(self.dtype)
        bias = shift.to(self.dtype)
        projected = [outer.proj_out(F.layer_norm(x, bias.shape, weight, bias, self.config.eps)) for x in hidden]
        patches = torch.stack(projected).view(-1, frames, height // 2, width // 2, 2, 2, channels)
        return patches.permute(0, 6, 1, 2, 4, 3, 5).reshape(-1, channels, frames, height, width)

    def guidance_scale(self, task: DitState) -> float:
        second_scale = task.diffusion_params.second_scale
        if second_scale is not None and self._is_low_noise_step(task):
            return second_scale
        return super().guidance_scale(task)

    def _is_low_noise_step(self, task: DitState) -> bool:
        """Tells whether the request's current step belongs to the second transformer, the low-noise expert."""
        ratio = self.index.get("boundary_ratio")
        if ratio is None:
            return False
        schedule = task.schedule
        return bool(schedule.timesteps[task.step] < ratio * schedule.config.num_train_timesteps)

    def _transformer_name(self, task: DitState) -> str:
        return "transformer_2" if self._is_low_noise_step(task) else "transformer"

    def _embed_contexts(self, task: DitState, outer: Any) -> list[Contexts]:
        embedder = outer.condition_embedder
        texts = [embedder.text_embedder(text.to(self.dtype)) for text in task.texts]
        if "image_embeds" not in task.inputs:
            return [(text,) for text in texts]
        image = embedder.image_embedder(task.inputs["image_embeds"].to(self.dtype))[0]
        return [(text, image) for text in texts]

    def _segments(self, task: DitState) -> tuple[tuple[Segment, ...], list[float]]:
        """Splits the video's tokens into segments that share a timestep, and returns the segments and their timesteps.

        A first frame that the request supplies has no noise, so it is a segment of its own with timestep 0.
        """
        _, frames, height, width = task.spec.latent_shape
        frame_tokens = height * width // 4
        if "first_frame" in task.inputs:
            return (Segment(frame_tokens), Segment((frames - 1) * frame_tokens)), [0.0, _timestep(task)]
        return (Segment(frames * frame_tokens),), [_timestep(task)]

    def _embed_times(self, outer: Any, times: list[float]) -> Tensor:
        embedder = outer.condition_embedder
        return embedder.time_embedder(embedder.timesteps_proj(upload(times, self.device))).to(self.dtype)


def _timestep(task: DitState) -> float:
    return float(task.schedule.timesteps[task.step])


load = partial(load_stage, WanEncoder, WanDenoiser, video=True)
