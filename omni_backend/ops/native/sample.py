"""Calls the CPU's sampling kernel."""

from ctypes import c_long, c_void_p

import torch
from torch import Tensor

from omni_backend.ops.native.build import load_library
from omni_backend.ops.sampling import Rules, Sample

WIDEST_VECTOR = 16
LOGITS_PER_THREAD = 1 << 17  # fewer are done before a thread would have woken


def native_sampler(threads: int) -> Sample:
    """Raises Unavailable."""
    kernel = load_library("sample.c").sample
    kernel.argtypes, kernel.restype = [c_void_p, *[c_long] * 3, *[c_void_p] * 5, c_long, c_long], None

    def sample(logits: Tensor, rules: Rules) -> Tensor:
        (requests, vocabulary), logits = logits.shape, logits if logits.stride(1) == 1 else logits.contiguous()
        inputs = [each.contiguous() for each in (rules.settings, rules.keys, rules.floors)]
        if logits.dtype is not torch.float32 or [each.nbytes for each in inputs] != [
            12 * requests,
            8 * requests,
            4 * requests,
        ]:
            raise ValueError("these rules do not fit the logits")  # the kernel checks nothing
        team, room = min(threads, requests, logits.numel() // LOGITS_PER_THREAD + 1), vocabulary + WIDEST_VECTOR
        tokens, scratch = torch.empty(requests, dtype=torch.int64), torch.empty(team, room, dtype=torch.float32)
        addresses = (each.data_ptr() for each in (*inputs, tokens, scratch))
        kernel(logits.data_ptr(), logits.stride(0), requests, vocabulary, *addresses, room, team)
        return tokens

    return sample
