"""Z-Image."""

from omni_backend.config.roles import Role
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.runners.family import Family, lacks_flow_euler


def _is_unusual(checkpoint: Checkpoint) -> bool:
    """Our block has one epsilon, and diffusers gives the heads' norms this one."""
    config = checkpoint.read_json("transformer/config.json")
    return lacks_flow_euler(checkpoint) or not config.get("qk_norm", True) or config.get("norm_eps", 1e-5) != 1e-5


FAMILY = Family(
    ("ZImagePipeline",),
    dict.fromkeys(("draw", "tensors"), f"{__name__}.transformer"),
    stages={"diffusion": Role.DRAW},
    loads_dummy=True,
    declines=_is_unusual,
)
