"""A tiny language model whose device is simulated by a wait, for `omni bench host`."""

from omni_backend.runners.family import Family

ARCHITECTURE = "omni_stand_in"
FAMILY = Family((), {"text": f"{__name__}.runner"}, recognizes=lambda found: found.architecture == ARCHITECTURE)
