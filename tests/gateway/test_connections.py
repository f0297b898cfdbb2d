import socket
import threading
import time

import pytest
import uvicorn

from omni_backend.gateway import connections
from tests.support.server import eventually


async def app(scope, receive, send):
    await send({"type": "http.response.start", "status": 204})
    await send({"type": "http.response.body"})


@pytest.mark.parametrize("first", [b"", b"GET / HTTP/1.1\r\nHost: x\r\n\r\n"])
def test_a_connection_that_never_finishes_a_request_is_closed(monkeypatch, first):
    monkeypatch.setattr(connections, "HEAD_SECONDS", 0.3)
    config = uvicorn.Config(app, http=connections.Connection, lifespan="off", timeout_keep_alive=1, log_config=None)
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as port:
        thread = threading.Thread(target=server.run, args=([port],), daemon=True)
        thread.start()
        eventually(lambda: server.started)
        with socket.create_connection(port.getsockname(), 10) as client, pytest.raises(ConnectionError):
            client.sendall(first + b"GET /")
            for _ in range(100):
                client.sendall(b"a")
                time.sleep(0.1)
        server.should_exit = True
        thread.join(10)
