"""Reads and writes pipeline files. An error names the key, and the line or option that gave it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import yaml

from omni_backend.config.fields import Check, FieldError, checks_of, parse_fields, unknown
from omni_backend.config.settings import (
    DEFAULT_MODEL,
    FORMAT_VERSION,
    KINDS,
    ConnectorConfig,
    PipelineConfig,
    StageConfig,
    TransferConfig,
)
from omni_backend.errors import StartError, shown

FILE_NAME = "pipeline.yaml"  # in an exported repository, inside the folder of the model NAME
MAX_FILE_BYTES = 1 << 20
MAX_DEPTH = 4
HINTS = {
    "data_parallel_size": "num_replicas",
    "max_batch_size": "max_num_seqs",
    "device": "devices",
    "torch_dtype": "dtype",
    "timeout": "request_timeout",
}
Key = tuple[str, ...]


class _Document:
    """A tree of settings that remembers where each came from."""

    def __init__(self) -> None:
        self.tree: dict[str, Any] = {}
        self.origins: dict[Key, str] = {}

    def error(self, key: Key, cause: str) -> StartError:
        origin = f" ({self.origins[key]})" if key in self.origins else ""
        return StartError(f"{'.'.join(key)}: {cause}{origin}")

    def put(self, key: Key, value: object, origin: str) -> None:
        node = self.tree
        for depth, part in enumerate(key[:-1], 1):
            if not isinstance(node.get(part), dict):
                node[part] = {}
                self.origins[key[:depth]] = origin
            node = node[part]
        node[key[-1]] = value
        self.origins[key] = origin

    def merge(self, source: str | bytes, at: Key, name: str, lines: bool) -> None:
        try:
            loader = yaml.SafeLoader(source)
            self._merge(loader, loader.get_single_node(), at, name, name, lines)
        except (yaml.YAMLError, RecursionError, ValueError) as error:
            raise StartError(f"{name} is not valid YAML: {' '.join(str(error).split())}") from None

    def _merge(
        self, loader: yaml.SafeLoader, node: yaml.Node | None, at: Key, name: str, origin: str, lines: bool
    ) -> None:
        if len(at) > MAX_DEPTH or len(self.origins) > 1000:  # aliases can make a small file endless
            raise StartError(f"{name} is nested too deeply, or has too many keys")
        if not isinstance(node, yaml.MappingNode):
            if not at:
                raise StartError(f"{name} must hold a mapping of settings")
            if isinstance(node, yaml.SequenceNode):
                raise StartError(f"{'.'.join(at)}: no setting takes a list ({origin})")
            self.put(at, loader.construct_object(node) if node else None, origin)
            return
        own = [str(key.value) for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if own[index] in own[:index]:
                raise StartError(f"{own[index]}: is given twice ({name}, line {key.start_mark.line + 1})")
        merged = yaml.MappingNode(node.tag, list(node.value))  # flattening `<<` changes the node
        loader.flatten_mapping(merged)
        if at and not self.origins.get(at):
            self.put(at, {}, origin)
        for key, value in merged.value:
            origin = f"{name}, line {key.start_mark.line + 1}" if lines else name
            self._merge(loader, value, (*at, str(key.value)), name, origin, lines)

    def section(self, at: Key) -> dict[str, Any]:
        node = self.tree
        for part in at:
            node = {} if node.get(part) is None else node[part]
            if not isinstance(node, dict):
                raise self.error(at, f"must be a mapping, not {shown(node)}")
        return node

    def parse(self, at: Key, checks: Mapping[str, Check], *sections: str) -> dict[str, Any]:
        try:
            values = parse_fields({**checks, **dict.fromkeys(sections, bool)}, self.section(at), HINTS)
        except FieldError as error:
            raise self.error((*at, error.field), error.cause) from None
        return {key: value for key, value in values.items() if key not in sections}


def load_pipeline(source: str, model: str | None = None, overrides: Sequence[str] = ()) -> PipelineConfig:
    """`source` is a kind of pipeline or the path of a file; each override is `dotted.key=value`."""
    document = _Document()
    if source in KINDS:
        document.tree.update(kind=source)
    else:
        _read(document, Path(source))
    if model is not None:
        document.put(("model",), model, "--model")
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals or not key:
            raise StartError(f"--set: expected dotted.key=value, not {shown(override)}")
        document.merge(value, tuple(key.strip().split(".")), "--set", lines=False)
    return _build(document)


def dump_pipeline(config: PipelineConfig) -> str:
    return yaml.safe_dump(msgspec.to_builtins(config), sort_keys=False)


def _read(document: _Document, path: Path) -> None:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise StartError(f"pipeline: not one of {', '.join(KINDS)}, and not a readable file: {error}") from None
    if len(content) > MAX_FILE_BYTES:
        raise StartError(f"pipeline: {path} is larger than {MAX_FILE_BYTES} bytes")
    document.merge(content, (), str(path), lines=True)
    model = document.tree.get("model")
    if isinstance(model, str) and model and (path.parent / model).is_dir():
        document.tree["model"] = str((path.parent / model).resolve())


def _build(document: _Document) -> PipelineConfig:
    stage_checks = checks_of(StageConfig)
    top = document.parse((), checks_of(PipelineConfig) | stage_checks, "stages", "kv_transfer_config")
    shared = {key: top.pop(key) for key in stage_checks if key in top}
    named = document.section(("stages",))
    kind = top.setdefault("kind", _infer_kind(top.get("name"), set(named)))
    for stage in named:
        if stage not in KINDS[kind]:
            raise document.error(("stages", stage), unknown(stage, KINDS[kind]).cause)
    stages = {stage: StageConfig(**shared | document.parse(("stages", stage), stage_checks)) for stage in KINDS[kind]}
    for setting in ("dtype", "block_size"):
        if len({getattr(stage, setting) for stage in stages.values()}) > 1:
            raise StartError(f"{setting}: pages move between the stages, so all need the same; set it at the top")

    at = ("kv_transfer_config",)
    extra = document.parse((*at, "kv_connector_extra_config"), checks_of(ConnectorConfig))
    transfer = document.parse(at, checks_of(TransferConfig), "kv_connector_extra_config")
    if len(stages) == 1 and (transfer or extra):
        raise document.error(at, "this pipeline has one stage, and moves no pages")
    if transfer.get("kv_connector") == "inline" and (extra or "kv_lease_duration" in transfer):
        raise document.error(at, "the inline connector has no lease and no kv_connector_extra_config")
    defaults: dict[str, Any] = {"version": FORMAT_VERSION, "name": kind.partition("-")[0], "model": DEFAULT_MODEL}
    return PipelineConfig(
        **defaults | top,
        stages=stages,
        kv_transfer_config=TransferConfig(**transfer, kv_connector_extra_config=ConnectorConfig(**extra)),
    )


def _infer_kind(name: str | None, stages: set[str]) -> str:
    if stages & KINDS["text-split"].keys():
        return "text-split"
    return name if name in KINDS and "diffusion" not in stages else "image"
