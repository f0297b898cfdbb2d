"""Qwen3-VL with experts equals transformers, in both layouts that its checkpoints have."""

import pytest
from safetensors.torch import load_file, save_file

from tests.models.test_vision_lm import CHATS, check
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
