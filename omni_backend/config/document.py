"""Merges a YAML file and `--set` options into one tree of settings."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import yaml

from omni_backend.config.fields import Check, FieldError, parse_fields
from omni_backend.config.request_defaults import SETTING as DEFAULTS
from omni_backend.config.scalars import as_json, as_typed, plain_scalar, with_yaml_spellings
from omni_backend.errors import StartError, shown

MAX_DEPTH = 5
MAX_KEYS = 1000
HINTS = {
    "data_parallel_size": "num_replicas",
    "max_batch_size": "max_num_seqs",
    "device": "devices",
    "torch_dtype": "dtype",
    "timeout": "request_timeout",
}
Key = tuple[str, ...]


class Document:
    """Holds a tree of settings, and remembers where each came from, for error messages."""

    def __init__(self) -> None:
        self.tree: dict[str, Any] = {}
        self.origins: dict[Key, str] = {}

    def error(self, key: Key, cause: str) -> StartError:
        """Makes the error for a key. If the file lacks the key, it names the line of the section that could have it."""
        given = next((key[:depth] for depth in range(len(key), 0, -1) if key[:depth] in self.origins), None)
        origin = f" ({self.origins[given]})" if given else ""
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

    def merge_file(self, content: bytes, name: str) -> None:
        with _reading(name):
            loader = yaml.SafeLoader(content)
            node = loader.get_single_node()
            if not isinstance(node, yaml.MappingNode):
                raise StartError(f"{name} must hold a mapping of settings")
            self._merge(loader, node, (), name, name, with_lines=True)

    def merge_option(self, key: Key, value: str, name: str) -> None:
        """Takes a value from the command line. It is YAML only if it starts with a bracket or a quotation mark."""
        value = value.strip()
        with _reading(name):
            loader = yaml.SafeLoader(value)
            is_yaml = value.startswith(("{", "[", '"', "'"))
            node = loader.get_single_node() if is_yaml else plain_scalar(value)
            assert node is not None
            self._merge(loader, node, key, name, name, with_lines=False)

    def _merge(
        self, loader: yaml.SafeLoader, node: yaml.Node, at: Key, name: str, origin: str, with_lines: bool
    ) -> None:
        """Merges a node at the key `at`. With `with_lines`, each setting's origin includes its line number."""
        if not isinstance(node, yaml.MappingNode) or _depth_in_defaults(at):
            if at == ("edges",) and isinstance(node, yaml.SequenceNode):
                self.put(at, {}, origin)
                for index, item in enumerate(node.value):
                    origin = f"{name}, line {item.start_mark.line + 1}" if with_lines else name
                    self._merge(loader, item, (*at, str(index)), name, origin, with_lines)
            else:
                self.put(at, _value(node, at, origin), origin)
            return
        if len(at) >= MAX_DEPTH or len(self.origins) > MAX_KEYS:  # aliases can make a small file endless
            raise StartError(f"{name} is nested too deeply, or has too many keys")
        keys = [str(key.value) for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if keys[index] in keys[:index]:
                raise StartError(f"{keys[index]}: is given twice ({name}, line {key.start_mark.line + 1})")
        merged = yaml.MappingNode(node.tag, list(node.value))  # flattening `<<` changes the node
        loader.flatten_mapping(merged)
        if at and not self.origins.get(at):
            self.put(at, {}, origin)
        for key, value in merged.value:
            origin = f"{name}, line {key.start_mark.line + 1}" if with_lines else name
            self._merge(loader, value, (*at, str(key.value)), name, origin, with_lines)

    def section(self, at: Key) -> dict[str, Any]:
        node = self.tree
        for part in at:
            node = {} if node.get(part) is None else node[part]
            if not isinstance(node, dict):
                raise self.error(at, f"must be a mapping, not {shown(node)}")
        return node

    def parse(self, at: Key, checks: Mapping[str, Check], *sections: str) -> dict[str, Any]:
        """Checks the settings of one section. Its `sections` are left to the caller."""
        checks = {name: with_yaml_spellings(check) for name, check in checks.items()}
        try:
            values = parse_fields({**checks, **dict.fromkeys(sections, bool)}, self.section(at), HINTS)
        except FieldError as error:
            raise self.error((*at, error.field), error.cause) from None
        return {key: value for key, value in values.items() if key not in sections}


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise StartError(f"{name} is not valid YAML: {' '.join(str(error).split())}") from None


def _depth_in_defaults(key: Key) -> int:
    """Returns 1 for a parameter of `default_sampling_params`, more for a part of its value, and else 0."""
    inner = key[2:] if key[:1] == ("stages",) else key
    return len(inner) - 1 if inner[:1] == (DEFAULTS,) else 0


def _value(node: yaml.Node, key: Key, origin: str) -> object:
    depth = _depth_in_defaults(key)
    try:
        if depth > 1 or isinstance(node, yaml.MappingNode):
            return as_json(node)
        if not isinstance(node, yaml.SequenceNode):
            return as_typed(node)
        if not depth and key != ("served_model_name",):
            raise ValueError("this setting takes no list")
        return [as_typed(item) for item in node.value]
    except ValueError as error:
        raise StartError(f"{'.'.join(key)}: {error} ({origin})") from None
