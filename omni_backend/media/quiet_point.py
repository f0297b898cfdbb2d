"""Finds where to cut speech that has no pause."""

import numpy as np
from numpy.typing import NDArray

SEARCH_SECONDS = 5
BLOCKS_PER_SECOND = 5


def quietest_point(samples: NDArray[np.float32] | NDArray[np.int16], rate: int) -> int:
    """Returns the middle of the quietest block in the last seconds, which is the least likely to be in a word.

    There must be at least SEARCH_SECONDS of samples.
    """
    block = rate // BLOCKS_PER_SECOND
    start = len(samples) - SEARCH_SECONDS * rate
    loudness = samples[start:].reshape(-1, block).std(axis=1)
    return start + int(loudness.argmin()) * block + block // 2
