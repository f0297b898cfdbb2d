"""A small demonstration model that generates an image of one coloured shape. Its denoiser ships in this package."""

from omni_backend.runners.family import Family

# The checkpoint is the prompt encoder, SmolLM2, which has Llama's architecture.
FAMILY = Family(architectures=("llama",), runners={"image": f"{__name__}.runners"}, loads_dummy=True)
