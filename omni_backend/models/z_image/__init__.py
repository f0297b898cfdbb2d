"""Z-Image."""

from omni_backend.config.roles import Role
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.runners.family import Family, lacks_flow_euler


def _is_unusual(checkpoint: Checkpoint) -> bool:
    """Our blocks always norm their queries and keys."""
    config = checkpoint.read_json("transformer/config.json")
    return lacks_flow_euler(checkpoint) or not config.get("qk_norm", True)


FAMILY = Family(
    ("ZImagePipeline",),
    dict.fromkeys(("draw", "tensors"), f"{__name__}.denoiser"),
    stages={"diffusion": Role.DRAW},
    loads_dummy=True,
    declines=_is_unusual,
)
