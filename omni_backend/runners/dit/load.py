"""Loads those parts of a diffusion pipeline that one stage needs."""

from dataclasses import replace
from typing import Any

import torch

from omni_backend.config.roles import Role
from omni_backend.config.settings import StageConfig
from omni_backend.errors import StartError
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.parts import load_part
from omni_backend.ops.device import Placement
from omni_backend.runners.base import Runner
from omni_backend.runners.dit.adapters import Adapters
from omni_backend.runners.dit.encoder import Encoder
from omni_backend.runners.dit.stages import DitRunner, EncodeRunner, RenderRunner
from omni_backend.runners.dit.transformer import Transformer
from omni_backend.runners.vae import Vae


def load_stage(
    encoder_class: type[Encoder],
    transformer_class: type[Transformer],
    checkpoint: Checkpoint,
    role: Role,
    placement: Placement,
    config: StageConfig,
    video: bool = False,
) -> Runner[Any]:
    if role is Role.PREFILL:
        raise StartError("stages: this model has no keys and values to hand over; its first stage can be encode")
    follows = bool(placement.rank and placement.rank.number)  # such a rank runs only its shard of the blocks
    encodes = role in (Role.DRAW, Role.ENCODE) and not follows
    decodes = role is not Role.ENCODE and not follows
    # Wan's authors run its VAE in float32.
    vae = Vae(checkpoint, replace(placement, dtype=torch.float32) if video else placement, encodes, decodes, video)
    if role is Role.RENDER:
        checkpoint.adapters.clear()
        return RenderRunner(None, placement, vae, video)
    schedule = load_part(checkpoint, "scheduler", placement)
    if schedule is None or schedule.config.get("stochastic_sampling"):
        raise StartError("model: it needs a scheduler, without stochastic_sampling, which would not follow the seed")
    encoder = encoder_class(checkpoint, placement, vae, config.enable_prefix_caching) if encodes else None
    transformer = None if role is Role.ENCODE else transformer_class(checkpoint, placement)
    models = (encoder.models if encoder else {}) | (transformer.models if transformer else {})
    adapters = Adapters(checkpoint, placement, models=models, blocks=transformer)
    if transformer:
        return DitRunner(schedule, placement, vae, video, transformer, encoder, adapters, role is Role.DIFFUSE)
    assert encoder is not None
    return EncodeRunner(encoder, adapters)
