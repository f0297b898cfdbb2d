"""Chooses which of a checkpoint's weights files are read, where it has variants such as fp16.

The variant None stands for the plain files.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

from omni_backend.errors import StartError, shown

# The stems of the two libraries' weights files.
DIFFUSERS = "diffusion_pytorch_model"
TRANSFORMERS = "model"
_SHARD = r"(?:-\d+-of-\d+)?"  # stands after the variant, or in older files of diffusers before it
_FILE = re.compile(rf"(?P<stem>(?:.*/)?[^./]+?){_SHARD}(?:\.(?!safetensors)(?P<variant>[\w-]+?){_SHARD})?\.safetensors")


def index_names(stem: str, variant: str | None) -> list[str]:
    """Returns the names that the index of a model's shards may have. Older releases of diffusers used the last two."""
    if variant is None:
        return [f"{stem}.safetensors.index.json"]
    return [
        f"{stem}.safetensors.index.{variant}.json",
        f"{stem}.safetensors.{variant}.index.json",
        f"{stem}.{variant}.safetensors.index.json",
    ]


def variants_in(names: Iterable[str]) -> set[str]:
    return {variant for by_variant in _grouped(names).values() for variant in by_variant if variant}


def variant_of(folder: Path, stem: str, wanted: str | None) -> str | None:
    """Returns the variant of one model's files that is read."""
    names = [path.name for path in folder.glob("*.safetensors")]
    return _choose(_grouped(names).get(stem, {}), wanted)


def other_variants(names: Iterable[str], wanted: str | None) -> list[str]:
    """Returns the files that are not read, because their model has another variant that is."""
    others = []
    for by_variant in _grouped(names).values():
        chosen = _choose(by_variant, wanted)
        for variant, files in by_variant.items():
            if variant != chosen:
                others += files
    return others


def check_variant(names: Collection[str], wanted: str | None) -> None:
    """Refuses a variant that no model has, and a setting that leaves some model without files."""
    present = variants_in(names)
    if wanted and wanted not in present:
        listed = ", ".join(sorted(present)) or "none"
        raise StartError(f"variant: the checkpoint has no {shown(wanted)}; it has {listed}")
    for stem, by_variant in _grouped(names).items():
        if Path(stem).name in (DIFFUSERS, TRANSFORMERS) and _choose(by_variant, wanted) not in by_variant:
            listed = ", ".join(sorted(map(str, by_variant)))
            raise StartError(f"variant: must be one of {listed}, as {stem} has only those")


def _choose(present: Collection[str | None], wanted: str | None) -> str | None:
    if wanted is None and len(present) == 1:
        return next(iter(present))
    return wanted if wanted in present else None


def _grouped(names: Iterable[str]) -> dict[str, dict[str | None, list[str]]]:
    """Groups the weights files among these names by their stem, and then by their variant."""
    groups: dict[str, dict[str | None, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in names:
        if match := _FILE.fullmatch(name):
            groups[match["stem"]][match["variant"]].append(name)
    return groups
