"""Matches layers against a list in a `quantization_config`, such as `ignore`."""

import re
from collections.abc import Iterable


class LayerNames:
    """Holds names of layers, and regular expressions after "re:". A name may leave out its first components.

    A published list may have a thousand names, and a model with experts has tens of thousands of layers. So the names
    are looked up in a set.
    """

    def __init__(self, entries: Iterable[str]) -> None:
        self._names: set[str] = set()
        self._patterns: list[re.Pattern[str]] = []
        for entry in entries:
            if entry.startswith("re:"):
                self._patterns.append(re.compile(entry.removeprefix("re:")))
            else:
                self._names.add(entry)

    def has_exactly(self, name: str) -> bool:
        return name in self._names

    def matches(self, layer: str) -> bool:
        components = layer.split(".")
        is_named = any(".".join(components[first:]) in self._names for first in range(len(components)))
        return is_named or any(pattern.match(layer) for pattern in self._patterns)
