"""SenseNova's prompt stage and denoising stage. The model has no VAE, so its latents are the image's pixels."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from torch import Tensor
from torch.nn import functional as F
from transformers import Qwen2Tokenizer

from omni_backend.config.params import ImageParams
from omni_backend.config.roles import Role
from omni_backend.config.settings import StageConfig
from omni_backend.kv.sequences import SequenceSpec, Span
from omni_backend.loading.adapters import peft_adapters
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.weights import open_weights
from omni_backend.messages import Add
from omni_backend.models.sensenova.config import cell_size, read_config
from omni_backend.models.sensenova.model import ADAPTABLE, SenseNovaImageModel, SenseNovaTextModel
from omni_backend.models.sensenova.prompt import SIDE, PromptInputs, Templates, guidance_weights
from omni_backend.models.sensenova.rope import grid_positions
from omni_backend.ops.device import Placement, upload
from omni_backend.runners.autoregressive import TextGenerator
from omni_backend.runners.base import Runner, RunnerSpec
from omni_backend.runners.diffusion import DenoiseState, LatentSpec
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

MAX_SEQS = 3  # Guidance uses up to three sequences: the prompt, the input images alone, and an empty prompt.
LARGEST_IMAGE_TOKENS = 4096
WORKSPACE_BYTES = 1 << 30  # This is less than other families need, since SenseNova has no VAE.

# These are the defaults of SenseNova's reference scripts.
STEPS = 50
FLOW_SHIFT = 3.0
MIN_SIGMA = 0.02  # `velocity` divides by sigma, and this is the lower bound of that divisor.
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


class SenseNovaPrompt(PrefillRunner):
    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        config = read_config(checkpoint)
        weights = open_weights(checkpoint, placement)
        self._model = SenseNovaTextModel(config, weights, placement)
        self._cell = cell_size(config)
        vocab_size = self._model.config.vocab_size
        self.text_generator = TextGenerator(Qwen2Tokenizer.from_pretrained(checkpoint.folder), vocab_size)
        self._templates = Templates(self.text_generator, self._cell)
        self.spec = RunnerSpec.paged(
            ModelRunner(self._model, peft_adapters(checkpoint, weights, ADAPTABLE)),
            max_model_len=self._model.config.max_position_embeddings,
            vocab_size=vocab_size,
            max_seqs=MAX_SEQS,
            max_num_batched_tokens=2 * LARGEST_IMAGE_TOKENS,
            workspace_bytes=WORKSPACE_BYTES,
        )

    def first_prompt(self, add: Add) -> Prompt:
        return self._templates.first_prompt(add.query, self.max_model_len)

    def next_prompt(self, add: Add, prompt: Prompt, generated: Sequence[int]) -> Prompt:
        return self._templates.after_reasoning(prompt, generated)

    def embed(self, tokens: Tensor) -> Tensor:
        return self._model.embed_tokens(tokens)

    def token_layout(self, prompt: Prompt, scheduled: ScheduledSequence) -> TokenLayout:
        inputs: PromptInputs = prompt.family
        seq = prompt.seqs[scheduled.index]
        positions = _text_positions(positions_by_span(seq, token_indices(scheduled)))
        for part in spans_in(scheduled, seq):
            _, height, width = inputs.pixels[part.span.digest].shape
            grid = grid_positions(height // self._cell, width // self._cell)
            positions[part.tokens, 1:] = grid[part.cached :]
        return TokenLayout(self._model.cos_sin(positions))

    def decode_cos_sin(self, seqs: Sequence[SequenceSpec], indices: Sequence[int]) -> Tensor:
        return self._model.cos_sin(_text_positions(decode_positions_by_span(seqs, indices)))

    def compute_logits(self, hidden: Tensor) -> Tensor:
        return self._model.compute_logits(hidden)

    def encode(self, prompt: Prompt, span: Span) -> Tensor:
        inputs: PromptInputs = prompt.family
        return self._embed_image(inputs.pixels[span.digest])

    def encode_largest(self, tokens: int) -> None:
        side = min(math.ceil(tokens**0.5) * self._cell, SIDE)
        self._embed_image(torch.zeros(3, side, side))

    def _embed_image(self, pixels: Tensor) -> Tensor:
        placement = self._model.placement
        mean, std = upload([IMAGENET_MEAN, IMAGENET_STD], placement.device)[..., None, None]
        normalized = (upload(pixels, placement.device) / 255 - mean) / std
        return self._model.embed_pixels(normalized.to(placement.dtype))


class SenseNovaDenoiser(PagedDiffusionRunner):
    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        super().__init__(FlowMatchEulerDiscreteScheduler(), placement)
        self._config = read_config(checkpoint)
        weights = open_weights(checkpoint, placement)
        self._model = SenseNovaImageModel(self._config, weights, placement)
        self.cell = cell_size(self._config)
        self.spec = denoiser_spec(
            ModelRunner(self._model, peft_adapters(checkpoint, weights, ADAPTABLE)),
            max_model_len=self._model.config.max_position_embeddings,
            max_seqs=MAX_SEQS,
            workspace_bytes=WORKSPACE_BYTES,
        )

    def latent_spec(self, add: Add) -> LatentSpec:
        params = add.query.params
        assert isinstance(params, ImageParams)
        height = params.height or add.facts.get("height", SIDE)
        width = params.width or add.facts.get("width", SIDE)
        prompt_weight, *other_weights = guidance_weights(params, with_images=bool(add.seqs[0].spans))
        return LatentSpec(
            latent_shape=(3, height, width),
            tokens=height * width // self.cell**2,
            steps=params.num_inference_steps or STEPS,
            weights=(prompt_weight, *(weight for weight in other_weights if weight)),
        )

    def noise(self, add: Add, spec: LatentSpec) -> Tensor:
        return super().noise(add, spec) * self._noise_scale(spec)

    def set_steps(self, schedule: Any, params: ImageParams, spec: LatentSpec) -> None:
        schedule.set_shift(params.flow_shift or FLOW_SHIFT)
        super().set_steps(schedule, params, spec)

    def step_constants(self, task: DenoiseState) -> StepConstants:
        time_embeddings = self._model.embed_time(1 - task.schedule.sigmas[:-1])
        if self._model.embed_noise_scale:
            relative_scale = self._noise_scale(task.spec) / self._config["noise_scale_max_value"]
            time_embeddings = time_embeddings + self._model.embed_noise_scale(torch.tensor([relative_scale]))
        _, height, width = task.spec.latent_shape
        grid = grid_positions(height // self.cell, width // self.cell)
        positions = []
        for seq in task.seqs:
            time = int(positions_by_span(seq, torch.tensor(len(seq.tokens))))
            positions.append(F.pad(grid, (1, 0), value=time))
        return StepConstants(self._model.cos_sin(torch.cat(positions)), time_embeddings)

    def embed(self, task: DenoiseState) -> Tensor:
        time_embeddings = task.constants.family
        return self._model.embed_pixels(task.latents.to(self.dtype)) + time_embeddings[task.step]

    def predict(self, task: DenoiseState, hidden: Tensor) -> Tensor:
        """Returns the clean image, and not a velocity."""
        _, height, _ = task.spec.latent_shape
        return self._model.predict(hidden, rows=height // self.cell)

    def velocity(self, task: DenoiseState, guided: Tensor) -> Tensor:
        return (task.latents - guided) / max(task.sigma, MIN_SIGMA)

    def decode(self, latents: Tensor) -> Tensor:
        return latents

    def _noise_scale(self, spec: LatentSpec) -> float:
        scale = self._config["noise_scale"]
        mode = self._config["noise_scale_mode"]
        if mode in ("resolution", "dynamic", "dynamic_sqrt"):
            scale *= math.sqrt(spec.tokens / self._config["noise_scale_base_image_seq_len"])
        if mode == "dynamic_sqrt":
            scale = math.sqrt(scale)
        return float(min(scale, self._config["noise_scale_max_value"]))


def _text_positions(times: Tensor) -> Tensor:
    """Returns the time, row and column of text tokens, as [tokens, 3]. The row and the column are zero."""
    return F.pad(times[:, None], (0, 2))


def load(checkpoint: Checkpoint, role: Role, placement: Placement, config: StageConfig) -> Runner[Any]:
    return SenseNovaPrompt(checkpoint, placement) if role.produces else SenseNovaDenoiser(checkpoint, placement)
