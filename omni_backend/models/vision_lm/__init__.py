"""Vision-language models: Qwen3-VL, dense and with experts, and SmolVLM."""

from omni_backend.runners.family import Family

FAMILY = Family(
    architectures=("qwen3_vl", "qwen3_vl_moe", "idefics3", "smolvlm"),
    runners={"text": f"{__name__}.runner"},
    loads_dummy=True,
)
