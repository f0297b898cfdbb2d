"""SenseNova-U1. It has one set of blocks for text and one for the generated image, and each set is a stage."""

from omni_backend.runners.family import Family

FAMILY = Family(("neo_chat",), {"image": f"{__name__}.runners"}, loads_dummy=True)
