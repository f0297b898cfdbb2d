"""Small random checkpoints in each fp8 format."""

import json
from functools import partial

from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from omni_backend.config.settings import DEFAULT_MODEL
from omni_backend.ops.fp8 import FP8
from tests.models.test_causal_lm import QWEN3_MOE
from tests.support.text import Reference, save_random_model

BLOCK = 16
QWEN = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def in_blocks(weight):
    """Returns a matrix, or a stack of them, in fp8, and the scale of each block."""
    blocks = weight.unflatten(-2, (-1, BLOCK)).unflatten(-1, (-1, BLOCK))
    scales = blocks.abs().amax((-3, -1), keepdim=True) / 448
    return (blocks / scales).to(FP8).view(weight.shape), scales[..., 0, :, 0]


def as_qwen_does(folder, layers=("_proj",)):
    weights = {name: weight.clone() for name, weight in load_file(folder / "model.safetensors").items()}
    for name in [name for name in weights if name.removesuffix(".weight").endswith(layers)]:
        weights[name], weights[f"{name}_scale_inv"] = in_blocks(weights[name])
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    edit_config(folder, quantization_config=QWEN | {"modules_to_not_convert": ["lm_head", "mlp.gate"]})
    return Reference(folder)


def as_red_hat_does(folder, preset):
    """The reference would round the activations too, which we never do, so it is read before the config says so."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams

    model, scheme = AutoModelForCausalLM.from_pretrained(folder), preset_name_to_scheme(preset, ["Linear"])
    activations, scheme.input_activations = scheme.input_activations, None
    if scheme.weights.block_structure:
        scheme.weights.block_structure = [BLOCK, BLOCK]
    ignore = ["lm_head", "model.layers.1.self_attn.k_proj"]
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=ignore))
    for layer in [layer for layer in model.modules() if hasattr(layer, "weight_scale")]:
        rows, columns = (*layer.weight_scale.shape, 1)[:2]
        largest = layer.weight.data.unflatten(0, (rows, -1)).unflatten(2, (columns, -1)).abs().amax((1, 3))
        layer.weight_scale.data = calculate_qparams(-largest, largest, scheme.weights)[0].view(layer.weight_scale.shape)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="float-quantized")
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(str(folder))
    reference, config = Reference(folder), json.loads((folder / "config.json").read_text())["quantization_config"]
    config["config_groups"]["group_0"]["input_activations"] = activations.model_dump(mode="json")
    edit_config(folder, quantization_config=config)
    return reference


# How each is quantized, its model type, and that model's options.
FORMATS = {
    "block-wise": (as_qwen_does, "qwen3", {"head_dim": 16}),
    "block-wise experts": (as_qwen_does, "qwen3_moe", QWEN3_MOE),
    "by channel": (partial(as_red_hat_does, preset="FP8_DYNAMIC"), "qwen2", {}),
    "by tensor": (partial(as_red_hat_does, preset="FP8"), "phi3", {}),
    "by block": (partial(as_red_hat_does, preset="FP8_BLOCK"), "llama", {}),
}


def save_fp8(folder, name, vocabulary=DEFAULT_MODEL, **options):
    """Returns transformers' reference for it."""
    quantize, model_type, usual = FORMATS[name]
    return quantize(save_random_model(folder, model_type, vocabulary, **usual | options))
