"""Writes a random LoRA adapter for the text suite."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

from omni_backend.host.adapter_files import PEFT_CONFIG, PEFT_FILE


def save_random_adapter(model: nn.Module, folder: Path, rank: int) -> None:
    """Saves an adapter, in peft's format, for every attention and MLP projection of a transformers model."""
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    targets = set()
    for name, module in model.named_modules():
        if not (isinstance(module, nn.Linear) and name.endswith("_proj")):
            continue
        down = torch.randn(rank, module.in_features, generator=generator) / module.in_features**0.5
        up = torch.randn(module.out_features, rank, generator=generator) / rank
        tensors[f"base_model.model.{name}.lora_A.weight"] = down
        tensors[f"base_model.model.{name}.lora_B.weight"] = up
        targets.add(name.rpartition(".")[2])
    save_file(tensors, folder / PEFT_FILE)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": sorted(targets)}
    (folder / PEFT_CONFIG).write_text(json.dumps(config))
