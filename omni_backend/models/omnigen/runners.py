"""OmniGen's two stages. Its prompt never attends to the noisy image, so the prompt's KV is computed once."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from torch import Tensor
from torch.nn import functional as F

from omni_backend.config.roles import Role
from omni_backend.config.settings import StageConfig
from omni_backend.errors import StartError
from omni_backend.kv.sequences import Span
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.tokenizer import load_tokenizer
from omni_backend.messages import Add
from omni_backend.models.omnigen.backbone import Backbone
from omni_backend.models.omnigen.prompt import CELL, PATCH, Templates, latent_spec_of
from omni_backend.ops.device import Placement, upload
from omni_backend.runners.base import Runner
from omni_backend.runners.diffusion import DenoiseState, LatentSpec
from omni_backend.runners.paged_diffusion import PagedDiffusionRunner, StepConstants
from omni_backend.runners.prefill import PrefillRunner, Prompt, Tokens
from omni_backend.scheduler.output import ScheduledSequence


@dataclass(frozen=True)
class Times:
    tokens: Tensor  # [steps, 1, width]
    modulations: Tensor  # [steps, 2, width]: the shift and scale of the model's `norm_out`


def _describe(runner: Runner[Any], backbone: Backbone) -> None:
    runner.describe(backbone.stack, backbone.model, backbone.vae)
    runner.max_model_len = backbone.config.max_position_embeddings
    runner.max_seqs = 3


class OmniGenPrompt(PrefillRunner):
    max_num_batched_tokens = 4096  # the largest input image

    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        self._backbone = Backbone(checkpoint, placement, draws=False)
        self.stack = self._backbone.stack
        tokenizer = load_tokenizer(checkpoint.folder / "tokenizer")
        self._templates = Templates(tokenizer, self._backbone.config)
        _describe(self, self._backbone)

    def first(self, add: Add) -> Prompt:
        seqs, images = self._templates.seqs(add)
        return Prompt(seqs, (images, {}))

    def embed(self, prompt: Prompt, scheduled: ScheduledSequence) -> Tokens:
        backbone = self._backbone
        seq = prompt.seqs[scheduled.index]
        hidden = backbone.model.embed_tokens(upload(scheduled.tokens, backbone.device))
        positions = (torch.arange(len(scheduled.tokens)) + scheduled.start + seq.first_position).clamp(min=0)
        return Tokens(hidden, backbone.cos_sin(positions, seq.variant))

    def encode_largest(self, tokens: int) -> None:
        side = min(math.ceil(tokens**0.5), self._backbone.config.pos_embed_max_size) * CELL
        self._posterior(torch.zeros(3, side, side))

    def _posterior(self, pixels: Tensor) -> Any:
        backbone = self._backbone
        return backbone.vae.encode(
            upload((pixels[None] / 255 - 0.5) / 0.5, backbone.device).to(backbone.vae_dtype)
        ).latent_dist

    def encode(self, prompt: Prompt, span: Span) -> Any:
        images, posteriors = prompt.family  # an image stands in two rows, with other noise, and is encoded once
        backbone = self._backbone
        image = images[span.digest]
        if id(image.pixels) not in posteriors:
            posteriors[id(image.pixels)] = self._posterior(image.pixels)
        posterior = posteriors[id(image.pixels)]
        latents = (
            posterior.mean + posterior.std * upload(image.noise, backbone.device)
        ) * backbone.vae.config.scaling_factor
        return backbone.model.patch_embedding(latents.to(backbone.dtype), is_input_image=True)[0]


class OmniGenDenoiser(PagedDiffusionRunner):
    cell = CELL
    min_seqs = 2

    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        settings = checkpoint.read_json("scheduler/scheduler_config.json")
        if settings.get("_class_name") != "FlowMatchEulerDiscreteScheduler" or settings.get("stochastic_sampling"):
            raise StartError("model: OmniGen needs a FlowMatchEulerDiscreteScheduler without stochastic_sampling")
        super().__init__(FlowMatchEulerDiscreteScheduler.from_config(settings), placement)
        self._backbone = Backbone(checkpoint, placement, draws=True)
        self.stack = self._backbone.stack
        self.saturation = self._backbone.stack.saturation
        self.max_side = self._backbone.config.pos_embed_max_size * CELL
        _describe(self, self._backbone)

    def latent_spec(self, add: Add) -> LatentSpec:
        return latent_spec_of(add.query, self._backbone.config, with_images=any(seq.spans for seq in add.seqs))

    def step_constants(self, task: DenoiseState) -> StepConstants:
        model = self._backbone.model
        places = torch.arange(task.spec.tokens)
        cos_sins = [self._backbone.cos_sin(places + len(r.tokens) + r.first_position, r.variant) for r in task.seqs]
        time = model.time_proj(upload(task.schedule.timesteps, self.device)).to(self.dtype)
        modulations = model.norm_out.linear(model.norm_out.silu(model.t_embedder(time))).unflatten(1, (2, -1))
        # The time token does not see the image.
        return StepConstants(torch.cat(cos_sins, dim=1), Times(model.time_token(time)[:, None], modulations), causal=1)

    def embed(self, task: DenoiseState) -> Tensor:
        patches = self._backbone.model.patch_embedding(task.latents[None].to(self.dtype), is_input_image=False)[0]
        return torch.cat([task.constants.family.tokens[task.step], patches])

    def predict(self, task: DenoiseState, hidden: Tensor) -> Tensor:
        model = self._backbone.model
        (shift, scale) = task.constants.family.modulations[task.step]
        normed = model.norm_out.norm(F.rms_norm(hidden[:, 1:], hidden.shape[2:], model.norm.weight, model.norm.eps))
        channels, height, width = task.spec.latent_shape
        patches = model.proj_out(shift.addcmul(normed, 1 + scale))
        patches = patches.reshape(-1, height // PATCH, width // PATCH, PATCH, PATCH, channels)
        return patches.permute(0, 5, 1, 3, 2, 4).reshape(-1, channels, height, width)

    def decode(self, latents: Tensor) -> Tensor:
        vae = self._backbone.vae
        pixels: Tensor = vae.decode(latents[None].to(self._backbone.vae_dtype) / vae.config.scaling_factor).sample[0]
        return pixels


def load(checkpoint: Checkpoint, role: Role, placement: Placement, config: StageConfig) -> Runner[Any]:
    return OmniGenPrompt(checkpoint, placement) if role.produces else OmniGenDenoiser(checkpoint, placement)
