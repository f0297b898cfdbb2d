"""The decoder of Qwen3-TTS's 12 Hz speech tokenizer, which turns the talker's codes into samples.

A stream gets the samples of one pass of the authors' decoder over all its frames. Their `chunked_decode` gives the same
for 300 frames. After that it saves memory by starting again from 25 earlier frames, which are fewer than the window of
the attention, so its samples only approximate those of the model.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from omni_backend.config.roles import Role
from omni_backend.config.settings import StageConfig
from omni_backend.layers.linear import ReplicatedLinear
from omni_backend.layers.loader import LayerLoader
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.weights import Weights, open_weights
from omni_backend.models.qwen3_tts.codec_config import FOLDER, DecoderConfig, TokenizerConfig, read_tokenizer_config
from omni_backend.ops.device import Placement
from omni_backend.runners.codec.convolutions import CausalConv, read_conv
from omni_backend.runners.codec.model import CodecModel
from omni_backend.runners.codec.runner import CodecRunner
from omni_backend.runners.codec.transformer import WindowTransformer
from omni_backend.runners.codec.upsampler import Upsampler
from omni_backend.sharing.origin import derive, origin_of

PRE_CONV_TAPS = 3
MIN_CLUSTER_USAGE = 1e-5


class ResidualQuantizer(nn.Module):
    """Adds up the vectors of a frame's codes, one from each group's codebook, and projects the sum."""

    codebooks: Tensor  # one after another
    offsets: Tensor

    def __init__(self, loader: LayerLoader, config: DecoderConfig, groups: int) -> None:
        super().__init__()
        size = config.codebook_size
        width = config.codebook_dim // 2
        device = loader.placement.device
        saved = [loader.at(f"vq.layers.{group}._codebook") for group in range(groups)]
        sums = [codebook.tensor("embedding_sum", size, width) for codebook in saved]
        usages = [codebook.tensor("cluster_usage", size) for codebook in saved]

        def means() -> Tensor:
            divisors = torch.cat(usages).float().clamp(min=MIN_CLUSTER_USAGE)
            return (torch.cat(sums) / divisors[:, None]).to(device, loader.placement.dtype)

        self.register_buffer("codebooks", loader.shared(derive("codebooks", *map(origin_of, sums + usages)), means))
        self.register_buffer("offsets", torch.arange(0, groups * size, size, device=device))
        projection = read_conv(loader.at("output_proj"), width, config.codebook_dim, taps=1, bias=False)
        self.output_proj = ReplicatedLinear(loader, projection)

    def forward(self, codes: Tensor) -> Tensor:
        return self.output_proj(F.embedding(codes + self.offsets, self.codebooks).sum(2))


class SpeechDecoder(CodecModel):
    def __init__(self, tokenizer: TokenizerConfig, weights: Weights, placement: Placement) -> None:
        config = tokenizer.decoder_config
        super().__init__(config, placement, tokenizer.output_sample_rate)
        loader = self.loader(weights, "decoder")
        self.semantic = ResidualQuantizer(loader.at("quantizer.rvq_first"), config, groups=1)
        self.acoustic = ResidualQuantizer(loader.at("quantizer.rvq_rest"), config, groups=config.num_quantizers - 1)
        saved_conv = read_conv(loader.at("pre_conv.conv"), config.codebook_dim, config.latent_dim, PRE_CONV_TAPS)
        self.pre_conv = CausalConv(loader, self.layout, saved_conv, PRE_CONV_TAPS)
        transformer = loader.at("pre_transformer")
        saved_input = transformer.linear("input_proj", config.hidden_size, config.latent_dim, bias=True)
        saved_output = transformer.linear("output_proj", config.latent_dim, config.hidden_size, bias=True)
        self.input_proj = ReplicatedLinear(loader, saved_input)
        self.pre_transformer = WindowTransformer(transformer, self.layout, config)
        self.output_proj = ReplicatedLinear(loader, saved_output)
        self.upsampler = Upsampler(loader, self.layout, config, trims_start=False)

    def latents(self, codes: Tensor, states: Tensor, starts: Tensor) -> Tensor:
        hidden = self.semantic(codes[..., :1]) + self.acoustic(codes[..., 1:])
        hidden = self.input_proj(self.pre_conv(hidden, states))
        return self.output_proj(self.pre_transformer(hidden, states, starts))


def load_model(checkpoint: Checkpoint, placement: Placement) -> SpeechDecoder:
    return SpeechDecoder(read_tokenizer_config(checkpoint), open_weights(checkpoint, placement, FOLDER), placement)


def load(checkpoint: Checkpoint, role: Role, placement: Placement, config: StageConfig) -> CodecRunner:
    return CodecRunner(load_model(checkpoint, placement), config)
