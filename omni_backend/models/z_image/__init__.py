"""Z-Image."""

from omni_backend.config.roles import Role
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.runners.family import Family, lacks_flow_euler


def _is_unsupported(checkpoint: Checkpoint) -> bool:
    """Tells whether the checkpoint has another noise scheduler or no QK norm. This family's blocks always apply one."""
    config = checkpoint.read_json("transformer/config.json")
    return lacks_flow_euler(checkpoint) or not config.get("qk_norm", True)


FAMILY = Family(
    architectures=("ZImagePipeline",),
    runners={"draw": f"{__name__}.denoiser", "tensors": f"{__name__}.denoiser"},
    stages={"diffusion": Role.DRAW},
    loads_dummy=True,
    declines=_is_unsupported,
)
