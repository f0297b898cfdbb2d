"""FLUX.2-dev and FLUX.2-klein."""

from omni_backend.config.roles import Role
from omni_backend.runners.family import Family, lacks_flow_euler

FAMILY = Family(
    architectures=("Flux2Pipeline", "Flux2KleinPipeline"),
    runners={"draw": f"{__name__}.denoiser", "tensors": f"{__name__}.denoiser"},
    stages={"diffusion": Role.DRAW},
    loads_dummy=True,
    declines=lacks_flow_euler,
)
