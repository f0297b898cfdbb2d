"""Finds a connector by its name in `kv_connector`. Each is imported only when it is used."""

from importlib.metadata import entry_points
from pkgutil import resolve_name

import torch

from omni_backend.config.settings import CONNECTOR_GROUP, TransferConfig
from omni_backend.errors import StartError
from omni_backend.kv.layout import Layout
from omni_backend.transfer.connector import Connector
from omni_backend.transfer.inline import InlineConnector
from omni_backend.transfer.peers import PeerConnector
from omni_backend.transfer.transport import Transport

TRANSPORTS = {
    "nixl": "omni_backend.transfer.nixl:NixlTransport",
    "mooncake": "omni_backend.transfer.mooncake:MooncakeTransport",
}


def make_connector(config: TransferConfig, memory: torch.Tensor, layout: Layout) -> Connector:
    """Returns the configured connector. `memory` is the whole pool, as bytes."""
    if config.kv_connector == "inline":
        return InlineConnector(memory, layout)
    return PeerConnector(memory, layout, lambda: _find(config.kv_connector)(memory, config.kv_connector_extra_config))


def _find(name: str) -> type[Transport[object]]:
    target = TRANSPORTS.get(name) or entry_points(group=CONNECTOR_GROUP)[name].value
    try:
        found = resolve_name(target)
    except StartError:
        raise
    except Exception as error:  # importing runs the module's code, which may raise anything
        raise StartError(f"kv_connector: cannot import {target}: {error}") from None
    if not (isinstance(found, type) and issubclass(found, Transport)):
        raise StartError(f"kv_connector: {target} is not a subclass of omni_backend.transfer.Transport")
    return found
