"""Reads the scales of a checkpoint in fp8: block-wise as Qwen publishes them, or in compressed-tensors' format."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from omni_backend.errors import StartError, shown
from omni_backend.loading.layer_names import LayerNames
from omni_backend.ops.fp8 import Scale

SCALE_NAMES = ("weight_scale_inv", "weight_scale")  # the weight is multiplied by either, despite the name


@dataclass(frozen=True)
class Fp8Format:
    """Holds what a checkpoint's `quantization_config` says of its weights."""

    block: tuple[int, int] | None  # the outputs and inputs that share a scale; with None, all inputs share one
    ignored: LayerNames  # the layers that are not in fp8

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Fp8Format":
        """Reads a `quantization_config` whose `quant_method` is fp8."""
        if config.get("fmt", "e4m3") != "e4m3":
            raise StartError(f"model: fp8 is supported in the fmt e4m3, not {shown(config['fmt'])}")
        ignored = config.get("modules_to_not_convert") or config.get("ignored_layers") or ()
        return cls(_block(config.get("weight_block_size")), LayerNames(ignored))

    @classmethod
    def of_compressed_tensors(cls, schemes: Sequence[Mapping[str, Any]], ignored: LayerNames) -> "Fp8Format":
        """Reads the `weights` of those of compressed-tensors' `config_groups` whose type is float."""
        for scheme in schemes:
            is_symmetric = scheme.get("symmetric", True) is True
            has_known_scales = scheme.get("strategy") in ("tensor", "channel", "block")
            if not (scheme.get("num_bits") == 8 and is_symmetric and has_known_scales):
                raise StartError(
                    "model: of compressed-tensors' floats, only symmetric fp8 by tensor, channel or block is "
                    f"supported, not {shown(scheme.get('num_bits'))} bits by {shown(scheme.get('strategy'))}"
                )
        blocks = {_block(scheme.get("block_structure")) for scheme in schemes} - {None}
        if len(blocks) > 1:
            raise StartError("model: its layers have fp8 blocks of different sizes")
        return cls(next(iter(blocks), None), ignored)

    def covers(self, name: str) -> bool:
        """Tells whether a layer is in fp8. Only dummy weights need this, since real ones have a dtype."""
        return name != "lm_head" and not self.ignored.matches(name)

    def scale(self, name: str, saved: Tensor, outputs: int, inputs: int) -> Scale:
        """Expands a saved scale, which has one value for the whole weight, for each output, or for each block."""
        saved = saved.float()
        if saved.numel() == 1 or saved.shape in ((outputs,), (outputs, 1)):
            return Scale(saved.reshape(-1, 1).expand(outputs, 1), inputs)
        if self.block:
            height, width = self.block
            if saved.shape == (math.ceil(outputs / height), math.ceil(inputs / width)):
                return Scale(saved.repeat_interleave(height, dim=0)[:outputs], width)
        raise StartError(f"model: the scales of {name} have the shape {list(saved.shape)}, which fits no fp8 format")


def _block(sizes: Any) -> tuple[int, int] | None:
    if not sizes:
        return None
    is_pair = isinstance(sizes, list) and len(sizes) == 2
    if not (is_pair and all(isinstance(size, int) and size > 0 for size in sizes)):
        raise StartError(f"model: the size of its fp8 blocks is {shown(sizes)}, and not two whole numbers")
    return sizes[0], sizes[1]
