"""This host's network interfaces."""

import socket

import psutil


def ipv4_addresses() -> dict[str, str]:
    """The first of each interface that has one."""
    interfaces = psutil.net_if_addrs().items()
    return {name: at.address for name, found in interfaces for at in reversed(found) if at.family == socket.AF_INET}
