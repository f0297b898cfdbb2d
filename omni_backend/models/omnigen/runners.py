"""OmniGen's prompt stage and denoising stage.

The prompt never attends to the noisy image, so the prompt's keys and values are computed once for all steps.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from diffusers import AutoencoderKL, FlowMatchEulerDiscreteScheduler
from torch import Tensor

from omni_backend.config.roles import Role
from omni_backend.config.settings import StageConfig
from omni_backend.errors import StartError
from omni_backend.kv.sequences import Span
from omni_backend.loading.adapters import peft_adapters
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.pretrained import load_pretrained
from omni_backend.loading.tokenizer import load_tokenizer
from omni_backend.loading.weights import DIFFUSERS, open_weights
from omni_backend.messages import Add
from omni_backend.models.omnigen.model import ADAPTABLE, OmniGenModel
from omni_backend.models.omnigen.prompt import CELL, PATCH, VAE_SCALE, InputImage, Templates, latent_spec_of
from omni_backend.ops.device import Placement, upload
from omni_backend.runners.base import Runner, RunnerSpec
from omni_backend.runners.diffusion import VAE_WORKSPACE_BYTES, DenoiseState, LatentSpec
from omni_backend.runners.model_runner import ModelRunner
from omni_backend.runners.paged_diffusion import PagedDiffusionRunner, StepConstants, denoiser_spec
from omni_backend.runners.prefill import PrefillRunner, Prompt, TokenLayout, token_indices
from omni_backend.scheduler.output import ScheduledSequence

MAX_SEQS = 3  # Guidance uses up to three sequences: the prompt, the negative prompt, and the input images alone.
LARGEST_IMAGE_TOKENS = 4096


@dataclass(frozen=True)
class PromptImages:
    by_digest: dict[bytes, InputImage]
    # An input image appears in two sequences, with different noise. Its VAE posterior is kept here, so that it is
    # encoded once. The key is `id(image.pixels)`.
    posteriors: dict[int, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Times:
    tokens: Tensor  # [steps, 1, hidden_size]
    modulations: Tensor  # [steps, 2, hidden_size]: the shift and the scale of the last norm


class OmniGenPrompt(PrefillRunner):
    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        model_runner, self._vae = _load(checkpoint, placement, denoises=False)
        self._model = model_runner.model
        self._device = placement.device
        self._templates = Templates(load_tokenizer(checkpoint.folder / "tokenizer"), self._model.config)
        self.spec = RunnerSpec.paged(
            model_runner,
            self._vae,
            max_model_len=self._model.config.max_position_embeddings,
            max_seqs=MAX_SEQS,
            max_num_batched_tokens=LARGEST_IMAGE_TOKENS,
            workspace_bytes=VAE_WORKSPACE_BYTES,
        )

    def first_prompt(self, add: Add) -> Prompt:
        seqs, images = self._templates.seqs(add)
        return Prompt(seqs, PromptImages(images))

    def embed(self, tokens: Tensor) -> Tensor:
        return self._model.embed_tokens(tokens)

    def token_layout(self, prompt: Prompt, scheduled: ScheduledSequence) -> TokenLayout:
        seq = prompt.seqs[scheduled.index]
        positions = (token_indices(scheduled) + seq.first_position).clamp(min=0)
        return TokenLayout(self._model.cos_sin(positions, seq.variant))

    def encode(self, prompt: Prompt, span: Span) -> Tensor:
        images: PromptImages = prompt.family
        image = images.by_digest[span.digest]
        if id(image.pixels) not in images.posteriors:
            images.posteriors[id(image.pixels)] = self._posterior(image.pixels)
        posterior = images.posteriors[id(image.pixels)]
        latents = posterior.mean + posterior.std * upload(image.noise, self._device)
        return self._model.embed_latents(latents * self._vae.config.scaling_factor, is_input_image=True)

    def encode_largest(self, tokens: int) -> None:
        side = min(math.ceil(tokens**0.5), self._model.config.pos_embed_max_size) * CELL
        self._posterior(torch.zeros(3, side, side))

    def _posterior(self, pixels: Tensor) -> Any:
        normalized = upload((pixels[None] / 255 - 0.5) / 0.5, self._device)
        return self._vae.encode(normalized.to(self._vae.dtype)).latent_dist


class OmniGenDenoiser(PagedDiffusionRunner):
    cell = CELL
    min_seqs = 2

    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        settings = checkpoint.read_json("scheduler/scheduler_config.json")
        if settings.get("_class_name") != "FlowMatchEulerDiscreteScheduler" or settings.get("stochastic_sampling"):
            raise StartError("model: OmniGen needs a FlowMatchEulerDiscreteScheduler without stochastic_sampling")
        super().__init__(FlowMatchEulerDiscreteScheduler.from_config(settings), placement)
        model_runner, self._vae = _load(checkpoint, placement, denoises=True)
        self._model = model_runner.model
        config = self._model.config
        self.max_side = config.pos_embed_max_size * CELL
        self.spec = denoiser_spec(
            model_runner, self._vae, max_model_len=config.max_position_embeddings, max_seqs=MAX_SEQS
        )

    def latent_spec(self, add: Add) -> LatentSpec:
        return latent_spec_of(add.query, self._model.config, with_images=any(seq.spans for seq in add.seqs))

    def step_constants(self, task: DenoiseState) -> StepConstants:
        cos_sins = []
        for seq in task.seqs:
            positions = torch.arange(task.spec.tokens) + len(seq.tokens) + seq.first_position
            cos_sins.append(self._model.cos_sin(positions, seq.variant))
        tokens, modulations = self._model.embed_times(upload(task.schedule.timesteps, self.device))
        # The time token comes first, and does not attend to the image.
        return StepConstants(torch.cat(cos_sins, dim=1), Times(tokens, modulations), causal=1)

    def embed(self, task: DenoiseState) -> Tensor:
        times: Times = task.constants.family
        patches = self._model.embed_latents(task.latents[None], is_input_image=False)
        return torch.cat([times.tokens[task.step], patches])

    def predict(self, task: DenoiseState, hidden: Tensor) -> Tensor:
        times: Times = task.constants.family
        return self._model.predict(hidden[:, 1:], times.modulations[task.step], task.spec.latent_shape)

    def decode(self, latents: Tensor) -> Tensor:
        scaled = latents[None].to(self._vae.dtype) / self._vae.config.scaling_factor
        return self._vae.decode(scaled).sample[0]


def _load(checkpoint: Checkpoint, placement: Placement, denoises: bool) -> tuple[ModelRunner[OmniGenModel], Any]:
    """Loads the transformer, and the half of the VAE that this stage runs."""
    weights = open_weights(checkpoint, placement, "transformer", DIFFUSERS)
    model = OmniGenModel(checkpoint.read_json("transformer/config.json"), weights, placement, denoises)
    # SDXL's VAE overflows in float16.
    vae_dtype = torch.float32 if placement.dtype is torch.float16 else placement.dtype
    unused_half = "encoder" if denoises else "decoder"
    vae = load_pretrained(
        AutoencoderKL,
        checkpoint,
        "vae",
        placement.device,
        vae_dtype,
        prepare=lambda vae: delattr(vae, unused_half),
        channels_last=True,
    )
    vae_scale = 2 ** (len(vae.config.block_out_channels) - 1)
    if model.config.patch_size != PATCH or vae_scale != VAE_SCALE:
        raise StartError(f"model: OmniGen needs a patch_size of {PATCH} and a VAE that scales by {VAE_SCALE}")
    return ModelRunner(model, peft_adapters(checkpoint, weights, ADAPTABLE)), vae


def load(checkpoint: Checkpoint, role: Role, placement: Placement, config: StageConfig) -> Runner[Any]:
    return OmniGenPrompt(checkpoint, placement) if role.produces else OmniGenDenoiser(checkpoint, placement)
