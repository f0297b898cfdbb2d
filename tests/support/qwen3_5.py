"""Small random Qwen3.5 checkpoints."""

import torch
import transformers

from tests.support.local import greedy, tokens
from tests.support.qwen_vision import SIZES, save_with_qwen_vision

LINEAR = "linear_attention"
FULL = "full_attention"
TEXT = {
    "num_hidden_layers": 4,
    "layer_types": [LINEAR, LINEAR, FULL, LINEAR],  # the first of two pipeline ranks has no attention layer
    "head_dim": 32,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 100.0,
        "mrope_section": [4, 2, 2],
        "partial_rotary_factor": 0.5,
    },
}
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
}
# Triton's interpreter takes its time for each head.
FEW_HEADS = {
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}
# For the GPU's scenarios. Four ranks can split these heads, and larger weights would magnify int8's rounding.
ON_GPU = FEW_HEADS | {"linear_num_key_heads": 4, "linear_num_value_heads": 4, "initializer_range": 0.1}


@torch.no_grad()
def make_errors_show(model):
    """Fresh weights would hide a missing norm, and a wrong state too, since they forget it within a token or two."""
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.uniform_(-5, -2)
        elif weight.ndim == 1:
            weight += 0.2 * torch.randn_like(weight)


def save_text_only(folder, vocabulary, experts=False, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(vocabulary)
    torch.manual_seed(0)
    settings = SIZES | TEXT | {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
    settings |= {"vocab_size": len(tokenizer), "eos_token_id": 2} | (EXPERTS if experts else {}) | options
    config = transformers.AutoConfig.for_model("qwen3_5_moe_text" if experts else "qwen3_5_text", **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    make_errors_show(model)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_with_vision(folder, vocabulary, experts=False, **options):
    text = TEXT | (EXPERTS if experts else {}) | options
    model_type = "qwen3_5_moe" if experts else "qwen3_5"
    return save_with_qwen_vision(folder, model_type, vocabulary, text, prepare=make_errors_show)


def assert_equal(pipeline, reference, prompts, count, **options):
    """Checks the greedy tokens of prompts that are sent together."""
    asked = [greedy(pipeline, prompt, count, **options) for prompt in prompts]
    assert list(map(tokens, asked)) == [reference.greedy(prompt, count) for prompt in prompts]
