"""Small random checkpoints of Gemma 3, whose windows are shorter than the tests' prompts and images."""

import torch
import transformers

from omni_backend.config.settings import DEFAULT_MODEL
from tests.support.text import save_random_model

WINDOW = 12
IMAGE_TOKENS = 16
TEXT_OPTIONS = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "sliding_window": WINDOW,
    "head_dim": 32,
    "query_pre_attn_scalar": 12,
    "final_logit_softcapping": 8.0,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e4},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    },
}
IMAGE_MARKS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
TEMPLATE = """{% for m in messages %}<|im_start|>{{ m.role }} {% for part in m.content %}
{{- part.text if part.type == 'text' else '<start_of_image>' }}{% endfor %}<|im_end|>
{%- endfor %}{% if add_generation_prompt %}<|im_start|>model{% endif %}"""


def save_random_gemma3_text(folder, vocabulary=DEFAULT_MODEL, **options):
    untied = {"tie_word_embeddings": False}  # or else each token of a random model would predict itself
    return save_random_model(folder, "gemma3_text", vocabulary, **TEXT_OPTIONS | untied | options)


def save_random_gemma3(folder, vocabulary=DEFAULT_MODEL, **image_options):
    """Saves a model with an image encoder. `image_options` go into its image processor's config."""
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(vocabulary, extra_special_tokens=IMAGE_MARKS)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    text = {
        "vocab_size": len(tokenizer),
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "pad_token_id": 2,
        "eos_token_id": 2,
    }
    vision = {"num_hidden_layers": 3, "image_size": 64, "patch_size": 8, "vision_use_head": False}
    config = transformers.Gemma3Config(
        text_config=sizes | text | TEXT_OPTIONS,
        vision_config=sizes | vision,
        mm_tokens_per_image=IMAGE_TOKENS,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
        image_token_index=tokenizer.image_token_id,
    )
    model = transformers.Gemma3ForConditionalGeneration(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            # The norms and the projector start at 0. Large tied embeddings would make each token predict itself.
            weight += (0.05 if "embed_tokens" in name else 0.2) * torch.randn_like(weight)
    model.save_pretrained(folder)
    images = transformers.Gemma3ImageProcessorPil(size={"height": 64, "width": 64}, **image_options)
    transformers.Gemma3Processor(images, tokenizer, TEMPLATE, image_seq_length=IMAGE_TOKENS).save_pretrained(folder)
    return folder
