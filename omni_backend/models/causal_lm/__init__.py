"""Decoder-only language models from transformers."""

from omni_backend.runners.family import Family

FAMILY = Family(
    # Only those whose attention is plain softmax over a prefix or a window. Others add biases, caps, sinks or
    # recurrent state, which paged attention would silently leave out.
    ("llama", "qwen2", "qwen3", "qwen3_moe", "mistral", "mixtral", "phi3"),
    {"text": f"{__name__}.runner"},
    loads_dummy=True,
)
