"""Decides who may call the gateway.

With an API key, a caller must send that key. Without one, anybody may call, except a web page of another site.
"""

import hmac
from importlib.resources import files
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from omni_backend.gateway.errors import ApiError


def open_paths() -> set[str]:
    """Lists the routes that anybody may call. Every other route is guarded, so a new one is safe by default."""
    page_files = {f"/{file.name}" for file in files(__package__).joinpath("playground").iterdir()}
    return {"/", "/health", "/health/live", "/metrics", "/openapi.json"} | page_files


def check_key(headers: Headers, api_key: str) -> None:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    is_right_key = hmac.compare_digest(given.strip().encode("latin-1"), api_key.encode())
    if scheme.lower() != "bearer" or not is_right_key:
        raise ApiError(401, "the API key is missing or wrong; send it as Authorization: Bearer KEY")


def check_origin(headers: Headers, own_address: str) -> None:
    """Refuses what a browser sends for a page of another site. `own_address` is where the request arrived."""
    if "origin" in headers and not _is_own_page(headers["origin"], headers.get("host"), own_address):
        raise ApiError(403, "without an API key, a page from another site may not call this server")


def _is_own_page(origin: str, host: str | None, own_address: str) -> bool:
    try:
        page = urlsplit(origin)
    except ValueError:
        return False
    if page.netloc != host:
        return False
    # Any site can make its own name resolve to the loopback address (DNS rebinding), and its origin then equals the
    # host. That fails under HTTPS, where the operator's proxy must have shown a certificate for the name.
    if page.scheme == "http" and _is_loopback(own_address):
        return _is_local_name(page.hostname or "")
    return True


def _is_loopback(address: str) -> bool:
    return _is_ip_address(address) and ip_address(address).is_loopback


def _is_local_name(name: str) -> bool:
    """Tells whether a host name is resolved without DNS, so that no other site can control it."""
    return name == "localhost" or name.endswith(".localhost") or _is_ip_address(name)


def _is_ip_address(name: str) -> bool:
    try:
        ip_address(name)
    except ValueError:
        return False
    return True
