"""A server with Docker's default of 64 MB in /dev/shm, in a mount namespace of its own."""

import io
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from omni_client import OmniError
from tests.support.load import Load
from tests.support.server import BIN, Served, eventually

INSIDE = [
    "unshare",
    "--map-root-user",
    "--mount",
    "sh",
    "-c",
    'mount -t tmpfs -o size=64m shm /dev/shm && exec "$@"',
    "sh",
]
SIZE = {"height": 32, "width": 32, "num_inference_steps": 2, "seed": 1, "max_input_image_size": 64}


def test_a_large_image_works_and_what_does_not_fit_fails_alone_with_the_cause(omnigen_folder):
    if subprocess.run([*INSIDE, "true"], capture_output=True, timeout=60).returncode:
        pytest.skip("this user cannot make a mount namespace")
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (2100, 2100, 3), np.uint8)).save(
        file := io.BytesIO(), "PNG"
    )
    large, places = file.getvalue(), "".join(f"<img><|image_{number}|></img>" for number in range(1, 5))
    assert len(large) > 13e6
    with Served("--model", omnigen_folder, program=[*INSIDE, BIN / "omni", "serve"]) as server:
        assert server.log.count("Triton passes every request and response through it") == 1
        with Load(lambda _: server.client.image("a cat", height=32, width=32, num_inference_steps=2), 1) as neighbour:
            for _ in range(2):
                assert server.client.image("<img><|image_1|></img>", images=[large], **SIZE).images
                with pytest.raises(OmniError, match="shared memory"):
                    server.client.image(places, images=[large] * 4, **SIZE)
            eventually(lambda: neighbour.outcomes)
        assert neighbour.errors == [] and server.metric("omni_stage_restarts_total") == 0

        room = shutil.disk_usage(folder := Path(f"/proc/{server.process.pid}/root/dev/shm")).free
        (folder / "filler").write_bytes(bytes(room - (1 << 20)))
        with pytest.raises(OmniError, match="the response has .* MB, and the server's /dev/shm has 1.0 MB free"):
            server.client.image("a cat", height=256, width=256, num_inference_steps=1, n=2)
        assert server.client.image("a cat", height=32, width=32, num_inference_steps=2).images
