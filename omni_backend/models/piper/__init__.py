"""Registers the family of Piper voices, which onnxruntime runs."""

from omni_backend.models.piper.files import locate_voices, relative_voice_paths
from omni_backend.runners.family import Family

FAMILY = Family(
    ("piper",),
    {"speak": f"{__name__}.runner"},
    locate=lambda model, config: locate_voices(model, config.voices),
    files=lambda checkpoint, config: relative_voice_paths(checkpoint, config.voices),
)
