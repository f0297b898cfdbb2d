"""BAGEL, in two stages: the first prefills the prompt and may generate text, and the second denoises."""

from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.runners.family import Family


def _has_bagel_files(checkpoint: Checkpoint) -> bool:
    """Recognizes BAGEL by its files, since some revisions have a config.json that is not valid JSON."""
    return all((checkpoint.folder / name).exists() for name in ("llm_config.json", "vit_config.json"))


FAMILY = Family(
    architectures=("bagel",),
    runners={"image": f"{__name__}.runners"},
    recognizes=_has_bagel_files,
    loads_dummy=True,
)
