"""Checkpoints whose linear layers are in fp8: block-wise as Qwen publishes them, or in compressed-tensors' format."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from omni_backend.errors import StartError, shown
from omni_backend.ops.fp8 import Scale

SCALE_NAMES = ("weight_scale_inv", "weight_scale")  # either is what the weight is multiplied by


@dataclass(frozen=True)
class Fp8Format:
    block: tuple[int, int] | None  # the outputs and inputs that share a scale. Without it, all inputs do.
    ignored: tuple[str, ...]  # layers' names, or patterns after "re:"

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Fp8Format":
        """From a `quantization_config`. What it says of activations and of the KV cache is not needed."""
        method = config.get("quant_method")
        if method == "fp8" and config.get("fmt", "e4m3") == "e4m3":
            ignored = config.get("modules_to_not_convert") or config.get("ignored_layers") or ()
            blocks = {_block(config.get("weight_block_size"))}
        elif method == "compressed-tensors":
            schemes = [group.get("weights") or {} for group in (config.get("config_groups") or {}).values()]
            if not schemes or not all(map(_is_fp8, schemes)) or config.get("transform_config") or _is_sparse(config):
                raise StartError(
                    "model: of compressed-tensors, only dense fp8 weights are supported, with no transform"
                )
            ignored, blocks = config.get("ignore") or (), {_block(each.get("block_structure")) for each in schemes}
        else:
            raise StartError(f"model: of quantized checkpoints only those in fp8 are supported, not {shown(method)}")
        if len(blocks := blocks - {None}) > 1:
            raise StartError("model: its layers have fp8 blocks of different sizes")
        return cls(next(iter(blocks), None), tuple(ignored))

    def covers(self, name: str) -> bool:
        """Only for dummy weights. Real ones say so themselves."""
        patterns = (each[3:] if each.startswith("re:") else rf"(.*\.)?{re.escape(each)}$" for each in self.ignored)
        return name != "lm_head" and not any(re.match(pattern, name) for pattern in patterns)

    def scale(self, name: str, found: Tensor, outputs: int, inputs: int) -> Scale:
        """From one for the whole weight, one for each output, or one for each block."""
        found = found.float()
        if found.numel() == 1 or found.shape in ((outputs,), (outputs, 1)):
            return Scale(found.reshape(-1, 1).expand(outputs, 1), inputs)
        if not self.block or found.shape != (-(-outputs // self.block[0]), -(-inputs // self.block[1])):
            raise StartError(
                f"model: the scales of {name} have the shape {list(found.shape)}, which fits no fp8 format"
            )
        return Scale(found.repeat_interleave(self.block[0], dim=0)[:outputs], self.block[1])


def _block(sizes: Any) -> tuple[int, int] | None:
    if not sizes:
        return None
    if not (isinstance(sizes, list) and len(sizes) == 2 and all(isinstance(size, int) and size > 0 for size in sizes)):
        raise StartError(f"model: the size of its fp8 blocks is {shown(sizes)}, and not two whole numbers")
    return sizes[0], sizes[1]


def _is_fp8(scheme: Mapping[str, Any]) -> bool:
    kind = scheme.get("type"), scheme.get("num_bits"), scheme.get("symmetric", True)
    return kind == ("float", 8, True) and scheme.get("strategy") in ("tensor", "channel", "block")


def _is_sparse(config: Mapping[str, Any]) -> bool:
    return bool((config.get("sparsity_config") or {}).get("format", "dense") != "dense")
