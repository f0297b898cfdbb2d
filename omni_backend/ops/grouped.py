"""Holds weights of 4 or 8 bits that have a scale for each group of inputs, and multiplies by them in plain torch.

AWQ, GPTQ, compressed-tensors, MXFP4 and the setting `quantization: int4` all end up in this one form. A weight is
stored as a code, and its value is `(code - zero point) * scale`. In MXFP4, it is `FP4_VALUES[code] * scale`.
"""

from collections.abc import Callable, Sequence
from enum import Enum
from math import ceil, gcd, prod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from omni_backend.ops.matrix import Matrix

FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
EXPONENT_BIAS = 127  # MXFP4 stores a scale as the exponent of a power of two, in one byte
PADDED_GROUP_SIZE = 32  # groups of unequal sizes are cut into groups of this size
WEIGHTS_AT_ONCE = 1 << 22  # the plain op dequantizes so many at a time


class Codes(Enum):
    INT4 = "int4"
    INT8 = "int8"
    FP4 = "fp4"

    @property
    def bits(self) -> int:
        return 8 if self is Codes.INT8 else 4

    @property
    def per_byte(self) -> int:
        return 8 // self.bits

    @property
    def default_zero(self) -> int:
        """Returns the code of the value 0 in a matrix that has no zero points."""
        return 0 if self is Codes.FP4 else 1 << (self.bits - 1)


class GroupFormat(NamedTuple):
    """Holds all that a kernel is compiled for, other than a matrix's size."""

    codes: Codes
    group_size: int
    scale_dtype: torch.dtype
    has_zeros: bool = False
    has_order: bool = False


MXFP4 = GroupFormat(Codes.FP4, group_size=32, scale_dtype=torch.uint8)


class GroupedMatrix(Matrix):
    """Holds a linear layer's weight, or with a leading axis those of a layer's experts.

    - `values` is [outputs, bytes] in uint8. Of two 4-bit codes in a byte, the first has the low bits.
    - `scales` is [outputs, groups], in the checkpoint's own dtype. The last group may be shorter than the others.
    - `zeros` is [outputs, groups] in uint8, or None if the format is symmetric.
    - `order` is [columns] in int32, and names the input that each stored column multiplies. It is None if the columns
      are the inputs in their own order. GPTQ's activation order needs it, since its groups are not adjacent inputs.
    """

    scales: Tensor
    zeros: Tensor | None
    order: Tensor | None

    def __init__(
        self,
        codes: Codes,
        inputs: int,
        group_size: int,
        values: Tensor,
        scales: Tensor,
        zeros: Tensor | None = None,
        order: Tensor | None = None,
    ) -> None:
        super().__init__(values)
        self.codes = codes
        self.inputs = inputs
        self.columns = inputs if order is None else order.shape[-1]
        self.group_size = group_size
        self.scales = scales
        self.register_buffer("zeros", zeros)
        self.register_buffer("order", order)

    @property
    def format(self) -> GroupFormat:
        has_zeros = self.zeros is not None
        return GroupFormat(self.codes, self.group_size, self.scales.dtype, has_zeros, self.order is not None)

    def _changed(self, change: Callable[[Tensor], Tensor], order: Tensor | None) -> "GroupedMatrix":
        """Applies `change` to each of the tensors that have a row for each output."""
        zeros = None if self.zeros is None else change(self.zeros)
        inputs = self.inputs if order is not None else self.columns
        return GroupedMatrix(
            self.codes, inputs, self.group_size, change(self.values), change(self.scales), zeros, order
        )

    def expert(self, index: int) -> "GroupedMatrix":
        return self._changed(lambda tensor: tensor[index], None if self.order is None else self.order[index])

    def select_outputs(self, index: slice | Tensor) -> "GroupedMatrix":
        return self._changed(lambda tensor: tensor[index], self.order)

    def without_order(self) -> "GroupedMatrix":
        """Returns the matrix whose inputs are this one's columns."""
        return self._changed(lambda tensor: tensor, order=None)

    def on_meta(self) -> "GroupedMatrix":
        """Returns a copy that has the sizes and no values. It has no order, since sharding would need to read that."""
        return random_matrix(self.format._replace(has_order=False), (self.outputs, self.inputs), torch.device("meta"))

    def select_inputs(self, start: int, stop: int) -> "GroupedMatrix":
        """Returns the matrix of a slice of the inputs. Its groups are smaller if the slice starts inside one."""
        if (start, stop) == (0, self.inputs):
            return self
        if self.order is not None:
            kept = ((self.order >= start) & (self.order < stop)).nonzero()[:, 0]
            return self.regrouped(kept, kept // self.group_size, self.order[kept] - start, inputs=stop - start)
        if self.scales.shape[-1] == 1:
            group_size = stop - start
            groups = torch.zeros(1, dtype=torch.int64)
        else:
            group_size = gcd(self.group_size, start)
            groups = torch.arange(start, stop, group_size) // self.group_size
        per_byte = self.codes.per_byte
        if start % per_byte:
            values = pack_codes(self.unpacked()[:, start:stop], self.codes)
        else:
            values = self.values[:, start // per_byte : ceil(stop / per_byte)]
        zeros = None if self.zeros is None else self.zeros[:, groups]
        return GroupedMatrix(self.codes, stop - start, group_size, values, self.scales[:, groups], zeros)

    def regrouped(self, columns: Tensor, groups: Tensor, order: Tensor, inputs: int) -> "GroupedMatrix":
        """Returns a matrix of some columns, sorted so that each group's columns are adjacent.

        `groups` and `order` give the group and the input of each of `columns`. If the groups differ in size, each is
        padded to a multiple of PADDED_GROUP_SIZE with columns whose weights are 0.
        """
        counts = torch.bincount(groups, minlength=self.scales.shape[-1])
        group_size = int(counts[0]) if bool((counts == counts[0]).all()) else PADDED_GROUP_SIZE
        padding = -counts % group_size
        old_groups = torch.repeat_interleave((counts + padding) // group_size)
        by_group = groups.argsort(stable=True)
        padding_before = padding.cumsum(0) - padding
        targets = torch.arange(len(columns)) + padding_before[groups[by_group]]

        # A column of padding is a copy of its group's zero points, which are put after the columns for that.
        sources = self.columns + old_groups.repeat_interleave(group_size)
        sources[targets] = columns[by_group]
        codes = torch.cat([self.unpacked(), self.zero_points()], dim=1).gather(1, sources.expand(self.outputs, -1))
        new_order = torch.zeros(len(sources), dtype=torch.int32)
        new_order[targets] = order[by_group].int()
        values = pack_codes(codes, self.codes)
        zeros = None if self.zeros is None else self.zeros[:, old_groups]
        return GroupedMatrix(self.codes, inputs, group_size, values, self.scales[:, old_groups], zeros, new_order)

    def unpacked(self) -> Tensor:
        """Returns the codes as [outputs, columns], one in each byte."""
        return unpack_codes(self.values, self.codes)[..., : self.columns]

    def zero_points(self) -> Tensor:
        if self.zeros is not None:
            return self.zeros
        return torch.full_like(self.scales, self.codes.default_zero, dtype=torch.uint8)

    def float_scales(self) -> Tensor:
        if self.scales.dtype is torch.uint8:
            return torch.exp2(self.scales.float() - EXPONENT_BIAS)
        return self.scales.float()

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        groups = self.scales.shape[-1]
        codes = F.pad(self.unpacked(), (0, groups * self.group_size - self.columns)).unflatten(-1, (groups, -1))
        weight = self._numbers(codes).mul_(self.float_scales()[..., None]).flatten(-2)[..., : self.columns]
        if self.order is not None:
            inputs = self.order.long().unsqueeze(-2).expand(weight.shape)
            weight = weight.new_zeros(*weight.shape[:-1], self.inputs).scatter_add_(-1, inputs, weight)
        return weight.to(dtype).contiguous()

    def _numbers(self, codes: Tensor) -> Tensor:
        """Returns what codes of [outputs, groups, group_size] stand for before they are scaled, in float32."""
        if self.codes is Codes.FP4:
            return _fp4_numbers(codes)
        return codes.float().sub_(self.zero_points()[..., None])

    def ordered(self, x: Tensor) -> Tensor:
        """Returns the input of each stored column, from a linear layer's inputs."""
        return x if self.order is None else x.index_select(x.ndim - 1, self.order)


def _fp4_numbers(codes: Tensor) -> Tensor:
    """Returns `FP4_VALUES[codes]`. Moved into a float16, a code's bits mean 2 ** -14 times its value."""
    bits = codes.to(torch.int16)
    halves = ((bits & 8) << 12) | ((bits & 7) << 9)
    return halves.view(torch.float16).float().mul_(2.0**14)


def pack_codes(unpacked: Tensor, codes: Codes) -> Tensor:
    """Packs uint8 codes along their last axis."""
    if codes.bits == 8:
        return unpacked
    if unpacked.shape[-1] % 2:
        unpacked = F.pad(unpacked, (0, 1))
    return unpacked[..., ::2] | (unpacked[..., 1::2] << 4)


def unpack_codes(packed: Tensor, codes: Codes) -> Tensor:
    if codes.bits == 8:
        return packed
    return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)


def have_one_format(matrices: Sequence[GroupedMatrix]) -> bool:
    """Tells whether `stack` can take these matrices, given that they have the same number of outputs."""
    return len({(each.codes, each.columns, each.group_size, each.scales.dtype) for each in matrices}) == 1


def can_concatenate(parts: Sequence[GroupedMatrix]) -> bool:
    orders = [part.order for part in parts if part.order is not None]
    have_one_order = not orders or (len(orders) == len(parts) and all(orders[0].equal(each) for each in orders))
    return have_one_order and have_one_format(parts)


def concatenate(parts: Sequence[GroupedMatrix], device: torch.device) -> GroupedMatrix:
    """Copies matrices to the device, concatenated along the output axis."""
    order = parts[0].order
    if order is not None:
        order = order.to(device, copy=True)
    return _joined(parts, lambda tensors: torch.cat([tensor.to(device) for tensor in tensors]).contiguous(), order)


def stack(experts: Sequence[GroupedMatrix]) -> GroupedMatrix:
    order = None
    if any(expert.order is not None for expert in experts):
        own_order = torch.arange(experts[0].columns, dtype=torch.int32, device=experts[0].values.device)
        order = torch.stack([own_order if expert.order is None else expert.order for expert in experts])
    return _joined(experts, torch.stack, order)


def _joined(
    parts: Sequence[GroupedMatrix], join: Callable[[list[Tensor]], Tensor], order: Tensor | None
) -> GroupedMatrix:
    first = parts[0]
    values = join([part.values for part in parts])
    scales = join([part.scales for part in parts])
    has_zeros = any(part.zeros is not None for part in parts)
    zeros = join([part.zero_points() for part in parts]) if has_zeros else None
    joined = GroupedMatrix(first.codes, first.inputs, first.group_size, values, scales, zeros, order)
    joined.allows_rounded_inputs = all(part.allows_rounded_inputs for part in parts)
    return joined


def random_matrix(form: GroupFormat, size: Sequence[int], device: torch.device, seed: int = 0) -> GroupedMatrix:
    """Returns weights of [..., outputs, inputs] whose product with an input is about as large as the input.

    Each row is the one before it, shifted by one byte. Generating all of them at random would take seconds.
    """
    *outer, inputs = size
    generator = torch.Generator().manual_seed(seed)

    def shifted_rows(width: int, dtype: torch.dtype, draw: Callable[[int], Tensor]) -> Tensor:
        if device.type == "meta":
            return torch.empty(*outer, width, dtype=dtype, device=device)
        noise = draw(prod(outer) + width).to(dtype).to(device)
        return noise.as_strided((prod(outer), width), (1, 1)).contiguous().view(*outer, width)

    def draw_integers(low: int, high: int) -> Callable[[int], Tensor]:
        return lambda count: torch.randint(low, high, (count,), generator=generator)

    def draw_values(count: int) -> Tensor:
        # Without the code 0, the weights have the mean 0. Otherwise all outputs would move together.
        lowest = 0 if form.codes is Codes.FP4 else 1
        codes = draw_integers(lowest, 1 << form.codes.bits)(count * form.codes.per_byte)
        return pack_codes(codes, form.codes)

    def draw_scales(count: int) -> Tensor:
        scales = (1 + 2 * torch.rand(count, generator=generator)) / (inputs**0.5 * (1 << form.codes.bits))
        return scales.log2().round() + EXPONENT_BIAS if form.scale_dtype is torch.uint8 else scales

    groups = ceil(inputs / form.group_size)
    values = shifted_rows(ceil(inputs / form.codes.per_byte), torch.uint8, draw_values)
    scales = shifted_rows(groups, form.scale_dtype, draw_scales)
    middle = form.codes.default_zero
    zeros = shifted_rows(groups, torch.uint8, draw_integers(middle - 2, middle + 3)) if form.has_zeros else None
    order = None
    if form.has_order:
        order = torch.rand(*outer[:-1], inputs, generator=generator).argsort().int().to(device)
    return GroupedMatrix(form.codes, inputs, form.group_size, values, scales, zeros, order)


def linear_in_slices(
    x: Tensor,
    matrix: GroupedMatrix,
    bias: Tensor | None,
    out: Tensor | None,
    weights_at_once: int,
    dequantize: Callable[[GroupedMatrix, torch.dtype], Tensor],
) -> Tensor:
    """Dequantizes and multiplies a few outputs at a time, so that a whole matrix is never in memory in `x`'s dtype."""
    if out is None:
        out = x.new_empty(*x.shape[:-1], matrix.outputs)
    rows = matrix.ordered(x).flatten(0, -2)
    results = out.view(-1, matrix.outputs)
    matrix = matrix.without_order()
    step = 1 << max(weights_at_once // matrix.columns, 1).bit_length() - 1  # a power of two keeps the slices aligned
    for start in range(0, matrix.outputs, step):
        outputs = slice(start, start + step)
        weight = dequantize(matrix.select_outputs(outputs), x.dtype)
        if bias is None:
            torch.mm(rows, weight.T, out=results[:, outputs])
        else:
            torch.addmm(bias[outputs], rows, weight.T, out=results[:, outputs])
    return out


def grouped_linear(x: Tensor, matrix: GroupedMatrix, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """Returns `x @ matrix.T + bias`, in `out` if that is given."""
    return linear_in_slices(x, matrix, bias, out, WEIGHTS_AT_ONCE, GroupedMatrix.dequantized)
