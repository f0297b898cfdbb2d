"""Prepares a convolution of seven taps for the kernel that computes it through a short Fourier transform.

That is the overlap-save method. A window of 16 rows gives 10 rows of output, for 23 products with a matrix instead of
70. The spectrum of a window has two real frequencies, which take one product each, and seven complex ones, which take
three each by Gauss's method:

    (a + ib)(c + id) = [(a + b)c - b(c + d)] + i[(a + b)c + a(d - c)]

The transform keeps the norm, so it rounds about as finely as the direct sum does. Winograd's would not in bfloat16.
"""

import math

import torch
from torch import Tensor

from omni_backend.ops.native.arguments import (
    FOURIER_CENTER,
    FOURIER_FREQUENCIES,
    FOURIER_TAPS,
    FOURIER_WINDOW,
)

_STEPS = torch.arange(FOURIER_FREQUENCIES, dtype=torch.float64, device="cpu")
_ANGLES = 2 * math.pi / FOURIER_WINDOW * _STEPS  # by which each frequency turns from one row to the next
COS_SIN = torch.stack([(_ANGLES * _STEPS[:, None]).cos(), (_ANGLES * _STEPS[:, None]).sin()]).float()


def transform_taps(weight: Tensor) -> Tensor:
    """Turns [outputs, taps * channels] into [outputs, products * channels]. It includes the inverse's scale."""
    angles = _ANGLES[:, None] * (torch.arange(FOURIER_TAPS) + FOURIER_CENTER)
    real = angles.cos() / FOURIER_WINDOW
    imaginary = -angles.sin() / FOURIER_WINDOW
    factors = [real[0], real[-1]]
    for c, d in zip(2 * real[1:-1], 2 * imaginary[1:-1], strict=True):  # each also stands for its negative frequency
        factors += [c, d - c, c + d]
    return (torch.stack(factors).float() @ weight.float().unflatten(1, (FOURIER_TAPS, -1))).flatten(1)
