"""Registers the Qwen3-ASR family."""

from omni_backend.config.roles import Role
from omni_backend.runners.family import Family

FAMILY = Family(
    architectures=("qwen3_asr",),
    runners={"transcribe": f"{__name__}.runner"},
    stages={"asr": Role.TRANSCRIBE},
    loads_dummy=True,
)
