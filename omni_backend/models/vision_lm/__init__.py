"""Language models that also read images: Qwen3-VL and SmolVLM."""

from omni_backend.runners.family import Family

FAMILY = Family(("qwen3_vl", "idefics3", "smolvlm"), {"text": f"{__name__}.runner"}, loads_dummy=True)
