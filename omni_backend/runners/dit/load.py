"""Loads those parts of a diffusion pipeline that one stage needs."""

from dataclasses import replace
from typing import Any

import torch

from omni_backend.config.roles import Role
from omni_backend.config.settings import StageConfig
from omni_backend.errors import StartError
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.diffusion_adapters import adaptable_parts, diffusion_adapters
from omni_backend.loading.parts import load_part
from omni_backend.ops.device import Placement
from omni_backend.runners.adapter_manager import AdapterManager
from omni_backend.runners.base import Runner
from omni_backend.runners.dit.denoiser import Denoiser
from omni_backend.runners.dit.encoder import Encoder
from omni_backend.runners.dit.stages import DitRunner, EncodeRunner, RenderRunner
from omni_backend.runners.vae import Vae


def load_stage(
    encoder_class: type[Encoder],
    denoiser_class: type[Denoiser[Any]],
    checkpoint: Checkpoint,
    role: Role,
    placement: Placement,
    config: StageConfig,
    video: bool = False,
) -> Runner[Any]:
    if role is Role.PREFILL:
        raise StartError("stages: this model has no keys and values to hand over; its first stage can be encode")
    is_first_rank = placement.rank is None or placement.rank.number == 0  # the others run only blocks
    encodes = is_first_rank and role in (Role.DRAW, Role.ENCODE)
    decodes = is_first_rank and role is not Role.ENCODE
    # Wan's authors run its VAE in float32.
    vae_placement = replace(placement, dtype=torch.float32) if video else placement
    vae = Vae(checkpoint, vae_placement, encodes=encodes, decodes=decodes, video=video)
    if role is Role.RENDER:
        return RenderRunner(schedule=None, placement=placement, vae=vae, video=video)

    schedule = load_part(checkpoint, "scheduler", placement)
    if schedule is None or schedule.config.get("stochastic_sampling"):
        raise StartError("model: it needs a scheduler, without stochastic_sampling, which would not follow the seed")
    encoder = encoder_class(checkpoint, placement, vae, caches=config.enable_prefix_caching) if encodes else None
    if role is Role.ENCODE:
        assert encoder is not None
        adapter_files = diffusion_adapters(checkpoint, adaptable_parts(encoder.index), encoder.models)
        return EncodeRunner(encoder, AdapterManager(adapter_files, placement))
    return DitRunner(
        schedule=schedule,
        placement=placement,
        vae=vae,
        video=video,
        denoiser=denoiser_class(checkpoint, placement, encoder.models if encoder else {}),
        encoder=encoder,
        sends_latents=role is Role.DIFFUSE,
    )
