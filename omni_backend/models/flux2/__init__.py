"""FLUX.2-klein."""

from omni_backend.config.roles import Role
from omni_backend.runners.family import Family, lacks_flow_euler

FAMILY = Family(
    ("Flux2KleinPipeline",),
    dict.fromkeys(("draw", "tensors"), f"{__name__}.denoiser"),
    stages={"diffusion": Role.DRAW},
    loads_dummy=True,
    declines=lacks_flow_euler,
)
