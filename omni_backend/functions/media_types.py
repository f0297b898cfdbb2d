"""Defines the classes in which a stage's function takes and returns audio and video."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Audio:
    """Holds a mono recording."""

    samples: NDArray[np.float32]  # [samples], from -1 to 1
    rate: int  # samples per second


@dataclass(frozen=True, eq=False)
class Video:
    """Holds a video's frames, without its sound."""

    frames: NDArray[np.uint8]  # [frames, height, width, 3], in RGB
    fps: float
