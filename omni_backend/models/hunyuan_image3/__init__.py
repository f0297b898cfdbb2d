"""HunyuanImage-3. One mixture of experts reads the prompt, may reason about it, and generates the image."""

from omni_backend.loading.checkpoint import CONFIGS
from omni_backend.runners.family import Family

FAMILY = Family(
    ("hunyuan_image_3_moe",),
    {"image": f"{__name__}.runners"},
    configs=(*CONFIGS, "system_prompt.py"),  # which is parsed, and never run
    loads_dummy=True,
)
