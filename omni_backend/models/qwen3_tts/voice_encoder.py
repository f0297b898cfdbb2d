"""Encodes the recording of a voice to clone: to the speech tokenizer's codes, and to a speaker embedding."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.audio_utils import mel_filter_bank
from transformers.models.mimi.configuration_mimi import MimiEncoderConfig
from transformers.models.mimi.modeling_mimi import MimiEncoderModel, MimiSplitResidualVectorQuantizer
from transformers.models.qwen2_5_omni.modeling_qwen2_5_omni import ECAPA_TimeDelayNet

from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.weights import Weights, open_weights, placed
from omni_backend.media.audio import Samples
from omni_backend.models.qwen3_tts.codec_config import FOLDER, TokenizerConfig, read_tokenizer_config
from omni_backend.ops.device import Placement, upload

# A checkpoint's `speaker_encoder_config` has only what differs from these.
SPEAKER_ENCODER_DEFAULTS = {
    "mel_dim": 128,
    "enc_dim": 1024,
    "enc_channels": [512, 512, 512, 512, 1536],
    "enc_kernel_sizes": [5, 3, 3, 3, 1],
    "enc_dilations": [1, 2, 3, 4, 1],
    "enc_attention_channels": 128,
    "enc_res2net_scale": 8,
    "enc_se_channels": 128,
}
FFT_SIZE = 1024
HOP_SIZE = 256
POWER_EPS = 1e-9
MIN_MEL = 1e-5
NO_WINDOW = 1 << 30


class VoiceEncoder(nn.Module):
    """Runs transformers' Mimi and ECAPA-TDNN on samples at `sample_rate`. It is thread-safe.

    It computes in float32 at any `dtype`. A code is the nearest of many vectors, which coarser rounding often changes.
    """

    mel_filters: Tensor

    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        super().__init__()
        tokenizer = read_tokenizer_config(checkpoint)
        self.sample_rate = tokenizer.input_sample_rate
        self._device = placement.device
        self.encoder, self.quantizer = _open_mimi(open_weights(checkpoint, placement, FOLDER), tokenizer)

        fields = SPEAKER_ENCODER_DEFAULTS | (checkpoint.read_json("config.json").get("speaker_encoder_config") or {})
        config = SimpleNamespace(**fields)
        weights = open_weights(checkpoint, placement)
        self.speaker_encoder = weights.module(lambda: ECAPA_TimeDelayNet(config), "speaker_encoder.")
        filters = mel_filter_bank(
            num_frequency_bins=FFT_SIZE // 2 + 1,
            num_mel_filters=config.mel_dim,
            min_frequency=0,
            max_frequency=self.sample_rate / 2,
            sampling_rate=self.sample_rate,
            norm="slaney",
            mel_scale="slaney",
        )
        self.register_buffer("mel_filters", torch.from_numpy(filters))

        # Mimi keeps its paddings in tensors of integers. On a GPU, the host would wait for each.
        placed(self, self._device, torch.float32, only=Tensor.is_floating_point)
        if self._device.type == "cuda":
            _replace_convolutions(self)

    @torch.inference_mode()
    def codes(self, samples: Samples) -> Tensor:
        """Returns [frames, groups], on the device. The last frame is padded."""
        latents = self.encoder(upload(samples, self._device)[None, None]).latents
        return self.quantizer.encode(latents)[:, 0].T.contiguous()

    @torch.inference_mode()
    def embedding(self, samples: Samples) -> Tensor:
        """Returns one vector in float32, on the device."""
        padding = (FFT_SIZE - HOP_SIZE) // 2
        padded = F.pad(upload(samples, self._device)[None], (padding, padding), mode="reflect")
        window = torch.hann_window(FFT_SIZE, device=self._device)
        spectra = torch.fft.rfft(padded.unfold(1, FFT_SIZE, HOP_SIZE) * window)
        magnitudes = (spectra.abs().square() + POWER_EPS).sqrt()
        return self.speaker_encoder((magnitudes @ self.mel_filters).clamp(min=MIN_MEL).log())[0]


def _open_mimi(weights: Weights, tokenizer: TokenizerConfig) -> tuple[Any, Any]:
    """Returns the encoder and the quantizer, with only the codebooks that the talker uses."""
    # The transformers that `qwen-tts` pins ignores the window, unless it is told to use FlashAttention.
    changes = {"num_quantizers": tokenizer.encoder_valid_num_quantizers, "sliding_window": NO_WINDOW}
    config = MimiEncoderConfig(**(tokenizer.encoder_config | changes), attn_implementation="sdpa")
    saved_names = [name for name in weights.names if name.startswith("encoder.encoder.")]
    aliases = {name.replace("encoder.encoder.", "encoder_seanet."): name for name in saved_names}
    encoder = weights.module(lambda: MimiEncoderModel(config), "encoder.", aliases)
    quantizer = weights.module(lambda: MimiSplitResidualVectorQuantizer(config), "encoder.quantizer.")
    return encoder, quantizer


class _ConvAsProducts(nn.Module):
    """Computes a `Conv1d` as one matrix product for each tap. cuDNN would build a plan for each length of recording."""

    def __init__(self, conv: nn.Conv1d) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, x: Tensor) -> Tensor:
        conv = self.conv
        (taps,) = conv.kernel_size
        (dilation,) = conv.dilation
        reach = (taps - 1) * dilation
        if conv.padding == "same" and reach:
            x = F.pad(x, (reach // 2, reach - reach // 2), mode=conv.padding_mode)
        inputs = x[0].unfold(1, reach + 1, conv.stride[0])[..., ::dilation]
        out = conv.weight[..., 0] @ inputs[..., 0]
        for tap in range(1, taps):
            out.addmm_(conv.weight[..., tap], inputs[..., tap])
        if conv.bias is not None:
            out += conv.bias[:, None]
        return out[None]


def _replace_convolutions(model: nn.Module) -> None:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Conv1d):
                setattr(parent, name, _ConvAsProducts(child))
