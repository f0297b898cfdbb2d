"""Embedding models and cross-encoders, as sentence-transformers saves them."""

from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.runners.family import Family

ENCODERS = ("bert", "camembert", "distilbert", "mpnet", "roberta", "xlm-roberta")


def _has_modules(checkpoint: Checkpoint) -> bool:
    return (checkpoint.folder / "modules.json").exists()


def _is_decoder(checkpoint: Checkpoint) -> bool:
    """Tells whether an encoder's architecture has been trained to generate text."""
    return bool(checkpoint.read_json("config.json").get("is_decoder"))


FAMILY = Family(
    architectures=ENCODERS,
    runners={"embedding": f"{__name__}.runner"},
    recognizes=_has_modules,
    declines=_is_decoder,
    loads_dummy=True,
)
