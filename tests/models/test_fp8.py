"""Checkpoints in fp8, against transformers, which widens them on a CPU."""

import json
import re

import pytest
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from omni_backend.errors import StartError
from omni_backend.ops.fp8 import FP8
from tests.layers.test_triton_kernels import assert_equals_transformers, on_kernels, replays
from tests.models.test_causal_lm import QWEN3_MOE
from tests.support.local import greedy, local, tokens
from tests.support.text import Reference, save_random_model

BLOCK = 16
QWEN = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def as_qwen_does(folder):
    weights = {name: weight.clone() for name, weight in load_file(folder / "model.safetensors").items()}
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        blocks = weights[name].unflatten(0, (-1, BLOCK)).unflatten(2, (-1, BLOCK))
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        weights[name], weights[f"{name}_scale_inv"] = (
            (blocks / scales).to(FP8).view(weights[name].shape),
            scales[:, 0, :, 0],
        )
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    edit_config(folder, quantization_config=QWEN | {"modules_to_not_convert": ["lm_head", "mlp.gate"]})
    return Reference(folder)


def as_red_hat_does(folder, preset):
    """The reference would round the activations too, which we never do, so it is read before the config says so."""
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


CHECKPOINTS = {
    "block-wise": lambda folder: as_qwen_does(save_random_model(folder, "qwen3", head_dim=16)),
    "block-wise experts": lambda folder: as_qwen_does(save_random_model(folder, "qwen3_moe", **QWEN3_MOE)),
    "by channel": lambda folder: as_red_hat_does(save_random_model(folder, "qwen2"), "FP8_DYNAMIC"),
    "by tensor": lambda folder: as_red_hat_does(save_random_model(folder, "phi3"), "FP8"),
    "by block": lambda folder: as_red_hat_does(save_random_model(folder, "llama"), "FP8_BLOCK"),
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_greedy_tokens_equal_transformers_as_they_are_and_widened(tmp_path, name):
    reference, sizes = CHECKPOINTS[name](tmp_path), {}
    assert any(weight.dtype is FP8 for weight in load_file(tmp_path / "model.safetensors").values())
    for kernels in ("auto", "torch"):
        with local("text", tmp_path, f"kernels={kernels}") as pipeline:
            assert_equals_transformers(pipeline, reference, 24)
            sizes[kernels] = pipeline.stages["ar"].parts.worker.runner.stack.block_bytes
    with on_kernels("text", tmp_path, "max_model_len=64") as pipeline:
        assert_equals_transformers(pipeline, reference, 5)
        assert replays(pipeline, "ar")
        kept = not torch.cuda.is_available() or torch.cuda.get_device_capability() >= (8, 9)
        assert (pipeline.stages["ar"].parts.worker.runner.stack.block_bytes < sizes["torch"] / 2) == kept


@pytest.mark.long
def test_ranks_cut_through_blocks(tmp_path):
    reference = as_qwen_does(save_random_model(tmp_path, "qwen3_moe", **QWEN3_MOE | {"moe_intermediate_size": 48}))
    with on_kernels("text", tmp_path, "max_model_len=64", "tensor_parallel_size=2") as pipeline:
        assert_equals_transformers(pipeline, reference, 5)


def test_dummy_weights_take_the_checkpoints_room(tmp_path):
    CHECKPOINTS["block-wise experts"](tmp_path)
    sizes = set()
    for load_format in ("auto", "dummy"):
        with on_kernels("text", tmp_path, "max_model_len=64", f"load_format={load_format}") as pipeline:
            assert len(tokens(greedy(pipeline, "A", 2, ignore_eos=True))) == 2
            sizes.add(pipeline.stages["ar"].parts.worker.runner.weight_bytes)
    assert len(sizes) == 1


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "awq"}, "only those in fp8 are supported, not 'awq'"),
        (
            {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"type": "int", "num_bits": 8}}}},
            "only dense fp8",
        ),
        (QWEN | {"weight_block_size": [32, 32]}, "have the shape [4, 4], which fits no fp8 format"),
        (QWEN | {"weight_block_size": "large"}, "the size of its fp8 blocks is 'large'"),
        (None, "has no fp8 scale or quantization_config"),
    ],
)
def test_what_would_be_misread_is_refused(tmp_path, config, message):
    CHECKPOINTS["block-wise"](tmp_path)
    edit_config(tmp_path, quantization_config=config)
    with pytest.raises(StartError, match=re.escape(message)):
        local("text", tmp_path)
