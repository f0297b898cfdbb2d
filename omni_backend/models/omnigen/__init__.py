"""OmniGen, split into a prompt stage and a denoising stage."""

from omni_backend.runners.family import Family

FAMILY = Family(architectures=("OmniGenPipeline",), runners={"image": f"{__name__}.runners"}, loads_dummy=True)
