"""Cosmos3's two stages. The image attends to the text and not the other way, so each stage needs only its tower."""

from typing import Any

import numpy as np
import torch
from diffusers import UniPCMultistepScheduler
from torch import Tensor
from torch.nn import functional as F

from omni_backend.config.params import ImageParams
from omni_backend.config.roles import Role
from omni_backend.config.settings import StageConfig
from omni_backend.errors import StartError
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.messages import Add
from omni_backend.models.cosmos3.prompt import LatentSpecs, Templates
from omni_backend.models.cosmos3.tower import Tower
from omni_backend.ops.device import Placement, upload
from omni_backend.runners.base import Runner
from omni_backend.runners.diffusion import DenoiseState, LatentSpec
from omni_backend.runners.paged_diffusion import PagedDiffusionRunner, StepConstants
from omni_backend.runners.prefill import PrefillRunner, Prompt, Tokens
from omni_backend.runners.vae import Vae
from omni_backend.scheduler.output import ScheduledSequence

_UNSHIFTED = dict.fromkeys(("use_karras_sigmas", "use_exponential_sigmas", "use_beta_sigmas"), False)


class Cosmos3Prompt(PrefillRunner):
    max_seqs = 2
    workspace_bytes = 0

    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        self._tower = tower = Tower(checkpoint, placement, draws=False)
        self._templates = Templates(checkpoint, tower.config)
        self.stack = tower.stack
        self.max_model_len = tower.max_tokens
        self.describe(tower.stack, tower.model)

    def first(self, add: Add) -> Prompt:
        return Prompt(self._templates.seqs(add.query))

    def embed(self, prompt: Prompt, scheduled: ScheduledSequence) -> Tokens:
        tower = self._tower
        positions = scheduled.start + torch.arange(len(scheduled.tokens))
        hidden = tower.model.embed_tokens(upload(scheduled.tokens, tower.device))
        return Tokens(hidden, tower.cos_sin(positions.expand(3, -1)))


class Cosmos3Denoiser(PagedDiffusionRunner):
    max_seqs = 2
    video = False

    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        settings = checkpoint.read_json("scheduler/scheduler_config.json")
        flows = settings.get("use_flow_sigmas") and not settings.get("use_dynamic_shifting")
        if settings.get("_class_name") != "UniPCMultistepScheduler" or not flows:
            raise StartError("model: Cosmos3 needs a UniPCMultistepScheduler with flow sigmas and no dynamic shifting")
        super().__init__(UniPCMultistepScheduler.from_config(settings), placement)
        self._native = checkpoint.read_json("model_index.json").get("use_native_flow_schedule")
        self._tower = tower = Tower(checkpoint, placement, draws=True)
        self._specs = LatentSpecs(checkpoint, tower.config)
        self._vae = Vae(checkpoint, placement, encodes=False, video=self.video)
        self.stack = tower.stack
        self.saturation = tower.stack.saturation
        self.max_model_len = tower.max_tokens
        self.cell = self._specs.scale * tower.config.latent_patch_size
        self.describe(tower.stack, tower.model, self._vae.module)

    def latent_spec(self, add: Add) -> LatentSpec:
        return self._specs.of(add.query)

    def set_steps(self, schedule: Any, params: ImageParams, spec: LatentSpec) -> None:
        if params.flow_shift is not None:  # the other kinds of schedule would ignore it
            schedule.register_to_config(flow_shift=params.flow_shift, **_UNSHIFTED)
        sigmas = np.linspace(1 - 1 / schedule.config.num_train_timesteps, 0, spec.steps + 1)[:-1]
        schedule.set_timesteps(spec.steps, sigmas=sigmas if self._native else None)

    def step_constants(self, task: DenoiseState) -> StepConstants:
        tower = self._tower
        config = self._tower.config
        grid = torch.cartesian_prod(*map(torch.arange, task.spec.family)).T.float()
        if task.spec.fps and config.enable_fps_modulation:
            grid[0] = grid[0] / (task.spec.fps / self._specs.stride) * (config.base_fps / self._specs.stride)
        moves_in_space = not config.unified_3d_mrope_reset_spatial_ids
        moved = torch.tensor([1, moves_in_space, moves_in_space])[:, None]
        starts = [len(seq.tokens) + config.unified_3d_mrope_temporal_modality_margin for seq in task.seqs]
        times = tower.model.time_proj(upload(task.schedule.timesteps, self.device) * config.timestep_scale)
        cos_sin = tower.cos_sin(torch.cat([grid + start * moved for start in starts], dim=1))
        return StepConstants(cos_sin, tower.model.time_embedder(times).to(self.dtype))

    def embed(self, task: DenoiseState) -> Tensor:
        (channels, *_, height, width) = task.spec.latent_shape
        (frames, rows, columns) = task.spec.family
        side = self._tower.config.latent_patch_size
        padded = F.pad(task.latents.to(self.dtype), (0, -width % side, 0, -height % side))
        patches = padded.reshape(channels, frames * rows, side, columns, side).permute(1, 3, 2, 4, 0)
        return self._tower.model.proj_in(patches.reshape(task.spec.tokens, -1)) + task.constants.family[task.step]

    def predict(self, task: DenoiseState, hidden: Tensor) -> Tensor:
        (channels, *time, height, width) = task.spec.latent_shape
        (frames, rows, columns) = task.spec.family
        model = self._tower.model
        side = self._tower.config.latent_patch_size
        patches = model.proj_out(model.norm_moe_gen(hidden)).reshape(-1, frames * rows, columns, side, side, channels)
        padded = patches.permute(0, 5, 1, 3, 2, 4).reshape(-1, channels, *time, rows * side, columns * side)
        return padded[..., :height, :width]

    def decode(self, latents: Tensor) -> Tensor:
        return self._vae.decode(latents)


def check_guardrail(checkpoint: Checkpoint, config: StageConfig) -> None:
    """Refuses to serve without a guardrail that diffusers would run, unless the pipeline's settings allow that."""
    if config.safety_checker and checkpoint.read_json("model_index.json").get("enable_safety_checker", True):
        raise StartError(
            "safety_checker: this checkpoint's config turns on NVIDIA's Cosmos guardrail, which this server cannot "
            "run. If its licence lets you serve it without, or you check prompts and outputs elsewhere, set "
            "safety_checker: false"
        )


def load(checkpoint: Checkpoint, role: Role, placement: Placement, config: StageConfig) -> Runner[Any]:
    check_guardrail(checkpoint, config)
    return Cosmos3Prompt(checkpoint, placement) if role.produces else Cosmos3Denoiser(checkpoint, placement)
