"""Cosmos3's prompt stage and denoising stage. The text never attends to the image, so each stage needs one tower."""

from typing import Any, TypeVar

import numpy as np
import torch
from diffusers import UniPCMultistepScheduler
from torch import Tensor

from omni_backend.config.params import ImageParams
from omni_backend.config.roles import Role
from omni_backend.config.settings import StageConfig
from omni_backend.errors import StartError
from omni_backend.loading.adapters import peft_adapters
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.weights import DIFFUSERS, open_weights
from omni_backend.messages import Add
from omni_backend.models.cosmos3.model import ADAPTABLE, Cosmos3Tower, PixelTower, TextTower
from omni_backend.models.cosmos3.prompt import Grid, LatentSpecs, Templates
from omni_backend.ops.device import Placement, upload
from omni_backend.runners.base import Runner, RunnerSpec
from omni_backend.runners.diffusion import DenoiseState, LatentSpec
from omni_backend.runners.model_runner import ModelRunner
from omni_backend.runners.paged_diffusion import PagedDiffusionRunner, StepConstants, denoiser_spec
from omni_backend.runners.prefill import PrefillRunner, Prompt, TokenLayout, token_indices
from omni_backend.runners.vae import Vae
from omni_backend.scheduler.output import ScheduledSequence

MAX_SEQS = 2  # the prompt and the negative prompt

Tower = TypeVar("Tower", bound=Cosmos3Tower)


class Cosmos3Prompt(PrefillRunner):
    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        model_runner = _load_tower(TextTower, checkpoint, placement)
        self._model = model_runner.model
        self._templates = Templates(checkpoint, self._model.config)
        self.spec = RunnerSpec.paged(model_runner, max_model_len=self._model.max_model_len, max_seqs=MAX_SEQS)

    def first_prompt(self, add: Add) -> Prompt:
        return Prompt(self._templates.seqs(add.query))

    def embed(self, tokens: Tensor) -> Tensor:
        return self._model.embed_tokens(tokens)

    def token_layout(self, prompt: Prompt, scheduled: ScheduledSequence) -> TokenLayout:
        return TokenLayout(self._model.cos_sin(token_indices(scheduled)))


class Cosmos3Denoiser(PagedDiffusionRunner):
    video = False

    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        settings = checkpoint.read_json("scheduler/scheduler_config.json")
        has_flow_sigmas = settings.get("use_flow_sigmas") and not settings.get("use_dynamic_shifting")
        if settings.get("_class_name") != "UniPCMultistepScheduler" or not has_flow_sigmas:
            raise StartError("model: Cosmos3 needs a UniPCMultistepScheduler with flow sigmas and no dynamic shifting")
        super().__init__(UniPCMultistepScheduler.from_config(settings), placement)
        self._has_native_schedule = checkpoint.read_json("model_index.json").get("use_native_flow_schedule")
        model_runner = _load_tower(PixelTower, checkpoint, placement)
        self._model = model_runner.model
        self._specs = LatentSpecs(checkpoint, self._model.config)
        self._vae = Vae(checkpoint, placement, encodes=False, video=self.video)
        self.cell = self._specs.scale * self._model.config.latent_patch_size
        self.spec = denoiser_spec(
            model_runner, self._vae.module, max_model_len=self._model.max_model_len, max_seqs=MAX_SEQS
        )

    def latent_spec(self, add: Add) -> LatentSpec:
        return self._specs.of(add.query)

    def set_steps(self, schedule: Any, params: ImageParams, spec: LatentSpec) -> None:
        if params.flow_shift is not None:
            # The other kinds of schedule would ignore the shift.
            schedule.register_to_config(
                flow_shift=params.flow_shift,
                use_karras_sigmas=False,
                use_exponential_sigmas=False,
                use_beta_sigmas=False,
            )
        sigmas = None
        if self._has_native_schedule:
            sigmas = np.linspace(1 - 1 / schedule.config.num_train_timesteps, 0, spec.steps + 1)[:-1]
        schedule.set_timesteps(spec.steps, sigmas=sigmas)

    def step_constants(self, task: DenoiseState) -> StepConstants:
        positions = torch.cat([self._positions(task.spec, len(seq.tokens)) for seq in task.seqs], dim=1)
        times = self._model.embed_times(upload(task.schedule.timesteps, self.device))
        return StepConstants(self._model.cos_sin(positions), times)

    def embed(self, task: DenoiseState) -> Tensor:
        times: Tensor = task.constants.family
        return self._model.embed_latents(task.latents, times[task.step])

    def predict(self, task: DenoiseState, hidden: Tensor) -> Tensor:
        return self._model.predict(hidden, task.spec.latent_shape)

    def decode(self, latents: Tensor) -> Tensor:
        return self._vae.decode(latents)

    def _positions(self, spec: LatentSpec, prompt_length: int) -> Tensor:
        """Returns the time, the row and the column of each patch, as [3, tokens]."""
        config = self._model.config
        grid: Grid = spec.family
        positions = torch.cartesian_prod(*map(torch.arange, grid)).T.float()
        if spec.fps and config.enable_fps_modulation:
            stride = self._specs.stride
            positions[0] = positions[0] / (spec.fps / stride) * (config.base_fps / stride)
        start = prompt_length + config.unified_3d_mrope_temporal_modality_margin
        positions[0] += start
        if not config.unified_3d_mrope_reset_spatial_ids:
            positions[1:] += start
        return positions


def _load_tower(tower_class: type[Tower], checkpoint: Checkpoint, placement: Placement) -> ModelRunner[Tower]:
    settings = checkpoint.read_json("transformer/config.json")
    if settings.get("quantization_config"):
        raise StartError("model: a quantized Cosmos3 is not supported; use the plain one, and set quantization")
    weights = open_weights(checkpoint, placement, "transformer", DIFFUSERS)
    return ModelRunner(tower_class(settings, weights, placement), peft_adapters(checkpoint, weights, ADAPTABLE))


def check_guardrail(checkpoint: Checkpoint, config: StageConfig) -> None:
    """Refuses a checkpoint for which diffusers would run NVIDIA's guardrail, unless `safety_checker` is false."""
    if config.safety_checker and checkpoint.read_json("model_index.json").get("enable_safety_checker", True):
        raise StartError(
            "safety_checker: this checkpoint's config turns on NVIDIA's Cosmos guardrail, which this server cannot "
            "run. If its licence lets you serve it without, or you check prompts and outputs elsewhere, set "
            "safety_checker: false"
        )


def load(checkpoint: Checkpoint, role: Role, placement: Placement, config: StageConfig) -> Runner[Any]:
    check_guardrail(checkpoint, config)
    return Cosmos3Prompt(checkpoint, placement) if role.produces else Cosmos3Denoiser(checkpoint, placement)
