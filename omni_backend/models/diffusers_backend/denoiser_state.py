"""Puts back the attributes of denoisers in which a pipeline keeps a request's state.

A pipeline removes that state when it ends. One that is cancelled or fails would leave it for the next request.
"""

import copy
from collections.abc import Iterable
from typing import Any

from torch import nn

# The attributes that every module has, such as its parameters and its hooks. Adapters change the hooks.
_TORCH_ATTRIBUTES = set(vars(nn.Module()))


class DenoiserState:
    def __init__(self, denoisers: Iterable[nn.Module]) -> None:
        modules = [module for denoiser in denoisers for module in denoiser.modules()]
        self._saved = {module: _copied(_own_attributes(module)) for module in modules}

    def restore(self) -> None:
        for module, saved in self._saved.items():
            for name in _own_attributes(module).keys() - saved.keys():
                delattr(module, name)
            vars(module).update(_copied(saved))


def _own_attributes(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _TORCH_ATTRIBUTES}


def _copied(attributes: dict[str, Any]) -> dict[str, Any]:
    """Copies the containers among the attributes, since a denoiser may fill them in place."""
    containers = {name: copy.copy(value) for name, value in attributes.items() if type(value) in (dict, list, set)}
    return attributes | containers
