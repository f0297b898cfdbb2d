"""The sketch model's two stages. SmolLM2 prefills the prompt, and the denoiser attends to SmolLM2's KV pages."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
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
from omni_backend.layers.kernel_uses import AttentionUse
from omni_backend.layers.kernels import Kernels
from omni_backend.layers.model import weight_bytes
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.text_config import read_causal_config
from omni_backend.loading.tokenizer import load_tokenizer
from omni_backend.messages import Add
from omni_backend.models.causal_lm.llama import LlamaForCausalLM
from omni_backend.models.sketch import network
from omni_backend.models.sketch.subjects import warn_of_unknown_subject
from omni_backend.ops.device import Placement, upload
from omni_backend.runners.base import Batch, Runner, RunnerSpec
from omni_backend.runners.diffusion import DenoiseState, DiffusionRunner, LatentSpec, Prediction, honour_only
from omni_backend.runners.prefill import PrefillRunner, Prompt, TokenLayout, token_indices
from omni_backend.runners.text_runner import load_causal_lm
from omni_backend.scheduler.output import ScheduledSequence

WEIGHTS = Path(__file__).with_name("weights.safetensors")
STEPS = 8
GUIDANCE = 1.5
SEQS = 2  # the prompt and the negative prompt
BATCHED_TOKENS = 4096
WORKSPACE_BYTES = 256 << 20
ENCODER_SIZES = {"hidden_size": 576, "num_hidden_layers": 30, "num_key_value_heads": network.KV_HEADS}
# The network was trained on one encoder's keys and values, and works with no other. This hash identifies that encoder.
# It is the SHA-256 of the key projection's weight in the last of `network.LAYERS`, in bfloat16.
ENCODER_DIGEST = "02624f68a3f39e96844b93697e695413f8f52eab350e040c01c173028f605c20"


def _latent_spec(query: Query) -> LatentSpec:
    params = honour_only(query, "negative_prompt", model="the sketch model")
    for field, side in (("height", params.height), ("width", params.width)):
        if side not in (None, network.SIZE):
            raise invalid(field, f"the sketch model draws only at {network.SIZE}x{network.SIZE}, not {side}")
    scale = GUIDANCE if params.guidance_scale is None else params.guidance_scale
    return LatentSpec(
        latent_shape=(3, network.SIZE, network.SIZE),
        tokens=network.GRID**2,
        steps=params.num_inference_steps or STEPS,
        weights=(scale, 1 - scale),
    )


class SketchPrompt(PrefillRunner):
    """Runs the language model's blocks up to the last one that the network reads."""

    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        config = read_causal_config(checkpoint)
        config.num_hidden_layers = max(network.LAYERS) + 1
        model_runner = load_causal_lm(LlamaForCausalLM, checkpoint, placement, config, has_head=False)
        self._model = model_runner.model
        self._tokenizer = load_tokenizer(checkpoint.folder)
        self.spec = RunnerSpec.paged(model_runner, max_model_len=self._model.max_model_len, max_seqs=SEQS)

    def first_prompt(self, add: Add) -> Prompt:
        _latent_spec(add.query)  # refuses a bad request before any work is done
        params = add.query.params
        assert isinstance(params, ImageParams)
        warn_of_unknown_subject(add.query.prompt)
        if params.guidance_scale == 1 and params.negative_prompt is not None:
            warn("negative_prompt", "has no effect with a guidance_scale of 1")
        prompt = SequenceSpec(self._tokens(add.query.prompt), salt=params.cache_salt)
        negative_prompt = SequenceSpec(self._tokens(params.negative_prompt or ""), salt=params.cache_salt)
        return Prompt((prompt, negative_prompt))

    def embed(self, tokens: Tensor) -> Tensor:
        return self._model.embed(tokens)

    def token_layout(self, prompt: Prompt, scheduled: ScheduledSequence) -> TokenLayout:
        return TokenLayout(self._model.cos_sin(token_indices(scheduled).numpy()))

    def _tokens(self, prompt: str) -> tuple[int, ...]:
        encode = partial(self._tokenizer.encode, verbose=False)
        return tuple(network.prompt_tokens(encode, self._tokenizer.bos_token_id, prompt))


@dataclass(frozen=True, kw_only=True)
class _DenoiserSpec(RunnerSpec):
    """Describes a stage that has no model runner, and still reads pages with an attention kernel."""

    attention_kernels: Kernels

    @property
    def kernels(self) -> Kernels:
        return self.attention_kernels


class SketchDenoiser(DiffusionRunner):
    cell = network.PATCH
    max_side = network.SIZE
    min_seqs = SEQS

    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        if placement.quantization:
            raise StartError("quantization: the sketch network is too small to gain by it; set stages.ar.quantization")
        super().__init__(FlowMatchEulerDiscreteScheduler(), placement)
        self._network = network.SketchNetwork()
        self._network.load_state_dict(load_file(WEIGHTS))
        self._network.to(self.device, self.dtype).eval()
        self._kernels = Kernels(placement, network.HEAD_DIM)
        use = AttentionUse(heads=network.KV_HEADS, kv_heads=network.KV_HEADS, head_dim=network.HEAD_DIM)
        self._kernels.uses.attentions.add(use)
        self.spec = _DenoiserSpec(
            attention_kernels=self._kernels,
            weight_bytes=weight_bytes(self._network),
            workspace_bytes=WORKSPACE_BYTES,
            kv_layers=network.LAYERS,
            kv_heads=network.KV_HEADS,
            head_dim=network.HEAD_DIM,
            max_model_len=checkpoint.read_json("config.json")["max_position_embeddings"],
            max_seqs=SEQS,
            max_num_batched_tokens=BATCHED_TOKENS,
        )

    def latent_spec(self, add: Add) -> LatentSpec:
        return _latent_spec(add.query)

    def forward(self, batch: Batch[DenoiseState], cache: KVCache) -> Sequence[Prediction]:
        segments = []
        noisy = []
        sigmas = []
        for scheduled, task in batch:
            self.move_to_device(task)
            for seq in scheduled.seqs:
                segments.append(SeqMetadata(seq.pages, seq.start, kv_lens=np.full(network.QUERIES, seq.start)))
                noisy.append(task.latents)
                sigmas.append(task.sigma)
        attend = self._kernels.attention(cache, AttentionMetadata.of(KVMode.NONE, segments))
        condition = self._network.read(len(segments), attend)
        clean = self._network(torch.stack(noisy).to(self.dtype), upload(sigmas, self.device), condition)
        by_request = clean.split([len(scheduled.seqs) for scheduled, _ in batch])
        return [Prediction(images, task.step_cache) for images, (_, task) in zip(by_request, batch, strict=True)]

    def velocity(self, task: DenoiseState, guided: Tensor) -> Tensor:
        return (task.latents - guided.clamp(-1, 1)) / task.sigma

    def decode(self, latents: Tensor) -> Tensor:
        return latents


def _is_the_encoder(checkpoint: Checkpoint) -> bool:
    config = checkpoint.read_json("config.json")
    if any(config.get(name) != size for name, size in ENCODER_SIZES.items()):
        return False
    if checkpoint.dummy:
        return True
    name = f"model.layers.{max(network.LAYERS)}.self_attn.k_proj.weight"
    for path in checkpoint.folder.glob("*.safetensors"):
        weight = load_file(path).get(name)  # the file is mapped, and only this tensor is read
        if weight is not None:
            content = weight.bfloat16().view(torch.uint8).numpy().tobytes()
            return hashlib.sha256(content).hexdigest() == ENCODER_DIGEST
    return False


def load(checkpoint: Checkpoint, role: Role, placement: Placement, config: StageConfig) -> Runner[Any]:
    if not _is_the_encoder(checkpoint):
        raise StartError(f"model: the sketch model reads only {network.ENCODER}; other language models serve `text`")
    return SketchPrompt(checkpoint, placement) if role.produces else SketchDenoiser(checkpoint, placement)
