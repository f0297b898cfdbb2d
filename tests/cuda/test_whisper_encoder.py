"""Whisper's encoder on the GPU, against transformers on the CPU."""

from dataclasses import replace

import pytest
import torch

from tests.support.kernels import FAST
from tests.support.whisper_encoder import library_states, load_encoder, noise, relative_error, save_whisper

WINDOWS = noise(20000, 9000)


@pytest.mark.parametrize(
    ("settings", "tolerance"), [({"dtype": torch.float32}, 1e-4), ({"dtype": torch.bfloat16, "offloads": True}, 0.03)]
)
def test_the_states_equal_the_librarys_alone_and_in_a_batch(tmp_path, settings, tolerance):
    save_whisper(tmp_path)
    expected = library_states(tmp_path, WINDOWS)
    encoder = load_encoder(tmp_path, replace(FAST, **settings))
    encoder.capture()
    with torch.inference_mode():
        alone = [encoder.encode([window]) for window in WINDOWS]
        together = encoder.encode(WINDOWS)
    assert relative_error(torch.cat(alone), expected) < tolerance
    assert relative_error(together, expected) < tolerance
