"""Tells speech from silence and noise, with Silero's model."""

from functools import cache
from importlib.metadata import distribution
from typing import Any

import numpy as np
import onnxruntime
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

RATE = 16_000
FRAME = 512  # samples
CONTEXT = 64  # samples of the frame before, which the model reads too
FRAME_MS = 1000 * FRAME // RATE
STATE_SIZE = 128


@cache
def _model(name: str) -> Any:
    """Loads one of Silero's models from its file, since importing its package would import torch."""
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    file = distribution("silero-vad").locate_file(f"silero_vad/data/{name}.onnx")
    return onnxruntime.InferenceSession(str(file), options, ["CPUExecutionProvider"])


class VoiceActivity:
    """Detects speech in one recording, frame after frame, and keeps the model's state between frames."""

    def __init__(self) -> None:
        self._model = _model("silero_vad_16k_op15")
        self._state = np.zeros((2, 1, STATE_SIZE), np.float32)
        self._input = np.zeros((1, CONTEXT + FRAME), np.float32)

    def __call__(self, frame: NDArray[np.float32]) -> float:
        """Returns the probability that the frame is speech."""
        self._input = np.concatenate([self._input[:, -CONTEXT:], frame[None]], 1, dtype=np.float32)
        found, self._state = self._model.run(None, {"input": self._input, "state": self._state, "sr": np.array(RATE)})
        return float(found[0, 0])


def speech_probabilities(samples: NDArray[np.float32]) -> NDArray[np.float32]:
    """Returns the probability of speech for each frame of the samples, from one call of the model."""
    padded = np.pad(samples, (CONTEXT, -len(samples) % FRAME))
    frames = sliding_window_view(padded, CONTEXT + FRAME)[::FRAME]
    state = np.zeros((1, 1, STATE_SIZE), np.float32)
    inputs = {"input": np.ascontiguousarray(frames), "h": state, "c": state}
    (probabilities,) = _model("silero_vad_16k_sequence").run(["speech_probs"], inputs)
    return probabilities.reshape(-1)
