"""Qwen3-Omni: a thinker that generates text, a talker that turns it into audio codes, and a codec that decodes them."""

from omni_backend.config.roles import Role
from omni_backend.runners.family import Family

FAMILY = Family(
    architectures=("qwen3_omni_moe",),
    runners={"speech": f"{__name__}.thinker", "talk": f"{__name__}.talker", "vocode": f"{__name__}.codec"},
    stages={"thinker": Role.GENERATE, "talker": Role.TALK, "code2wav": Role.VOCODE},
    loads_dummy=True,
)
