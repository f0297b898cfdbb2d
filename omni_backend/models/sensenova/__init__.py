"""SenseNova-U1. It has one transformer for the prompt and one for the generated image, and each runs in a stage."""

from omni_backend.runners.family import Family

FAMILY = Family(architectures=("neo_chat",), runners={"image": f"{__name__}.runners"}, loads_dummy=True)
