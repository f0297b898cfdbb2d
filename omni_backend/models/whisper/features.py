"""Computes the log-mel spectrograms that Whisper's encoder takes, on the stage's device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import WhisperFeatureExtractor

from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.media.audio import Samples
from omni_backend.ops.device import upload

MIN_POWER = 1e-10
DYNAMIC_RANGE = 8.0  # in powers of ten, below a window's loudest value


class LogMel:
    """Equals transformers' feature extractor, but does not transform the silence that pads a short window."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        extractor = WhisperFeatureExtractor.from_pretrained(checkpoint.folder)
        self.window_samples: int = extractor.n_samples
        self._frames: int = extractor.nb_max_frames
        self._hop: int = extractor.hop_length
        self._hann = torch.hann_window(extractor.n_fft).to(device)
        self._filters = torch.from_numpy(extractor.mel_filters).to(device, torch.float32)

    def __call__(self, windows: Sequence[Samples]) -> Tensor:
        """Returns [windows, frames, mel bins] in float32. No window may be longer than `window_samples`."""
        frame_length = len(self._hann)
        # The transform mirrors the samples at their end, so a whole frame of silence must come before that.
        length = min(max(map(len, windows)) + frame_length, self.window_samples)
        padded = np.zeros((len(windows), length), np.float32)
        for row, samples in zip(padded, windows, strict=True):
            row[: len(samples)] = samples
        waveforms = upload(padded, self._hann.device)
        spectrum = torch.stft(waveforms, frame_length, self._hop, window=self._hann, return_complex=True)
        spectrum = spectrum.transpose(1, 2)[:, : self._frames]
        power = spectrum.real.square() + spectrum.imag.square()
        mel = power.new_zeros(len(windows), self._frames, self._filters.shape[1])
        mel[:, : power.shape[1]] = power @ self._filters
        log_mel = mel.clamp_(min=MIN_POWER).log10_()
        floor = log_mel.amax((1, 2), keepdim=True) - DYNAMIC_RANGE
        return (torch.maximum(log_mel, floor) + 4) / 4
