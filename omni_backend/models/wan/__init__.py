"""Wan 2.1 and 2.2, for text-to-video and image-to-video."""

from omni_backend.config.roles import Role
from omni_backend.runners.family import Family

FAMILY = Family(
    architectures=("WanPipeline", "WanImageToVideoPipeline"),
    runners={"video": f"{__name__}.denoiser"},
    stages={"diffusion": Role.DRAW},
    loads_dummy=True,
)
