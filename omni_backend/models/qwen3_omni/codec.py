"""Qwen3-Omni's codec, which decodes the talker's codes to samples."""

import msgspec
import torch
from torch import Tensor
from torch.nn import functional as F

from omni_backend.config.roles import Role
from omni_backend.config.settings import StageConfig
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.weights import Weights, open_weights
from omni_backend.models.qwen3_omni.config import read_config
from omni_backend.ops.device import Placement
from omni_backend.runners.codec.config import CodecConfig
from omni_backend.runners.codec.model import CodecModel
from omni_backend.runners.codec.runner import CodecRunner
from omni_backend.runners.codec.transformer import WindowTransformer
from omni_backend.runners.codec.upsampler import Upsampler

SAMPLE_RATE = 24_000


class Code2Wav(CodecModel):
    code_embedding: Tensor  # the groups' codebooks, one after another
    code_offsets: Tensor

    def __init__(self, config: CodecConfig, weights: Weights, placement: Placement) -> None:
        super().__init__(config, placement, SAMPLE_RATE)
        loader = self.loader(weights, "code2wav")
        codes = config.num_quantizers * config.codebook_size
        embedding = loader.tensor("code_embedding.weight", codes, config.hidden_size)
        self.register_buffer("code_embedding", loader.place(embedding))
        self.register_buffer("code_offsets", torch.arange(0, codes, config.codebook_size, device=placement.device))
        self.pre_transformer = WindowTransformer(loader.at("pre_transformer"), self.layout, config)
        self.upsampler = Upsampler(loader, self.layout, config, trims_start=True)

    def latents(self, codes: Tensor, states: Tensor, starts: Tensor) -> Tensor:
        hidden = F.embedding(codes + self.code_offsets, self.code_embedding).mean(2)
        return self.pre_transformer(hidden, states, starts)


def load_model(checkpoint: Checkpoint, placement: Placement) -> Code2Wav:
    saved = read_config(checkpoint).code2wav_config
    fields = saved.to_dict() | {"latent_dim": saved.hidden_size, "rope_theta": saved.rope_parameters["rope_theta"]}
    return Code2Wav(msgspec.convert(fields, CodecConfig), open_weights(checkpoint, placement), placement)


def load(checkpoint: Checkpoint, role: Role, placement: Placement, config: StageConfig) -> CodecRunner:
    return CodecRunner(load_model(checkpoint, placement), config)
