"""Embedding models and cross-encoders, as sentence-transformers saves them."""

from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.runners.family import Family

ENCODERS = ("bert", "camembert", "distilbert", "mpnet", "roberta", "xlm-roberta")


def _embeds_or_scores(checkpoint: Checkpoint) -> bool:
    """Tells whether sentence-transformers has saved the checkpoint, or it has a classifier's or an encoder's head."""
    if (checkpoint.folder / "modules.json").exists():
        return True
    classes = checkpoint.read_json("config.json").get("architectures") or ()
    return any(name.endswith(("ForSequenceClassification", "ForMaskedLM")) for name in classes)


def _is_decoder(checkpoint: Checkpoint) -> bool:
    """Tells whether an encoder's architecture has been trained to generate text."""
    return bool(checkpoint.read_json("config.json").get("is_decoder"))


FAMILY = Family(
    architectures=ENCODERS,
    runners={"embedding": f"{__name__}.runner"},
    recognizes=_embeds_or_scores,
    declines=_is_decoder,
    loads_dummy=True,
)
