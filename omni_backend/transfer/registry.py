"""The connectors, by their name in `kv_connector`. Each is imported only when it is used."""

from pkgutil import resolve_name

import torch

from omni_backend.config.settings import TransferConfig
from omni_backend.kv.layout import Layout
from omni_backend.transfer.connector import Connector

CONNECTORS = {
    "nixl": "omni_backend.transfer.nixl:NixlConnector",
    "mooncake": "omni_backend.transfer.mooncake:MooncakeConnector",
    "inline": "omni_backend.transfer.inline:InlineConnector",
}


def make_connector(config: TransferConfig, memory: torch.Tensor, layout: Layout) -> Connector:
    """`memory` is the whole pool, as bytes."""
    connector: Connector = resolve_name(CONNECTORS[config.kv_connector])(
        memory, layout, config.kv_connector_extra_config
    )
    return connector
