"""The sizes of a codec's decoder, by their names in its checkpoint. The defaults are those of the authors' code."""

from math import prod
from typing import Literal

from msgspec import Struct


class CodecConfig(Struct, frozen=True, kw_only=True):
    codebook_size: int = 2048
    num_quantizers: int = 16  # the codes in a frame

    hidden_size: int = 1024
    intermediate_size: int = 3072
    hidden_act: Literal["silu"] = "silu"
    num_hidden_layers: int = 8
    num_attention_heads: int = 16
    num_key_value_heads: int = 16
    head_dim: int | None = None
    attention_bias: bool = False
    sliding_window: int = 72
    rope_theta: float = 10_000.0
    rms_norm_eps: float = 1e-5

    latent_dim: int = 1024  # the channels that the upsampler takes
    upsampling_ratios: tuple[int, ...] = (2, 2)
    decoder_dim: int = 1536
    upsample_rates: tuple[int, ...] = (8, 5, 4, 3)

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def samples_per_frame(self) -> int:
        return prod(self.upsampling_ratios) * prod(self.upsample_rates)
