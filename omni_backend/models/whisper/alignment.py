"""Finds when each token is spoken, from the cross-attention of the checkpoint's alignment heads.

The method is openai/whisper's: dynamic time warping over the heads' normalized and smoothed attention weights.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

MEDIAN_WIDTH = 7  # in frames


def alignment_scores(queries: Sequence[Tensor], keys: Sequence[Tensor], frames: int) -> Tensor:
    """Returns how well each token fits each of the window's first `frames`, as [tokens, frames].

    Each alignment head has its queries as [tokens, head_dim], and its keys as [all frames, head_dim].
    """
    by_head = []
    for q, k in zip(queries, keys, strict=True):
        weights = (q.float() @ k.float().T * q.shape[1] ** -0.5).softmax(1)[:, :frames]
        deviation, mean = torch.std_mean(weights, 0, correction=0)
        by_head.append(_smoothed(((weights - mean) / deviation).nan_to_num(0, 0, 0)))
    return torch.stack(by_head).mean(0)


def _smoothed(weights: Tensor) -> Tensor:
    """Applies a median filter along the frames."""
    margin = MEDIAN_WIDTH // 2
    if weights.shape[1] <= margin:
        return weights
    return F.pad(weights, (margin, margin), mode="reflect").unfold(1, MEDIAN_WIDTH, 1).median(2).values


def first_frames(scores: NDArray[np.float32]) -> list[int]:
    """Returns each token's first frame, on the monotonic path from corner to corner that has the highest total."""
    tokens, frames = scores.shape
    totals = np.full((tokens + 1, frames + 1), -np.inf)  # of the best path to each cell, after a border
    totals[0, 0] = 0
    for token, row in enumerate(scores.astype(np.float64)):
        # The path enters this row at some frame, from above or diagonally, and then stays in it.
        entries = np.maximum(totals[token, :-1], totals[token, 1:])
        sums = row.cumsum()
        totals[token + 1, 1:] = sums + np.maximum.accumulate(entries - (sums - row))
    starts = []
    frame = frames
    for token in range(tokens, 0, -1):
        while totals[token, frame - 1] > max(totals[token - 1, frame - 1], totals[token - 1, frame]):
            frame -= 1
        starts.append(frame - 1)
        if totals[token - 1, frame - 1] > totals[token - 1, frame]:
            frame -= 1
    return starts[::-1]
