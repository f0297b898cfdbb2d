"""Qwen3-TTS: a talker that turns text into audio codes, and a codec that decodes them."""

from omni_backend.config.roles import Role
from omni_backend.runners.family import Family

FAMILY = Family(
    architectures=("qwen3_tts",),
    runners={"synthesize": f"{__name__}.talker", "vocode": f"{__name__}.codec"},
    stages={"talker": Role.SYNTHESIZE, "code2wav": Role.VOCODE},
    loads_dummy=True,
)
