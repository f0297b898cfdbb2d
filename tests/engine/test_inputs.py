"""Work beside the steps is done once for a request, stops with it, and is shared fairly."""

import base64
import io
import threading

import pytest
from PIL import Image

from omni_backend.errors import RequestError
from omni_backend.media import images
from tests.support.local import assert_nothing_leaks, local
from tests.support.server import eventually

SIZE = {"height": 32, "width": 32, "num_inference_steps": 1}


def ask(pipeline, count, **options):
    Image.new("RGB", (32, 32)).save(file := io.BytesIO(), "PNG")
    prompt = "a cat " + "".join(f"<img><|image_{number + 1}|></img>" for number in range(count))
    return pipeline.submit(prompt, [base64.b64encode(file.getvalue())] * count, **SIZE, **options)


def test_images_are_decoded_once_for_all_outputs_and_hold_up_no_other_request(omnigen_folder, monkeypatch):
    decode = images.decode_image
    decoded = []
    go_on = threading.Event()

    def slow(field, file):
        decoded.append(field)
        assert len(decoded) != 3 or go_on.wait(30)
        return decode(field, file)

    monkeypatch.setattr(images, "decode_image", slow)
    with local("image", omnigen_folder) as pipeline:
        assert len(ask(pipeline, 2, n=4).last()["image_output"]) == 4
        assert decoded == ["image[0]", "image[1]"]

        heavy = ask(pipeline, 8, n=16, timeout=1)
        eventually(lambda: len(decoded) == 3)
        assert ask(pipeline, 0).last() and ask(pipeline, 1).last()
        with pytest.raises(RequestError, match="timeout"):
            heavy.last()
        assert_nothing_leaks(pipeline)
        eventually(lambda: not pipeline.stages["ar"].executor._requests)
        go_on.set()
        eventually(lambda: not pipeline.stages["ar"].executor.longest_wait)
        assert len(decoded) == 4
