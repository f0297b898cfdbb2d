"""OpenAI's gpt-oss."""

from omni_backend.runners.family import Family

FAMILY = Family(("gpt_oss",), {"text": f"{__name__}.runner"}, loads_dummy=True)
