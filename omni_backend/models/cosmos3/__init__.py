"""Cosmos3 Omni, which generates images and video. Its text tower is the first stage, and its pixel tower the second."""

from omni_backend.runners.family import Family

FAMILY = Family(
    # Cosmos3-Nano's checkpoint uses the second class name.
    architectures=("Cosmos3OmniPipeline", "Cosmos3OmniDiffusersPipeline"),
    runners={"image": f"{__name__}.runners", "video": f"{__name__}.video"},
    loads_dummy=True,
)
