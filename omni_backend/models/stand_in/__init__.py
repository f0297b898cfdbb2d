"""A tiny language model with which `omni bench host` measures the host's overhead. A sleep simulates the GPU."""

from omni_backend.runners.family import Family

ARCHITECTURE = "omni_stand_in"
# The architecture is not listed, so that error messages do not offer it to users.
FAMILY = Family(
    architectures=(),
    runners={"text": f"{__name__}.runner"},
    recognizes=lambda checkpoint: checkpoint.architecture == ARCHITECTURE,
)
