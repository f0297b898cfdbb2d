"""Prepares a recording for the audio encoder that Qwen3-Omni and Qwen3-ASR share."""

import math
from typing import Any

import numpy as np
import torch

from omni_backend.media.audio import Samples
from omni_backend.runners.media_prompt import EncoderSize, Media, key_of

FRAMES_PER_TOKEN = 8  # three convolutions each halve the spectrogram
TOKENS_PER_CHUNK = 13


def recording_media(feature_extractor: Any, config: Any, samples: Samples) -> Media:
    """Computes a recording's spectrogram, and counts its tokens. `config` is the encoder's."""
    rate = feature_extractor.sampling_rate
    inputs = feature_extractor(samples, sampling_rate=rate, padding=True, truncation=False, return_attention_mask=True)
    frames = int(inputs.attention_mask.sum())
    chunks, other_frames = divmod(frames, 2 * config.n_window)
    num_tokens = TOKENS_PER_CHUNK * chunks + math.ceil(other_frames / FRAMES_PER_TOKEN)
    return Media(
        features=torch.as_tensor(inputs.input_features[0][:, :frames]),
        grid=None,
        offsets=np.tile(np.arange(num_tokens), (3, 1)),
        key=key_of(samples.tobytes()),
        encoder_size=EncoderSize(blocks=config.encoder_layers, width=config.d_model, tokens=num_tokens),
    )
