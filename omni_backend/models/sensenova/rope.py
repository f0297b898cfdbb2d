"""SenseNova's RoPE. Half of a head rotates with time, and a quarter each with an image token's row and column."""

import torch
from torch import Tensor


def rope_frequencies(theta: float, pairs: int) -> Tensor:
    return 1 / theta ** (torch.arange(pairs) / pairs)


def grid_positions(height: int, width: int) -> Tensor:
    """Returns each cell's row and column, as [cells, 2]."""
    return torch.cartesian_prod(torch.arange(height), torch.arange(width))


def axis_frequencies(head_dim: int, time_theta: float, space_theta: float) -> Tensor:
    """Returns [3, pairs], whose product with a token's time, row and column gives its angles."""
    in_time = rope_frequencies(time_theta, head_dim // 4)
    in_space = rope_frequencies(space_theta, head_dim // 8)
    return torch.block_diag(in_time, in_space, in_space)


def channel_order(head_dim: int) -> Tensor:
    """Returns the order in which to load a head's channels.

    The checkpoint pairs the two halves of each axis's channels, and the RoPE kernel pairs the two halves of the head.
    """
    by_axis = torch.arange(head_dim).split([head_dim // 2, head_dim // 4, head_dim // 4])
    return torch.cat([channels.view(2, -1) for channels in by_axis], dim=1).flatten()
