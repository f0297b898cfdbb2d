"""Tells speech from silence and noise, with Silero's model."""

from functools import cache
from importlib.metadata import distribution
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

RATE, FRAME, CONTEXT = 16_000, 512, 64  # samples
FRAME_MS = 1000 * FRAME // RATE


@cache
def _model() -> Any:
    """From its file, since importing its package would import torch."""
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    file = distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k_op15.onnx")
    return onnxruntime.InferenceSession(str(file), options, ["CPUExecutionProvider"])


class VoiceActivity:
    """For one recording, frame after frame."""

    def __init__(self) -> None:
        self._model = _model()
        self._state, self._input = np.zeros((2, 1, 128), np.float32), np.zeros((1, CONTEXT + FRAME), np.float32)

    def __call__(self, frame: NDArray[np.float32]) -> float:
        """The probability that it is speech."""
        self._input = np.concatenate([self._input[:, -CONTEXT:], frame[None]], 1, dtype=np.float32)
        found, self._state = self._model.run(None, {"input": self._input, "state": self._state, "sr": np.array(RATE)})
        return float(found[0, 0])


def has_speech(samples: NDArray[np.float32], threshold: float) -> bool:
    activity, padded = VoiceActivity(), np.pad(samples, (0, -len(samples) % FRAME))
    return any(activity(frame) > threshold for frame in padded.reshape(-1, FRAME))
