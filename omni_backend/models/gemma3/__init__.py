"""Gemma 3, with or without its image encoder."""

from omni_backend.runners.family import Family

FAMILY = Family(architectures=("gemma3_text", "gemma3"), runners={"text": f"{__name__}.runner"}, loads_dummy=True)
