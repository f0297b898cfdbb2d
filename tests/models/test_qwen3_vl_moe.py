"""Qwen3-VL with experts equals transformers, in both layouts that its checkpoints have."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from omni_backend.errors import StartError
from tests.models.test_vision_lm import CHATS, ask, check, expected
from tests.support.fp8 import BLOCK, QWEN, edit_config, in_blocks
from tests.support.local import local, tokens
from tests.support.qwen_vision import save_with_qwen_vision

EXPERTS = 4
HIDDEN_SIZE = 64
EXPERT_SIZE = 48
TEXT = {
    "num_hidden_layers": 3,
    "mlp_only_layers": [1],
    "head_dim": 16,
    "num_experts": EXPERTS,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": EXPERT_SIZE,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]},
}
DOWN_SHAPES = {"published": (EXPERTS, EXPERT_SIZE, HIDDEN_SIZE), "transformers": (EXPERTS, HIDDEN_SIZE, EXPERT_SIZE)}


def save_in_layout(folder, vocabulary, layout):
    save_with_qwen_vision(folder, "qwen3_vl_moe", vocabulary, TEXT, {"deepstack_visual_indexes": [0]})
    tensors = load_file(folder / "model.safetensors")
    if tensors["model.language_model.layers.0.mlp.experts.down_proj"].shape != DOWN_SHAPES[layout]:
        tensors = {name: x.mT.contiguous() if ".experts." in name else x.clone() for name, x in tensors.items()}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize(("layout", "kind"), [("published", "text"), ("transformers", "text-split")])
def test_chats_about_images_equal_transformers(tmp_path, small_vocabulary, layout, kind):
    check(kind, save_in_layout(tmp_path, small_vocabulary, layout), CHATS, "max_num_batched_tokens=11")


def save_in_fp8(folder, twin):
    """Quantizes the language model's layers, and leaves the dequantized weights in `twin`."""
    shutil.copytree(twin, folder)
    dequantized = {name: x.clone() for name, x in load_file(twin / "model.safetensors").items()}
    quantized = dict(dequantized)
    for name in dequantized:
        if "language_model" in name and name.removesuffix(".weight").endswith("_proj"):
            values, scales = in_blocks(dequantized[name])
            quantized |= {name: values, f"{name}_scale_inv": scales}
            dequantized[name] = values.float() * scales.repeat_interleave(BLOCK, -1).repeat_interleave(BLOCK, -2)
    save_file(dequantized, twin / "model.safetensors", {"format": "pt"})
    save_file(quantized, folder / "model.safetensors", {"format": "pt"})
    edit_config(folder, quantization_config=QWEN | {"ignored_layers": ["lm_head", "mlp.gate"]})
    return folder


@pytest.mark.parametrize("layout", DOWN_SHAPES)
def test_fused_experts_in_fp8_equal_their_dequantized_twin(tmp_path, small_vocabulary, layout):
    twin = save_in_layout(tmp_path / "twin", small_vocabulary, layout)
    folder = save_in_fp8(tmp_path / "fp8", twin)
    (wanted,) = expected(twin, CHATS[:1], 8)
    with local("text", folder, "max_num_batched_tokens=11") as pipeline:
        assert tokens(ask(pipeline, *CHATS[0], max_tokens=8)) == wanted


def test_fused_experts_in_fp8_without_their_scales_are_refused(tmp_path, small_vocabulary):
    folder = save_in_fp8(tmp_path / "fp8", save_in_layout(tmp_path / "twin", small_vocabulary, "published"))
    tensors = load_file(folder / "model.safetensors")
    kept = {name: x.clone() for name, x in tensors.items() if not name.endswith("experts.down_proj_scale_inv")}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(StartError, match=r"experts\.down_proj is in torch\.float8_e4m3fn, and lacks fp8 scales"):
        local("text", folder)
