"""Whisper's log-mel spectrogram and encoder, against transformers."""

from dataclasses import replace

import pytest
import torch

from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.models.whisper.features import LogMel
from omni_backend.ops.device import Placement
from tests.support.whisper_encoder import (
    RATE,
    SECONDS,
    library_log_mel,
    library_states,
    load_encoder,
    noise,
    relative_error,
    save_whisper,
)

CPU = torch.device("cpu")
FULL = SECONDS * RATE
WINDOWS = noise(FULL, 9000)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    save_whisper(folder)
    return folder


@pytest.mark.parametrize("lengths", [[1], [199], [8000], [8159], [FULL - 401], [FULL - 100], [FULL], [500, 12345]])
def test_the_log_mel_equals_the_librarys(folder, lengths):
    windows = noise(*lengths)
    found = LogMel(Checkpoint(folder), CPU)(windows)
    torch.testing.assert_close(found, library_log_mel(folder, windows).transpose(1, 2), atol=1e-5, rtol=0)


@pytest.mark.parametrize(("kernels", "mel_bins"), [("torch", 80), ("native", 80), ("native", 128)])
def test_in_float32_the_states_equal_the_librarys(tmp_path, kernels, mel_bins):
    save_whisper(tmp_path, mel_bins)
    encoder = load_encoder(tmp_path, Placement(CPU, torch.float32, threads=1, kernels=kernels))
    expected = library_states(tmp_path, WINDOWS)
    torch.testing.assert_close(encoder.encode(WINDOWS), expected, atol=1e-4, rtol=0)
    encoder.capture()
    torch.testing.assert_close(encoder.encode(WINDOWS), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("quantization", "tolerance"), [(None, 0.02), ("int8", 0.04), ("int4", 0.3)])
def test_in_fewer_bits_the_states_stay_close(folder, quantization, tolerance):
    placement = Placement(CPU, torch.bfloat16, threads=1, kernels="native", rounds_activations=True)
    plain = load_encoder(folder, placement)
    encoder = load_encoder(folder, replace(placement, quantization=quantization))
    alone = encoder.encode(WINDOWS[1:])
    encoder.capture()
    together = encoder.encode(WINDOWS)
    assert relative_error(together, library_states(folder, WINDOWS)) < tolerance
    assert torch.equal(alone, together[1:])
    assert (encoder.weight_bytes < plain.weight_bytes) == bool(quantization)
