"""OpenAI's gpt-oss."""

from omni_backend.runners.family import Family

FAMILY = Family(architectures=("gpt_oss",), runners={"text": f"{__name__}.runner"}, loads_dummy=True)
