"""Turns pairs of pages into as few byte ranges as possible."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from omni_backend.kv.layout import Layout
from omni_backend.transfer.connector import PagePairs


def extents(pages: PagePairs, their_layers: Sequence[int], layout: Layout) -> NDArray[np.int64]:
    """Rows of (their offset, our offset, length), for just the layers that `layout` keeps."""
    theirs, ours = np.asarray(pages, dtype=np.int64).T
    wanted = np.array([their_layers.index(layer) for layer in layout.layers])
    source = (theirs[:, None] * len(their_layers) + wanted).ravel()
    target = (ours[:, None] * len(wanted) + np.arange(len(wanted))).ravel()
    starts = np.flatnonzero(np.r_[True, (np.diff(source) != 1) | (np.diff(target) != 1)])
    lengths = np.diff(starts, append=len(source))
    return np.stack([source[starts], target[starts], lengths], axis=1) * layout.layer_bytes
