"""Cosmos3 Omni, for images and video: its tower for text is the first stage, and its tower for pixels the second."""

from omni_backend.runners.family import Family

FAMILY = Family(
    ("Cosmos3OmniPipeline", "Cosmos3OmniDiffusersPipeline"),  # Cosmos3-Nano has the second name
    {"image": f"{__name__}.runners", "video": f"{__name__}.video"},
    loads_dummy=True,
)
