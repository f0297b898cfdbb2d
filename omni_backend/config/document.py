"""YAML and `--set` options, merged into one tree of settings."""

from collections.abc import Mapping
from typing import Any

import yaml

from omni_backend.config.fields import Check, FieldError, parse_fields
from omni_backend.errors import StartError, shown

MAX_DEPTH = 4
HINTS = {
    "data_parallel_size": "num_replicas",
    "max_batch_size": "max_num_seqs",
    "device": "devices",
    "torch_dtype": "dtype",
    "timeout": "request_timeout",
}
Key = tuple[str, ...]


class Document:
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
        if at == ("edges",) and isinstance(node, yaml.SequenceNode):
            self.put(at, {}, origin)
            for index, item in enumerate(node.value):
                origin = f"{name}, line {item.start_mark.line + 1}" if lines else name
                self._merge(loader, item, (*at, str(index)), name, origin, lines)
            return
        if not isinstance(node, yaml.MappingNode):
            if not at:
                raise StartError(f"{name} must hold a mapping of settings")
            if at == ("served_model_name",) and node:  # as they are written, even if they look like numbers
                names = node.value if isinstance(node, yaml.SequenceNode) else [node]
                return self.put(
                    at, [each.value if isinstance(each, yaml.ScalarNode) else None for each in names], origin
                )
            if isinstance(node, yaml.SequenceNode):
                raise StartError(f"{'.'.join(at)}: this setting takes no list ({origin})")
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
