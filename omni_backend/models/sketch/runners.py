"""The sketch model's two stages: SmolLM2 reads the prompt, and the network draws from its pages."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from safetensors.torch import load_file
from torch import Tensor

from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import AttentionMetadata, KVMode, SeqMetadata
from omni_backend.config.params import ImageParams
from omni_backend.config.query import Query
from omni_backend.config.roles import Role
from omni_backend.config.settings import StageConfig
from omni_backend.errors import StartError, invalid, warn
from omni_backend.kv.sequences import SequenceSpec
from omni_backend.layers.block import Shape
from omni_backend.layers.kernels import Kernels
from omni_backend.layers.model import weight_bytes
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.messages import Add
from omni_backend.models.causal_lm.decoder import Decoder
from omni_backend.models.sketch import network
from omni_backend.models.sketch.subjects import warn_of_unknown_subject
from omni_backend.ops.device import Placement, upload
from omni_backend.runners.base import Batch, Runner
from omni_backend.runners.diffusion import DenoiseState, DiffusionRunner, LatentSpec, Prediction, honour_only
from omni_backend.scheduler.request import RequestSpec

WEIGHTS = Path(__file__).with_name("weights.safetensors")
STEPS = 8
GUIDANCE = 1.5
ENCODER_SIZES = [576, 30, network.KV_HEADS]
# Of the last key projection that the network reads, in bfloat16. Another model's keys would mean nothing to it.
ENCODER_DIGEST = "02624f68a3f39e96844b93697e695413f8f52eab350e040c01c173028f605c20"


def _latent_spec(query: Query) -> LatentSpec:
    params = honour_only(query, "negative_prompt", model="the sketch model")
    for field, side in (("height", params.height), ("width", params.width)):
        if side not in (None, network.SIZE):
            raise invalid(field, f"the sketch model draws only at {network.SIZE}x{network.SIZE}, not {side}")
    scale = GUIDANCE if params.guidance_scale is None else params.guidance_scale
    shape = (3, network.SIZE, network.SIZE)
    return LatentSpec(shape, network.GRID**2, params.num_inference_steps or STEPS, (scale, 1 - scale))


class SketchPrompt(Runner[None]):
    max_seqs = 2

    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        self._decoder = decoder = Decoder(checkpoint, placement, writes=False, layers=max(network.LAYERS) + 1)
        self.layers = decoder.layers
        self.heads = decoder.heads
        self.head_dim = decoder.head_dim
        self.stack = decoder.stack
        self.max_model_len = decoder.max_len
        self.weight_bytes = decoder.weight_bytes

    def prepare(self, add: Add) -> tuple[RequestSpec, None]:
        _latent_spec(add.query)
        params = add.query.params
        tokenizer = self._decoder.tokenizer
        assert isinstance(params, ImageParams)

        if not add.seqs:
            warn_of_unknown_subject(add.query.prompt)
            if params.guidance_scale == 1 and params.negative_prompt is not None:
                warn("negative_prompt", "has no effect with a guidance_scale of 1")

        def seq(prompt: str) -> SequenceSpec:
            tokens = network.prompt_tokens(
                lambda text: tokenizer.encode(text, verbose=False), tokenizer.bos_token_id, prompt
            )
            return SequenceSpec(tuple(tokens), salt=params.cache_salt)

        return RequestSpec(add.seqs or (seq(add.query.prompt), seq(params.negative_prompt or ""))), None

    def forward(self, batch: Batch[None], cache: KVCache) -> Sequence[None]:
        self._decoder.run([scheduled_seq for scheduled, _ in batch for scheduled_seq in scheduled.seqs], cache)
        return [None] * len(batch)


class SketchDenoiser(DiffusionRunner):
    layers = network.LAYERS
    heads = network.KV_HEADS
    head_dim = network.HEAD_DIM
    max_seqs = 2
    max_num_batched_tokens = 4096
    workspace_bytes = 256 << 20
    cell = network.PATCH
    max_side = network.SIZE
    min_seqs = 2

    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        if placement.quantization:
            raise StartError("quantization: the sketch network is too small to gain by it; set stages.ar.quantization")
        super().__init__(FlowMatchEulerDiscreteScheduler(), placement)
        self._network = network.SketchNetwork()
        self._network.load_state_dict(load_file(WEIGHTS))
        self._network.to(self.device, self.dtype).eval()
        self.max_model_len = checkpoint.read_json("config.json")["max_position_embeddings"]
        self.weight_bytes = weight_bytes(self._network)
        self._kernels = Kernels(Shape(0, network.WIDTH, 0, self.heads, self.heads, self.head_dim, 1e-5), placement)

    @property
    def kernels(self) -> Kernels:
        """It has no blocks of ours, and uses only their attention."""
        return self._kernels

    def latent_spec(self, add: Add) -> LatentSpec:
        return _latent_spec(add.query)

    def forward(self, batch: Batch[DenoiseState], cache: KVCache) -> Sequence[Prediction]:
        for _, task in batch:
            self.move_to_device(task)
        seqs = [(scheduled_seq, task) for scheduled, task in batch for scheduled_seq in scheduled.seqs]
        segments = [
            SeqMetadata(scheduled_seq.pages, scheduled_seq.start, np.full(network.QUERIES, scheduled_seq.start))
            for scheduled_seq, _ in seqs
        ]
        prompt = self._network.read(
            len(seqs), self._kernels.attention(cache, AttentionMetadata.of(KVMode.NONE, segments))
        )
        noisy = torch.stack([task.latents for _, task in seqs]).to(self.dtype)
        sigma = upload([task.sigma for _, task in seqs], self.device)
        clean = self._network(noisy, sigma, prompt).split([len(scheduled.seqs) for scheduled, _ in batch])
        return [Prediction(each, task.step_cache) for each, (_, task) in zip(clean, batch, strict=True)]

    def velocity(self, task: DenoiseState, guided: Tensor) -> Tensor:
        return (task.latents - guided.clamp(-1, 1)) / task.sigma

    def decode(self, latents: Tensor) -> Tensor:
        return latents


def _is_the_encoder(checkpoint: Checkpoint) -> bool:
    config = checkpoint.read_json("config.json")
    if [config.get(key) for key in ("hidden_size", "num_hidden_layers", "num_key_value_heads")] != ENCODER_SIZES:
        return False
    if checkpoint.dummy:
        return True
    name = f"model.layers.{max(network.LAYERS)}.self_attn.k_proj.weight"
    for path in checkpoint.folder.glob("*.safetensors"):
        if (weight := load_file(path).get(name)) is not None:  # mapped, not read
            return hashlib.sha256(weight.bfloat16().view(torch.uint8).numpy().tobytes()).hexdigest() == ENCODER_DIGEST
    return False


def load(checkpoint: Checkpoint, role: Role, placement: Placement, config: StageConfig) -> Runner[Any]:
    if not _is_the_encoder(checkpoint):
        raise StartError(f"model: the sketch model reads only {network.ENCODER}; other language models serve `text`")
    return SketchPrompt(checkpoint, placement) if role.produces else SketchDenoiser(checkpoint, placement)
