"""The config of Qwen3-TTS's speech tokenizer, which has a folder of its own in the checkpoint."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from omni_backend.errors import StartError
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.runners.codec.config import CodecConfig

FOLDER = "speech_tokenizer"


class DecoderConfig(CodecConfig, frozen=True, kw_only=True):
    codebook_dim: int


class TokenizerConfig(Struct, frozen=True, kw_only=True):
    model_type: Literal["qwen3_tts_tokenizer_12hz"]  # the tokenizer of 25 Hz is another model
    decoder_config: DecoderConfig
    encoder_config: dict[str, Any] = {}  # for transformers' `MimiConfig`
    encoder_valid_num_quantizers: int = 16
    input_sample_rate: int = 24_000
    output_sample_rate: int = 24_000


def read_tokenizer_config(checkpoint: Checkpoint) -> TokenizerConfig:
    name = f"{FOLDER}/config.json"
    try:
        return msgspec.convert(checkpoint.read_json(name), TokenizerConfig)
    except msgspec.ValidationError as error:
        raise StartError(f"model: {name} is not that of the 12 Hz speech tokenizer: {error}") from None
