"""Lists this host's network interfaces, and helps its processes to connect to each other."""

import resource
import socket
import urllib.request

import psutil


def ipv4_addresses() -> dict[str, str]:
    """Returns the first IPv4 address of each interface that has one."""
    found: dict[str, str] = {}
    for interface, entries in psutil.net_if_addrs().items():
        for entry in entries:
            if entry.family == socket.AF_INET:
                found.setdefault(interface, entry.address)
    return found


def allow_many_connections() -> None:
    """Raises this process's limit on open files as far as it may. The usual 1,024 is too few for a burst of clients."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def direct_opener() -> urllib.request.OpenerDirector:
    """Returns an opener for our own servers, which ignores the proxies that the environment names."""
    return urllib.request.build_opener(urllib.request.ProxyHandler({}))
