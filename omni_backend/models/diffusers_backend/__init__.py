"""The diffusers backend, which serves any text-to-image checkpoint by calling its own pipeline class."""

from omni_backend.config.roles import Role
from omni_backend.runners.family import Family

FAMILY = Family(
    ("DiffusionPipeline",),
    {"draw": f"{__name__}.runner"},
    stages={"diffusion": Role.DRAW},
    recognizes=lambda checkpoint: (checkpoint.folder / "model_index.json").exists(),
    loads_dummy=True,
)
