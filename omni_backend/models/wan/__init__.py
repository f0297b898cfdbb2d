"""Wan 2.1 and 2.2: video from text, and from an image."""

from omni_backend.config.roles import Role
from omni_backend.runners.family import Family

FAMILY = Family(
    ("WanPipeline", "WanImageToVideoPipeline"),
    {"video": f"{__name__}.denoiser"},
    stages={"diffusion": Role.DRAW},
    loads_dummy=True,
)
