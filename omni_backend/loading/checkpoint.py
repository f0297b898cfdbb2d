"""Finds a checkpoint, on disk or on the Hugging Face Hub. It never runs a checkpoint's code or reads its pickles."""

import glob
import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omni_backend.errors import StartError, shown
from omni_backend.host.adapter_files import PEFT_FILE, version_of
from omni_backend.loading.hub import NAMING, download_folder, explain, listed_files, repository_of
from omni_backend.loading.variants import check_variant, other_variants

CONFIGS = ("*.json", "*.txt", "*.jinja", "*tokenizer.model", "*spiece.model")
WEIGHTS = ("*.safetensors",)
SKIPPED = ["onnx/*", "original/*", "consolidated*"]  # copies of the weights in other formats
PIPELINE_INDEX = "model_index.json"
MODULAR_INDEX = "modular_model_index.json"
SAMPLES_PER_FILE = 256  # `Checkpoint.digest` reads about this many pieces of each weights file
SAMPLE_BYTES = 4096


def check_hub_id(model: str) -> None:
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", repository_of(model)):
        raise StartError(f"model: there is no folder {shown(model)}")


def first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def _matching(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    """Returns the names that match, by the rules of the hub's downloads."""
    from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]

    return list(filter_repo_objects(sorted(names), allow_patterns=list(patterns), ignore_patterns=SKIPPED))


def _names_in(folder: Path) -> list[str]:
    return [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]


def _within_parts(folder: Path, patterns: Sequence[str]) -> list[str]:
    """Limits file patterns to the component folders that a diffusers pipeline lists in its model_index.json.

    The files outside those folders are often copies of the weights in other formats.
    """
    checkpoint = Checkpoint(folder)
    if not checkpoint.is_pipeline:
        return list(patterns)
    limited = [pattern for pattern in patterns if "*" not in pattern]
    for part, value in checkpoint.pipeline_index().items():
        if isinstance(value, list) and any(value):
            limited += [f"{glob.escape(part)}/{pattern}" for pattern in patterns]
    return limited


def _download(model: str, patterns: Sequence[str], skipped: Sequence[str] = ()) -> Path:
    try:
        return download_folder(model, patterns, [*SKIPPED, *map(glob.escape, skipped)])
    except Exception as error:  # the hub's errors share no base class
        cause = explain(error)
        raise StartError(f"model: {shown(model)} is not a folder, and the hub did not give it: {cause}") from None


def _fetch(model: str, patterns: Sequence[str], variant: str | None) -> Path:
    """Fetches a repository's configs, and then, if the patterns ask for weights, those of one variant."""
    check_hub_id(model)
    folder = _download(model, NAMING)
    configs = [pattern for pattern in patterns if pattern not in WEIGHTS + NAMING]
    if configs:
        folder = _download(model, _within_parts(folder, configs))
    if not _wants_weights(patterns, variant):
        return folder
    weights = _within_parts(folder, WEIGHTS)
    names = _matching(listed_files(model, folder.name) or _names_in(folder), weights)
    check_variant(names, variant)
    return _download(model, weights, other_variants(names, variant))


def _repository(source: dict[Any, Any]) -> object:
    """Returns where a modular pipeline's part is kept. Older releases of diffusers saved that as `repo`."""
    return source.get("pretrained_model_name_or_path") or source.get("repo")


def _wants_weights(patterns: Sequence[str], variant: str | None) -> bool:
    return "*.safetensors" in patterns or variant is not None


@dataclass(frozen=True)
class SpareAdapters:
    """Describes the slots that a stage reserves for adapters that are loaded while it serves."""

    count: int  # the setting max_loras
    rank: int  # the setting max_lora_rank


@dataclass(frozen=True)
class Checkpoint:
    """Says where a model's files are on this machine, and which of them to load."""

    folder: Path  # for an adapter, it may be a single file
    adapters: dict[str, "Checkpoint"] = field(default_factory=dict)  # those in `lora_modules`
    dummy: bool = False  # its weights are random, with the shapes that its configs give
    spare: SpareAdapters | None = None
    # Such as "fp16". None selects the files without a variant, or else the model's only variant.
    variant: str | None = None

    @classmethod
    def locate(
        cls, model: str, patterns: Sequence[str] = CONFIGS + WEIGHTS, variant: str | None = None
    ) -> "Checkpoint":
        """Finds `model`, which is a folder or a hub id. From the hub, it fetches the files that match `patterns`."""
        if not Path(model).is_dir():
            return cls(_fetch(model, patterns, variant), variant=variant)
        folder = Path(model).resolve()
        if _wants_weights(patterns, variant):
            check_variant(_matching(_names_in(folder), _within_parts(folder, WEIGHTS)), variant)
        return cls(folder, variant=variant)

    @property
    def architecture(self) -> str:
        """Returns a diffusers pipeline's class name, or a transformers model's type."""
        if self.is_pipeline:
            return str(self.pipeline_index().get("_class_name"))
        return str(self.read_json("config.json").get("model_type"))

    @property
    def is_pipeline(self) -> bool:
        """Tells whether this is a diffusers pipeline."""
        return (self.folder / PIPELINE_INDEX).exists() or self.is_modular

    @property
    def is_modular(self) -> bool:
        """Tells whether this is a modular pipeline. A checkpoint that has both indexes counts as a plain one."""
        return (self.folder / MODULAR_INDEX).exists() and not (self.folder / PIPELINE_INDEX).exists()

    def optional_json(self, name: str) -> dict[str, Any]:
        """Reads a file that a checkpoint may lack. A missing one gives an empty dictionary."""
        return self.read_json(name) if (self.folder / name).exists() else {}

    def pipeline_index(self) -> dict[str, Any]:
        """Returns a diffusers pipeline's settings, and the library and the class of each of its parts."""
        if not self.is_modular:
            return self.read_json(PIPELINE_INDEX)
        index = self.read_json(MODULAR_INDEX)
        for name, value in index.items():
            match value:
                case [None, None, {"type_hint": [library, cls], **source}] if _repository(source):
                    index[name] = [library, cls]  # the pipeline was saved before this part was loaded
                case [library, cls, dict()]:
                    index[name] = [library, cls]
        return index

    def locate_part(self, name: str) -> tuple["Checkpoint", str]:
        """Returns the checkpoint that has a pipeline's part, and the part's folder in it.

        A modular pipeline may name another repository of the hub for a part. That part's files are fetched here.
        """
        if not self.is_modular or (self.folder / name).is_dir():
            return self, name
        source = self.read_json(MODULAR_INDEX)[name][-1]
        model = str(_repository(source))
        subfolder = str(source.get("subfolder") or "")
        # Neither may be a path, or a checkpoint could have any folder of this machine read.
        if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model) or not re.fullmatch(r"(\w[\w.-]*(/|$))*", subfolder):
            raise StartError(f"model: {self.folder} has no folder {name}, and names no repository of the hub for it")
        if source.get("revision"):
            model += f"@{source['revision']}"
        variant = source.get("variant") or self.variant
        prefix = f"{subfolder.rstrip('/')}/" if subfolder else ""
        folder = _download(model, [prefix + pattern for pattern in CONFIGS])
        if not self.dummy:
            weights = [prefix + pattern for pattern in WEIGHTS]
            names = _matching(listed_files(model, folder.name) or _names_in(folder), weights)
            folder = _download(model, weights, other_variants(names, variant))
        return Checkpoint(folder, dummy=self.dummy, variant=variant), subfolder

    def files(self, patterns: Sequence[str]) -> list[Path]:
        """Returns the files that match the patterns, in all variants that are on this machine."""
        return [self.folder / name for name in _matching(_names_in(self.folder), patterns)]

    def read_json(self, name: str) -> dict[str, Any]:
        try:
            content = json.loads((self.folder / name).read_bytes())
        except (OSError, ValueError) as error:
            raise StartError(f"model: cannot read {self.folder / name}: {error}") from None
        if not isinstance(content, dict):
            raise StartError(f"model: {self.folder / name} is not a JSON object")
        return content

    def digest(self) -> str:
        """Returns a fingerprint of the checkpoint.

        It hashes the configs, the adapters' versions, and evenly spaced samples of each weights file.
        """
        versions = {name: version_of(adapter.folder) for name, adapter in sorted(self.adapters.items())}
        digest = hashlib.sha256(repr(versions).encode())
        for path in self.config_files():
            digest.update(path.read_bytes())
        for path in self.weights_files():
            size = path.stat().st_size
            with path.open("rb") as file:
                for offset in range(0, size, max(size // SAMPLES_PER_FILE, SAMPLE_BYTES)):
                    file.seek(offset)
                    digest.update(file.read(SAMPLE_BYTES))
        return digest.hexdigest()

    def config_files(self) -> list[Path]:
        """Returns the components' configs. A pipeline's other files depend on which program has downloaded it."""
        return self.files(_within_parts(self.folder, ["config.json", "*/config.json"]))

    def weights_files(self) -> list[Path]:
        """Returns the files of this variant's weights. An adapter in the folder is not part of the model."""
        if self.dummy:
            return []
        weights = [self.folder] if self.folder.is_file() else self.files(_within_parts(self.folder, WEIGHTS))
        skipped = set(other_variants(map(str, weights), self.variant))
        return [path for path in weights if str(path) not in skipped and path.name != PEFT_FILE]
