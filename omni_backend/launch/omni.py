"""Implements `Omni`, which runs pipelines from a script or a notebook."""

import os
import re
import sys
from collections.abc import Mapping
from importlib.machinery import PathFinder
from typing import Any

from omni_backend.config.params import MAX_TIMEOUT
from omni_backend.config.roles import KINDS
from omni_backend.errors import StartError
from omni_backend.launch.private_server import PrivateServer, serve_arguments
from omni_backend.launch.setting_flags import as_flags
from omni_client import Client
from omni_client._wire import TIMEOUT_MARGIN

Source = str | os.PathLike[str]
# These options of `omni serve` are no settings of a pipeline.
_SERVE_OPTIONS = ("model_repository", "max_body_size", "otlp_traces_endpoint", "trace_rate", "ray_address")


class Omni(Client):
    """Starts a private server, and calls it with the methods of `omni_client.Client`.

    The server stops at `close()`, at the end of a `with` block, or when this process ends in any way.
    """

    def __init__(
        self,
        *pipelines: Source,
        model: Source | None = None,
        gateway: bool = False,
        timeout: float = MAX_TIMEOUT + TIMEOUT_MARGIN,
        **settings: Any,
    ) -> None:
        """Returns when the server is ready. Raises StartError if it does not start.

        `pipelines` and `model` are as for `omni serve`, and each of `settings` is a key of a pipeline file.
        With `gateway`, the server also has OpenAI's routes. `timeout` is the client's. By default it is longer than
        any deadline of the server's, so that the setting `request_timeout` decides.
        """
        flags = []
        for name in _SERVE_OPTIONS:
            if (value := settings.pop(name, None)) is not None:
                values = value if isinstance(value, list | tuple) else [value]
                flags += [f"--{name.replace('_', '-')}={each}" for each in values]
        if isinstance(stages := settings.get("stages"), Mapping):
            settings["stages"] = {name: _with_function_folder(name, stage) for name, stage in stages.items()}
        flags += as_flags(settings)
        sources = [os.fspath(pipeline) for pipeline in pipelines]
        flags += serve_arguments(sources, None if model is None else os.fspath(model), overrides=())
        try:
            self._server = PrivateServer(flags, gateway)
        except StartError as error:
            raise StartError(str(error).removesuffix(" (--set)")) from None
        self.url = self._server.addresses.url("grpc")
        self.api_key = self._server.key
        self.base_url = f"{self._server.addresses.url('openai')}/v1" if gateway else None
        super().__init__(self.url, timeout=timeout, api_key=self.api_key)

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._server.close()

    def _resolve(self, model: str) -> str:
        """Lets a method's default model, such as `image`, stand for the only pipeline if its file has renamed it."""
        names = self._server.pipeline_names
        if model in KINDS and len(names) == 1 and names[0] not in KINDS:
            return names[0]
        return model


def _with_function_folder(name: str, stage: Any) -> Any:
    """Lets a stage's `function` name a module beside the script, or in a notebook's working directory."""
    if not isinstance(stage, Mapping):
        return stage
    function = stage.get("function")
    if callable(function):
        cause = "a worker process imports the function, so give its name, as in my_stages.upscale"
        raise StartError(f"stages.{name}.function: {cause}")
    if not isinstance(function, str):
        return stage
    script = getattr(sys.modules["__main__"], "__file__", None)
    folder = os.path.dirname(os.path.realpath(script)) if script else os.getcwd()
    module = re.split("[.:]", function)[0]
    if PathFinder.find_spec(module, [folder]) is None:
        return stage
    return {"function_folder": folder, **stage}
