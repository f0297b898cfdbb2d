"""Lays out a request's state, which holds the rows of earlier chunks that each layer reaches back to.

A state is one vector, so the states of a pass are [sequences, size]. Before a stream's first chunk it is all zeros.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

ALIGNMENT = 16  # elements. A GPU's kernels load aligned rows faster.


@dataclass(frozen=True)
class Past:
    """Locates one layer's last rows of input within a state."""

    start: int
    rows: int
    channels: int

    def of(self, states: Tensor) -> Tensor:
        """Returns a view [sequences, rows, channels]."""
        return states.narrow(1, self.start, self.rows * self.channels).unflatten(1, (self.rows, self.channels))

    def advance(self, states: Tensor, x: Tensor) -> None:
        """Replaces the rows by the last ones up to the end of `x`."""
        if x.shape[1] < self.rows:
            self.prepend_to(states, x)
        else:
            self.of(states).copy_(x[:, -self.rows :])

    def prepend_to(self, states: Tensor, x: Tensor) -> Tensor:
        """Returns the rows followed by those of `x`, and advances to the end of `x`."""
        past = self.of(states)
        joined = torch.cat([past, x], dim=1)
        past.copy_(joined[:, x.shape[1] :])
        return joined


class StateLayout:
    """Gives each layer its part of the state, as the model is built."""

    def __init__(self) -> None:
        self.size = 0

    def reserve(self, rows: int, channels: int) -> Past:
        past = Past(self.size, rows, channels)
        self.size += rows * channels
        self.size += -self.size % ALIGNMENT
        return past
