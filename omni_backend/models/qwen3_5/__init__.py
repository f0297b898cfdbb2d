"""Qwen3.5: dense or with experts, and with or without an image encoder."""

from omni_backend.runners.family import Family

FAMILY = Family(
    architectures=("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"),
    runners={"text": f"{__name__}.runner"},
    loads_dummy=True,
)
