"""Reads checkpoints whose weights are integers of 4 or 8 bits.

To add a format, subclass `IntegerFormat` in this folder, and return it from `read_formats`.
"""

import re
from collections.abc import Mapping
from typing import Any

from omni_backend.errors import StartError, shown
from omni_backend.loading.fp8 import Fp8Format
from omni_backend.loading.quantized.awq import Awq
from omni_backend.loading.quantized.base import IntegerFormat
from omni_backend.loading.quantized.compressed_tensors import read_compressed_tensors
from omni_backend.loading.quantized.gptq import Gptq


def read_formats(config: Mapping[str, Any]) -> tuple[Fp8Format | None, IntegerFormat | None]:
    """Reads a `quantization_config`, and refuses what cannot be read. In compressed-tensors, a model may mix the two.

    What it says of activations and of the KV cache is not needed, since they are not quantized.
    """
    try:
        return _read_formats(config)
    except (AttributeError, TypeError, re.error) as error:  # a value of the wrong type, or a broken pattern
        raise StartError(f"model: its quantization_config is malformed: {error}") from None


def _read_formats(config: Mapping[str, Any]) -> tuple[Fp8Format | None, IntegerFormat | None]:
    method = config.get("quant_method")
    if method == "fp8":
        return Fp8Format.of(config), None
    if method == "awq":
        return None, Awq(config)
    if method == "gptq":
        return None, Gptq(config)
    if method == "compressed-tensors":
        return read_compressed_tensors(config)
    raise StartError(
        f"model: its quant_method is {shown(method)}; of quantized checkpoints, those in awq, gptq, compressed-tensors "
        "and fp8 are supported, and gpt-oss in mxfp4"
    )
