"""Decoder-only language models from transformers."""

from omni_backend.runners.family import Family

FAMILY = Family(
    architectures=("llama", "qwen2", "qwen3", "qwen3_moe", "mistral", "mixtral", "phi3"),
    runners={"text": f"{__name__}.runner"},
    loads_dummy=True,
)
