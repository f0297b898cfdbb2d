"""A small random Whisper, and what transformers' encoder gives for it."""

import numpy as np
import torch
from transformers import WhisperConfig, WhisperFeatureExtractor, WhisperForConditionalGeneration

from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.weights import open_weights
from omni_backend.models.whisper.encoder import WindowEncoder

RATE = 16000
SECONDS = 2  # in a window


def save_whisper(folder, mel_bins=80):
    config = WhisperConfig(
        vocab_size=64,
        num_mel_bins=mel_bins,
        d_model=128,
        encoder_layers=2,
        encoder_attention_heads=2,
        encoder_ffn_dim=256,
        decoder_layers=1,
        decoder_attention_heads=2,
        decoder_ffn_dim=32,
        max_source_positions=50 * SECONDS,
        pad_token_id=0,
        init_std=0.1,  # so that attention is far from uniform
    )
    torch.manual_seed(0)
    model = WhisperForConditionalGeneration(config).eval()
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    WhisperFeatureExtractor(feature_size=mel_bins, chunk_length=SECONDS).save_pretrained(folder)


def noise(*lengths):
    random = np.random.default_rng(0)
    return [random.normal(0, 0.1, length).astype(np.float32) for length in lengths]


def library_log_mel(folder, windows):
    return WhisperFeatureExtractor.from_pretrained(folder)(
        windows, sampling_rate=RATE, return_tensors="pt"
    ).input_features


@torch.inference_mode()
def library_states(folder, windows):
    encoder = WhisperForConditionalGeneration.from_pretrained(folder, dtype=torch.float32).get_encoder()
    return encoder(library_log_mel(folder, windows)).last_hidden_state


def load_encoder(folder, placement):
    checkpoint = Checkpoint(folder)
    return WindowEncoder(
        checkpoint, WhisperConfig.from_pretrained(folder), open_weights(checkpoint, placement), placement
    )


def relative_error(found, expected):
    return float((found.float().cpu() - expected).norm() / expected.norm())
