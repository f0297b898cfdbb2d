"""The diffusers backend, through Triton and the gateway, against their stock pipelines."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import av
import openai
import pytest
from PIL import Image, ImageOps

from omni_client import OmniError
from tests.families import dit, whole
from tests.support.pictures import from_base64, largest_error
from tests.support.server import Served

SMALL = {"height": 64, "width": 64, "num_inference_steps": 3}
PROMPTS = ["a cat", "a red house by the old green tree", "a dog", "rain"]


@pytest.fixture(
    scope="module", params=["sdxl", *(pytest.param(name, marks=pytest.mark.long) for name in ("sd", "modular-sdxl"))]
)
def server(request, tmp_path_factory):
    folder = whole.save(tmp_path_factory.mktemp(request.param), request.param)
    settings = ["dtype=float32", f"max_num_seqs={len(PROMPTS)}", "admission_wait_ms=500"]
    with Served("--model", folder, *(f"--set={each}" for each in settings), openai=True) as server:
        server.error_of = lambda picture, prompt, **more: largest_error(
            picture, whole.expected(folder, prompt, 7, **SMALL | more)
        )
        yield server
        server.assert_nothing_leaks()


def png(image):
    image.save(file := io.BytesIO(), "png")
    return file.getvalue()


def test_alone_and_in_a_batch_it_equals_the_stock_pipeline(server):
    def error_of_request(prompt, steps):
        picture = server.client.image(prompt, seed=7, **SMALL | {"num_inference_steps": steps}).images[0]
        with stock_lock:
            return server.error_of(picture, prompt, num_inference_steps=steps)

    stock_lock = threading.Lock()
    assert error_of_request("a bird", 3) <= 2
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        assert max(pool.map(error_of_request, PROMPTS, (2, 5, 3, 7))) <= 2
    alone, steps = (server.metric("omni_batch_size_bucket", stage="diffusion", le=le) for le in ("1", "+Inf"))
    assert alone < steps


def test_the_gateway_draws_the_same(server):
    with openai.OpenAI(base_url=f"{server.gateway}/v1", api_key="unused", max_retries=0) as api:
        more = {"seed": 7, "num_inference_steps": SMALL["num_inference_steps"]}
        answer = api.images.generate(model="image", prompt="a cat", size="64x64", extra_body=more)
    assert server.error_of(from_base64(answer.data[0].b64_json), "a cat") <= 2


def test_the_gateway_inpaints_as_the_stock_pipeline_does(server):
    photo, mask = server.client.image("a dog", **SMALL).images[0], Image.new("L", (64, 64))
    mask.paste(255, (8, 8, 40, 48))
    holes = photo.copy()
    holes.putalpha(ImageOps.invert(mask))
    files = {"image": ("photo.png", png(photo)), "mask": ("mask.png", png(holes))}
    with openai.OpenAI(base_url=f"{server.gateway}/v1", api_key="unused", max_retries=0) as api:
        more = {"seed": 7, "num_inference_steps": SMALL["num_inference_steps"]}
        answer = api.images.edit(model="image", prompt="a cat", size="64x64", extra_body=more, **files)
    assert server.error_of(from_base64(answer.data[0].b64_json), "a cat", image=photo, mask_image=mask) <= 2


def test_a_stream_has_progress_and_a_client_that_leaves_stops_the_call(server):
    def steps():
        return server.metric("omni_batch_size_bucket", stage="diffusion", le="+Inf")

    server.client.image("a cat", **SMALL)
    before = steps()
    with closing(server.client.stream("image", "a cat", height=256, width=256, num_inference_steps=900)) as stream:
        assert [next(stream).progress.step for _ in range(2)] == [1, 2]
    server.assert_nothing_leaks()
    assert steps() - before < 800


def test_a_size_that_it_would_round_is_refused(server):
    with pytest.raises(OmniError, match="height: must be a multiple of"):
        server.client.image("a cat", **SMALL | {"height": 36})


@pytest.mark.parametrize(
    "name",
    ["ltx2", *(pytest.param(name, marks=pytest.mark.long) for name in ("cogvideox", "hunyuan-video", "modular-wan"))],
)
def test_videos_that_share_steps_equal_the_stock_pipeline_s(tmp_path, name):
    """The checkpoint chooses the video pipeline."""
    size = {"height": 32, "width": 64, "num_frames": 9}
    settings = ["dtype=float32", "max_num_seqs=2", "admission_wait_ms=500"]
    with Served("--model", whole.save(tmp_path, name), *(f"--set={each}" for each in settings), name="video") as server:

        def make(steps, file_format="apng"):
            answer = server.client.video(
                "a cat", seed=steps, num_inference_steps=steps, output_format=file_format, **size
            )
            return answer.video_files[0]

        with ThreadPoolExecutor(2) as pool:
            files = list(pool.map(make, (2, 4)))
        for steps, file in zip((2, 4), files, strict=True):
            expected = whole.expected_frames(tmp_path, "a cat", steps, num_inference_steps=steps, **size)
            assert dit.largest_error(dit.frames_of(file), expected) <= 2
        alone, steps = (server.metric("omni_batch_size_bucket", stage="diffusion", le=le) for le in ("1", "+Inf"))
        assert alone < steps
        with av.open(io.BytesIO(make(1, "mp4"))) as container:
            assert len(container.streams.audio) == (name == "ltx2")
        server.assert_nothing_leaks()
