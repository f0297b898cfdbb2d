"""The transformers backend: runs a language model or an image-text model from transformers' own module.

Our attention, linear and expert layers are put into that module. `runner.py` is the place to start reading.
"""

from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.runners.family import Family

# The names of transformers' classes that generate text end in one of these.
_CLASS_ENDINGS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "ForImageTextToText")


def _generates_text(checkpoint: Checkpoint) -> bool:
    classes = checkpoint.read_json("config.json").get("architectures")
    return isinstance(classes, list) and any(str(name).endswith(_CLASS_ENDINGS) for name in classes)


FAMILY = Family(
    architectures=(),
    runners={"text": f"{__name__}.runner"},
    recognizes=_generates_text,
    loads_dummy=True,
)
