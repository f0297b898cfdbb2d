"""The diffusers backend. It serves any text-to-image checkpoint by calling the checkpoint's diffusers pipeline."""

from omni_backend.config.roles import Role
from omni_backend.runners.family import Family

FAMILY = Family(
    architectures=("DiffusionPipeline",),
    runners={"draw": f"{__name__}.runner"},
    stages={"diffusion": Role.DRAW},
    recognizes=lambda checkpoint: (checkpoint.folder / "model_index.json").exists(),
    loads_dummy=True,
)
