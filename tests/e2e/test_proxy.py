"""No request, and so no key, goes to the proxy that the environment names."""

import asyncio
import select
import socket

import pytest

from omni_backend.gateway.backend import Backend
from omni_client import AsyncClient, Client, OmniError

HOST = "127.0.0.2"  # stands for any address that is not localhost's


def blocking(url):
    with Client(url, timeout=0.3, api_key="k") as client, pytest.raises(OmniError):
        client.text("hello")


async def asynchronous(url):
    async with AsyncClient(url, timeout=0.3, api_key="k") as client:
        with pytest.raises(OmniError):
            await client.text("hello")


async def gateway(url):
    backend = Backend(url, metrics_url=None, aliases=[], api_key="k")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(backend.models(), 0.3)
    await backend.close()


@pytest.mark.parametrize(
    "call, scheme",
    [(blocking, "grpc"), (blocking, "http"), (asynchronous, "grpc"), (asynchronous, "http"), (gateway, "grpc")],
)
def test_a_call_goes_directly_to_the_server(call, scheme, monkeypatch):
    with socket.create_server((HOST, 0)) as server, socket.create_server(("127.0.0.1", 0)) as proxy:
        for name in ("grpc_proxy", "https_proxy", "http_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        for name in ("no_grpc_proxy", "no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        if coroutine := call(f"{scheme}://{HOST}:{server.getsockname()[1]}"):
            asyncio.run(coroutine)
        connected, _, _ = select.select([server, proxy], [], [], 10)
        assert connected == [server]
