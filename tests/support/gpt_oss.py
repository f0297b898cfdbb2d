"""Small random checkpoints of gpt-oss, whose window is shorter than the tests' prompts."""

import json

import torch
from safetensors.torch import load_file, save_file

from omni_backend.config.settings import DEFAULT_MODEL
from tests.support.text import save_random_model

OPTIONS = {
    "num_hidden_layers": 3,
    "head_dim": 16,
    "sliding_window": 9,
    "num_local_experts": 6,
    "num_experts_per_tok": 3,
    "intermediate_size": 36,  # not a multiple of 8, so the experts are padded
    "swiglu_limit": 2.0,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1000.0,
        "factor": 8.0,
        "truncate": False,
        "original_max_position_embeddings": 64,
    },
}


def save_random_gpt_oss(folder, vocabulary=DEFAULT_MODEL, **options):
    save_random_model(folder, "gpt_oss", vocabulary, **OPTIONS | options)
    path = folder / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(path).items()}
    for name, weight in weights.items():
        if name.endswith(("proj_bias", "sinks")):  # transformers starts these near 0, which would hide their absence
            weight += torch.randn_like(weight)
    save_file(weights, path, {"format": "pt"})
    return folder


def save_random_mxfp4_gpt_oss(folder, vocabulary=DEFAULT_MODEL):
    """Saves a checkpoint whose experts are in MXFP4, as the published ones are."""
    save_random_gpt_oss(folder, vocabulary, intermediate_size=96)
    path = folder / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(path).items()}
    for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        weights[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.randint(122, 125, (experts, outputs, inputs // 32), dtype=torch.uint8)
    save_file(weights, path, {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
