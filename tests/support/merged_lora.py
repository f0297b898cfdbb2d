"""Makes a random LoRA, and the checkpoint that it should be equal to."""

import json

import torch
from safetensors.torch import load_file, save_file

RANK = 2


def save_and_merge_lora(adapter_folder, weights_file, layers):
    """Saves a LoRA on these layers in peft's format, and adds it to their weights in `weights_file`."""
    generator = torch.Generator().manual_seed(0)
    weights = {name: tensor.clone() for name, tensor in load_file(weights_file).items()}
    adapter = {}
    for layer in layers:
        outputs, inputs = weights[f"{layer}.weight"].shape
        down = torch.randn(RANK, inputs, generator=generator) / 4
        up = torch.randn(outputs, RANK, generator=generator) / 4
        weights[f"{layer}.weight"] += up @ down
        adapter[f"base_model.model.{layer}.lora_A.weight"] = down
        adapter[f"base_model.model.{layer}.lora_B.weight"] = up
    save_file(weights, weights_file, {"format": "pt"})
    adapter_folder.mkdir()
    save_file(adapter, adapter_folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}
    (adapter_folder / "adapter_config.json").write_text(json.dumps(config))
