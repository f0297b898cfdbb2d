"""The real gateway on a real port, in a thread, in front of a stand-in for Triton."""

import threading

import uvicorn

from omni_backend.gateway import app
from omni_backend.launch.server import Addresses
from tests.support.server import eventually


class ThreadedGateway:
    """The test replaces `Backend.events` and `Backend.models`, so the gateway never calls Triton."""

    def __init__(self, api_key=None):
        self._addresses = Addresses.unused(openai=True)
        self._options = app.GatewayOptions(self._addresses.url("grpc"), 1 << 20, api_key=api_key)
        self.url = self._addresses.url("openai")

    def start(self):
        self.config = app.server_config(app.make_app(self._options), "127.0.0.1", self._addresses.openai, 16 << 20)
        self.config.timeout_graceful_shutdown = 0.1
        self._server = uvicorn.Server(self.config)
        self._thread = threading.Thread(target=self._server.run)
        self._thread.start()
        eventually(lambda: self._server.started)
        return self

    def stop(self):
        self._server.should_exit = True
        self._thread.join(10)
