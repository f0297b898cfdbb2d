"""Joins several requests' denoiser calls into one, by concatenating their arguments on the batch axis.

A denoiser does not say which of its arguments have a batch axis. `find_layout` guesses that from two calls, and tests
the guess on them.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from omni_backend.models.diffusers_backend.call import DenoiserCall
from omni_backend.models.diffusers_backend.padding import paddable_prompt, padded, with_padding_masked

_PLAIN_TYPES = (bool, int, float, str, type(None))
# Bounds on the relative error between two outputs.
SAME_KERNELS_ERROR = 1e-4  # of passes with the same shapes, which round in the same way
OTHER_KERNELS_ERROR = 5e-2  # of passes with different batch sizes, which may round in half precision


class FlatCall:
    """Holds a denoiser call's arguments as a flat list. A list among them is one entry, since it may be a batch."""

    def __init__(self, call: DenoiserCall) -> None:
        self.call = call
        self.values, self._spec = tree_flatten((call.args, call.kwargs), is_leaf=_is_list)
        latents = [value for value in self.values if _is_list(value) or (torch.is_tensor(value) and value.ndim >= 3)]
        self.batch_size = len(latents[0]) if latents else 0
        # Which denoiser is called, in which modes, and with which arguments.
        self.signature: Hashable = (self.call.denoiser, call.modes, self._spec, tuple(map(type, self.values)))
        self.shapes: Hashable = (self.signature, tuple(map(_shape_of, self.values)))
        prompt = paddable_prompt(call)
        self.prompt_index = None  # among `values`, of a prompt that may be padded
        if prompt is not None:
            self.prompt_index = next(index for index, value in enumerate(self.values) if value is prompt)
        other_values = [value for index, value in enumerate(self.values) if index != self.prompt_index]
        # Only calls that are equal in this can be joined.
        self.fixed_shapes: Hashable = (self.signature, tuple(map(_shape_of, other_values)))

    def with_values(self, values: list[Any]) -> DenoiserCall:
        args, kwargs = tree_unflatten(values, self._spec)
        return replace(self.call, args=args, kwargs=kwargs)


@dataclass(frozen=True)
class BatchLayout:
    """Says how calls of one signature are joined. Both fields hold indices into `FlatCall.values`."""

    batched: frozenset[int]  # these are concatenated, and the others are passed once
    varying: frozenset[int]  # these may differ between the calls, since they did in the test

    def can_join(self, first: FlatCall, other: FlatCall) -> bool:
        """Tells whether two calls with the same `fixed_shapes` can run as one."""
        for index, (value, other_value) in enumerate(zip(first.values, other.values, strict=True)):
            if index in self.batched and not _fits_batch(value, first.batch_size):
                return False
            if index not in self.varying and not _are_equal(value, other_value):
                return False
        return True

    def run(self, calls: Sequence[FlatCall]) -> list[Any]:
        """Runs the calls as one, and returns each one's output."""
        size = calls[0].batch_size
        outputs, spec = tree_flatten(self._joined(calls).run(), is_leaf=_is_list)
        if any(len(output) != size * len(calls) for output in outputs):
            raise ValueError("an output of the denoiser has no batch axis")
        starts = range(0, size * len(calls), size)
        return [tree_unflatten([output[start : start + size] for output in outputs], spec) for start in starts]

    def _joined(self, calls: Sequence[FlatCall]) -> DenoiserCall:
        first = calls[0]
        values = list(first.values)
        for index in self.batched:
            each_call = [call.values[index] for call in calls]
            if index == first.prompt_index:
                each_call = padded(each_call)
            values[index] = _concatenate(each_call, first.batch_size)
        joined = first.with_values(values)
        if first.prompt_index is None:
            return joined
        return with_padding_masked(joined, [call.values[first.prompt_index] for call in calls])


def find_layout(first: FlatCall, second: FlatCall) -> BatchLayout | None:
    """Returns how calls like these two can be joined, or None if joining them changes their outputs.

    The two have the same shapes, and should differ in their latents, timesteps, prompts and guidance.
    """
    pairs = enumerate(zip(first.values, second.values, strict=True))
    varying = frozenset(index for index, (one, other) in pairs if not _are_equal(one, other))
    has_batch_axis = {index for index, value in enumerate(first.values) if _length(value) == first.batch_size}
    layout = BatchLayout(batched=varying | has_batch_axis, varying=varying)
    if not layout.can_join(first, second):
        return None
    try:
        together = layout.run([first, second])
        first_twice = layout.run([first, first])
        second_twice = layout.run([second, second])
    except Exception:  # the denoiser may raise anything for arguments that it does not expect
        return None
    # An output must not depend on the other call in the batch. These passes have the same shapes, so even in half
    # precision a small dependence shows.
    is_independent = are_close(together, [first_twice[0], second_twice[1]], SAME_KERNELS_ERROR)
    if is_independent and are_close(together, [first.call.run(), second.call.run()], OTHER_KERNELS_ERROR):
        return layout
    return None


def are_close(found: Any, expected: Any, relative_error: float) -> bool:
    """Compares the tensors in two nested outputs."""
    found_tensors = [leaf for leaf in tree_leaves(found) if torch.is_tensor(leaf)]
    expected_tensors = [leaf for leaf in tree_leaves(expected) if torch.is_tensor(leaf)]
    if [each.shape for each in found_tensors] != [each.shape for each in expected_tensors]:
        return False
    for one, other in zip(found_tensors, expected_tensors, strict=True):
        error = torch.dist(one.float(), other.float())
        if not error <= relative_error * other.float().norm():  # NaN fails too
            return False
    return True


def _is_list(value: Any) -> bool:
    return isinstance(value, list)


def _length(value: Any) -> int | None:
    return len(value) if _is_list(value) or (torch.is_tensor(value) and value.ndim) else None


def _fits_batch(value: Any, batch_size: int) -> bool:
    """Tells whether a value has an entry for each sample, or is a tensor with one entry that holds for all."""
    if torch.is_tensor(value) and _length(value) in (None, 1):
        return True
    return _length(value) == batch_size


def _concatenate(values: list[Any], batch_size: int) -> Tensor | list[Any]:
    if _is_list(values[0]):
        return list(chain(*values))
    return torch.cat([value.expand(batch_size, *value.shape[1:]) for value in values])


def _shape_of(value: Any) -> object:
    """Describes a value without a tensor's contents."""
    if torch.is_tensor(value):
        return value.shape, value.dtype, value.device
    if isinstance(value, list | tuple):
        return tuple(map(_shape_of, value))
    return value if isinstance(value, _PLAIN_TYPES) else type(value)


def _are_equal(one: Any, other: Any) -> bool:
    """Compares two values of the same shape. Two objects of other types, such as KV caches, are never equal."""
    if one is other:
        return True
    if torch.is_tensor(one):
        return torch.equal(one, other)
    if isinstance(one, list | tuple):
        return all(map(_are_equal, one, other))
    return isinstance(one, _PLAIN_TYPES) and one == other
