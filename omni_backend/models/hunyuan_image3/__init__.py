"""HunyuanImage-3. A single mixture-of-experts model prefills the prompt, may reason about it, and denoises."""

from omni_backend.loading.checkpoint import CONFIGS
from omni_backend.runners.family import Family

FAMILY = Family(
    architectures=("hunyuan_image_3_moe",),
    runners={"image": f"{__name__}.runners"},
    configs=(*CONFIGS, "system_prompt.py"),  # system_prompt.py is only parsed, and never executed.
    loads_dummy=True,
)
