"""BAGEL's two stages. The first prefills the prompt and may generate text, and the second denoises."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from torch import Tensor

from omni_backend.config.params import ImageParams
from omni_backend.config.roles import Role
from omni_backend.config.settings import StageConfig
from omni_backend.kv.sequences import SequenceSpec, Span
from omni_backend.loading.adapters import peft_adapters
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.weights import open_weights
from omni_backend.messages import Add
from omni_backend.models.bagel.guidance import STEPS, Guidance, sigmas
from omni_backend.models.bagel.model import ADAPTABLE, BagelForDenoising, BagelForText
from omni_backend.models.bagel.prompt import InputImage, PromptParts, Templates, load_tokenizer_and_marks
from omni_backend.models.bagel.vision import CELL, PATCH_VALUES, Vae
from omni_backend.ops.device import Placement, upload
from omni_backend.runners.autoregressive import TextGenerator
from omni_backend.runners.base import Runner, RunnerSpec
from omni_backend.runners.diffusion import VAE_WORKSPACE_BYTES, DenoiseState, LatentSpec
from omni_backend.runners.model_runner import ModelRunner
from omni_backend.runners.paged_diffusion import PagedDiffusionRunner, StepConstants, denoiser_spec
from omni_backend.runners.prefill import (
    PrefillRunner,
    Prompt,
    TokenLayout,
    decode_positions_by_span,
    positions_by_span,
    spans_in,
    token_indices,
)
from omni_backend.scheduler.output import ScheduledSequence

WEIGHTS_STEM = "ema"
MAX_SEQS = 3  # `Guidance` describes a request's sequences.
PROMPT_BATCHED_TOKENS = 8192  # the largest input image has 4902 tokens, which must fit in one step


class BagelPrompt(PrefillRunner):
    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        tokenizer, self._marks = load_tokenizer_and_marks(checkpoint)
        weights = open_weights(checkpoint, placement, stem=WEIGHTS_STEM)
        self._model = BagelForText(checkpoint, weights, placement)
        self._vae = Vae(checkpoint, "encoder", placement)
        self._device = placement.device
        self.text_generator = TextGenerator(tokenizer, self._model.vocab_size)
        self._templates = Templates(
            self.text_generator,
            self._marks,
            max_side=self._model.embed_latents.max_pixels_per_side,
            max_vision_side=self._model.vision_encoder.max_pixels_per_side,
            vision_cell=self._model.vision_encoder.patch_size,
        )
        self.spec = RunnerSpec.paged(
            ModelRunner(self._model, peft_adapters(checkpoint, weights, ADAPTABLE)),
            self._vae,
            max_model_len=self._model.config.max_position_embeddings,
            vocab_size=self._model.vocab_size,
            max_seqs=MAX_SEQS,
            max_num_batched_tokens=PROMPT_BATCHED_TOKENS,
            workspace_bytes=VAE_WORKSPACE_BYTES,
        )

    def first_prompt(self, add: Add) -> Prompt:
        return self._templates.first_prompt(add.query)

    def next_prompt(self, add: Add, prompt: Prompt, generated: Sequence[int]) -> Prompt:
        assert isinstance(add.query.params, ImageParams)
        return self._templates.prompt_with_thought(add.query.params, prompt, generated)

    def embed(self, tokens: Tensor) -> Tensor:
        return self._model.embed_tokens(tokens)

    def token_layout(self, prompt: Prompt, scheduled: ScheduledSequence) -> TokenLayout:
        parts: PromptParts = prompt.family
        seq = prompt.seqs[scheduled.index]
        is_latent = np.zeros(len(scheduled.tokens), bool)
        for span, tokens, cached in spans_in(scheduled, seq):
            if parts.image(span).is_for_vae:
                # The span's first and last tokens are image marks, which are text. A cache hit has skipped the first.
                first_patch = tokens.start if cached else tokens.start + 1
                is_latent[first_patch : tokens.stop - 1] = True
        cos_sin = self._model.cos_sin(positions_by_span(seq, token_indices(scheduled)))
        return TokenLayout(cos_sin, second_branch=is_latent if is_latent.any() else None)

    def encode(self, prompt: Prompt, span: Span) -> Tensor:
        parts: PromptParts = prompt.family
        marks = self.embed(upload(self._marks.image, self._device))
        return torch.cat([marks[:1], self._encode_image(parts.image(span)), marks[1:]])

    def encode_largest(self, tokens: int) -> None:
        side = self._model.embed_latents.max_pixels_per_side
        self._encode_image(InputImage(torch.zeros(3, side, side), CELL, noise=torch.zeros(1)))
        encoder = self._model.vision_encoder
        side = encoder.max_pixels_per_side
        self._encode_image(InputImage(torch.zeros(3, side, side), encoder.patch_size))

    def decode_cos_sin(self, seqs: Sequence[SequenceSpec], indices: Sequence[int]) -> Tensor:
        return self._model.cos_sin(decode_positions_by_span(seqs, indices))

    def compute_logits(self, hidden: Tensor) -> Tensor:
        return self._model.compute_logits(hidden)

    def _encode_image(self, image: InputImage) -> Tensor:
        pixels = (upload(image.pixels, self._device) / 255 - 0.5) / 0.5
        if not image.is_for_vae:
            return self._model.vision_encoder(pixels)
        latents = self._vae.encode(pixels, upload(image.noise, self._device))
        zero_timestep_embedding = self._model.embed_latents.times(torch.zeros(1))
        return self._model.embed_latents(latents, zero_timestep_embedding)


class BagelDenoiser(PagedDiffusionRunner):
    """Denoises latents that are laid out as patches, in the shape [rows, columns, values]."""

    cell = CELL
    latent_axes = (0, 1)

    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        super().__init__(FlowMatchEulerDiscreteScheduler(), placement)
        _, marks = load_tokenizer_and_marks(checkpoint)
        weights = open_weights(checkpoint, placement, stem=WEIGHTS_STEM)
        self._model = BagelForDenoising(checkpoint, weights, placement, marks.image)
        self._vae = Vae(checkpoint, "decoder", placement)
        self.max_side = self._model.embed_latents.max_pixels_per_side
        self.spec = denoiser_spec(
            ModelRunner(self._model, peft_adapters(checkpoint, weights, ADAPTABLE)),
            self._vae,
            max_model_len=self._model.config.max_position_embeddings,
            max_seqs=MAX_SEQS,
        )

    def latent_spec(self, add: Add) -> LatentSpec:
        params = add.query.params
        assert isinstance(params, ImageParams)
        rows = add.facts["height"] // CELL
        columns = add.facts["width"] // CELL
        return LatentSpec(
            latent_shape=(rows, columns, PATCH_VALUES),
            tokens=rows * columns + 2,  # with a mark at each end
            steps=params.num_inference_steps or STEPS,
            # BAGEL's guidance is not a weighted sum, so only the number of these weights is used.
            weights=(1.0,) * len(add.seqs),
            family=Guidance.of(params, edits=bool(add.seqs[0].spans)),
        )

    def noise(self, add: Add, spec: LatentSpec) -> Tensor:
        """Samples the noise as the reference implementation does.

        There, one generator first samples the input images' latents, and then the noise. So this generator skips as
        many values as the input images took.
        """
        generator = torch.Generator().manual_seed(add.query.seed)
        torch.randn(add.facts.get("input_noise_values", 0), generator=generator)
        return torch.randn((add.index + 1, *spec.latent_shape), generator=generator)[-1].clone()

    def set_steps(self, schedule: Any, params: ImageParams, spec: LatentSpec) -> None:
        schedule.set_timesteps(sigmas=sigmas(params).tolist())

    def step_constants(self, task: DenoiseState) -> StepConstants:
        # All the tokens of the image share the position that follows the prompt.
        positions = decode_positions_by_span(task.seqs, [len(seq.tokens) for seq in task.seqs])
        cos_sin = self._model.cos_sin(positions).repeat_interleave(task.spec.tokens, dim=1)
        times = self._model.embed_latents.times(task.schedule.sigmas[:-1])
        is_latent = np.ones(task.spec.tokens, bool)
        is_latent[[0, -1]] = False  # the marks are text
        return StepConstants(cos_sin, times, second_branch=is_latent)

    def embed(self, task: DenoiseState) -> Tensor:
        times: Tensor = task.constants.family
        return self._model.embed_image(task.latents, times[task.step])

    def predict(self, task: DenoiseState, hidden: Tensor) -> Tensor:
        return self._model.predict(hidden).reshape(-1, *task.spec.latent_shape)

    def active_seqs(self, task: DenoiseState) -> int:
        guidance: Guidance = task.spec.family
        return len(task.seqs) if guidance.applies(task.schedule.sigmas[task.step]) else 1

    def guide(self, task: DenoiseState, seqs: Tensor) -> Tensor:
        guidance: Guidance = task.spec.family
        return guidance.apply(seqs)

    def decode(self, latents: Tensor) -> Tensor:
        return self._vae.decode(latents)


def load(checkpoint: Checkpoint, role: Role, placement: Placement, config: StageConfig) -> Runner[Any]:
    return BagelPrompt(checkpoint, placement) if role.produces else BagelDenoiser(checkpoint, placement)
