"""Which of a checkpoint's weight files are read, where it has variants such as fp16."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

from omni_backend.errors import StartError, shown

DIFFUSERS, TRANSFORMERS = "diffusion_pytorch_model", "model"  # the stems of their files
_SHARD = r"(?:-\d+-of-\d+)?"  # after the variant, or in earlier releases of diffusers before it
_FILE = re.compile(rf"(?P<stem>(?:.*/)?[^./]+?){_SHARD}(?:\.(?!safetensors)(?P<variant>[\w-]+?){_SHARD})?\.safetensors")


def index_names(stem: str, variant: str | None) -> list[str]:
    """Of its shards, as the libraries name it now and as diffusers did."""
    if variant is None:
        return [f"{stem}.safetensors.index.json"]
    forms = "safetensors.index.{}", "safetensors.{}.index", "{}.safetensors.index"
    return [f"{stem}.{form.format(variant)}.json" for form in forms]


def variants_in(names: Iterable[str]) -> set[str]:
    return {variant for found in _by_stem(names).values() for variant in found if variant}


def variant_of(folder: Path, stem: str, wanted: str | None) -> str | None:
    """That of one model's files. None is the plain ones."""
    found = _by_stem(path.name for path in folder.glob("*.safetensors")).get(stem, {})
    return _choose(found, wanted)


def unread(names: Iterable[str], wanted: str | None) -> list[str]:
    """Those of other variants."""
    models = _by_stem(names).values()
    return [name for found in models for each in found.keys() - {_choose(found, wanted)} for name in found[each]]


def check_variant(names: Collection[str], wanted: str | None) -> None:
    if wanted and wanted not in (there := variants_in(names)):
        raise StartError(f"variant: the checkpoint has no {shown(wanted)}; it has {', '.join(sorted(there)) or 'none'}")
    for stem, found in _by_stem(names).items():
        if Path(stem).name in (DIFFUSERS, TRANSFORMERS) and _choose(found, wanted) not in found:
            raise StartError(f"variant: must be one of {', '.join(sorted(map(str, found)))}, as {stem} has only those")


def _choose(found: Collection[str | None], wanted: str | None) -> str | None:
    if wanted is None and len(found) == 1:
        return next(iter(found))
    return wanted if wanted in found else None


def _by_stem(names: Iterable[str]) -> dict[str, dict[str | None, list[str]]]:
    found: dict[str, dict[str | None, list[str]]] = defaultdict(lambda: defaultdict(list))
    for match in filter(None, map(_FILE.fullmatch, names)):
        found[match["stem"]][match["variant"]].append(match[0])
    return found
