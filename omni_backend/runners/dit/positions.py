"""The positions of a diffusion transformer's tokens, and RoPE's cosines and sines for them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from omni_backend.ops.device import upload

ROPE_THETA = 10_000


def position_grid(*axes: range | int) -> Tensor:
    """Returns all positions as [tokens, axes], with the last axis changing fastest. A number fixes its axis."""
    ranges = [range(axis, axis + 1) if isinstance(axis, int) else axis for axis in axes]
    return torch.cartesian_prod(*(torch.arange(axis.start, axis.stop) for axis in ranges))


def rope_cos_sin(positions: Tensor, axis_dims: Sequence[int], theta: float, device: torch.device) -> Tensor:
    """Returns [2, tokens, pairs]. `axis_dims` has the number of a head's channels that each axis rotates."""
    positions = upload(positions, device).double()
    by_axis = []
    for axis_positions, dim in zip(positions.T, axis_dims, strict=True):
        frequencies = theta ** (-torch.arange(0, dim, 2, device=device).double() / dim)
        by_axis.append(torch.outer(axis_positions, frequencies))
    angles = torch.cat(by_axis, dim=1)
    return torch.stack([angles.cos(), angles.sin()]).float()
