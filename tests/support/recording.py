"""A gateway in this process that notes what its clients send, without their audio."""

import json
import re
import threading
from contextlib import contextmanager

import uvicorn

from omni_backend.gateway.app import GatewayOptions, make_app
from omni_backend.launch.server import Addresses
from tests.support.server import eventually


@contextmanager
def recording_gateway(server):
    """Gives its URL, and the list of requests."""
    app, port, requests = make_app(GatewayOptions(server.grpc, 32 << 20)), Addresses.unused().http, []

    async def recorder(scope, receive, send):
        if scope["type"] == "lifespan":
            return await app(scope, receive, send)
        query, body = scope["query_string"].decode(), bytearray()
        requests.append(request := {"path": scope["path"] + "?" * bool(query) + query})

        async def received():
            message = await receive()
            body.extend(message.get("body", b""))
            if message["type"] == "websocket.receive" and "audio" not in (event := json.loads(message["text"])):
                request.setdefault("events", []).append(event)
            elif message["type"] == "http.request" and not message.get("more_body") and body[:1] == b"{":
                request["json"] = json.loads(body)
            elif message["type"] == "http.request" and not message.get("more_body"):
                fields = re.findall(rb'; name="([^"]+)"\r\n\r\n(.*?)\r\n--', body, re.S)
                request["form"] = [[name.decode(), value.decode()] for name, value in fields]
            return message

        async def sent(message):
            request.update({"status": message["status"]} if "status" in message else {})
            await send(message)

        await app(scope, received, sent)

    gateway = uvicorn.Server(uvicorn.Config(recorder, "127.0.0.1", port, log_level="warning"))
    (thread := threading.Thread(target=gateway.run)).start()
    try:
        eventually(lambda: gateway.started)
        yield f"http://127.0.0.1:{port}", requests
    finally:
        gateway.should_exit = True
        thread.join(30)
