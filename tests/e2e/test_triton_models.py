"""Pipelines whose stages are other models in the same Triton."""

import asyncio
import io
import json
import re
import subprocess
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from omni_backend import Omni
from omni_backend.launch.access import key_headers
from omni_backend.media.video import save_video
from omni_backend.media.video_input import read_info
from omni_client import AsyncClient, OmniError
from tests.e2e.test_shared_memory import INSIDE
from tests.support.cluster import OnRay, TwoHosts
from tests.support.server import BIN, ROOT, Served, eventually, omni
from tests.support.triton_models import ECHO, GUARD, INVERT, MIRROR, NEGATIVE, SHOUT, VIT, write_model

WORDS = """
name: words
stages:
  shout: {triton_model: shout, inputs: {TEXT: request.text}, max_num_seqs: 8}
  check:
    triton_model: guard
    signature: {inputs: {TEXT: "BYTES[1]"}, outputs: {PASSED: "BOOL[1]"}}
    inputs: {TEXT: shout.LOUD}
    gate: true
outputs: {text_output: shout.LOUD, batch: shout.BATCH}
"""
PICTURES = """
name: pictures
stages:
  mirror: {triton_model: mirror, inputs: {PIXELS: request.image}}
  negative: {triton_model: negative, inputs: {IMAGE: mirror.MIRRORED}}
outputs: {image_output: negative.NEGATIVE}
"""
FILMS = """
name: films
stages:
  echo: {triton_model: echo, inputs: {FILE: request.video}}
outputs: {video_output: echo.SAME}
"""
OUTER = """
name: outer
stages:
  inner:
    triton_model: words
    signature: {inputs: {text_input: "BYTES[1]"}, outputs: {text_output: "BYTES[-1]"}}
    inputs: {text_input: request.text}
outputs: {text_output: inner.text_output}
"""
SIGNED = """
name: signed
stages:
  shout: {triton_model: shout, inputs: {TEXT: request.text}}
  sign: {function: signing.sign, inputs: {text: shout.LOUD}}
"""
PIXELS = np.random.default_rng(0).integers(0, 256, (30, 50, 3), np.uint8)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton_models")
    write_model(folder / "texts", "shout", *SHOUT)
    write_model(folder / "texts", "guard", *GUARD)
    write_model(folder / "images", "mirror", *MIRROR)
    write_model(folder / "images", "invert", *INVERT)
    write_model(folder / "images", "negative", NEGATIVE)
    write_model(folder / "more", "vit", *VIT)
    write_model(folder / "more", "echo", *ECHO)
    (folder / "images/.git").mkdir()
    (folder / "words.yaml").write_text(WORDS)
    (folder / "pictures.yaml").write_text(PICTURES)
    (folder / "films.yaml").write_text(FILMS)
    write_the_manuals_classifier(folder)
    return folder


def write_the_manuals_classifier(folder):
    """Its image comes from the request, in place of the image model."""
    section = (ROOT / "docs/triton-models.md").read_text().partition("## An image classifier")[2]
    module, pipeline, *_ = re.findall(r"```\w+\n(.*?)```", section, re.S)
    (folder / "classifier_stages.py").write_text(module)
    (folder / "classified.yaml").write_text(re.sub(r".*role:.*\n|image_output: diffusion.image, ", "", pipeline))


@pytest.fixture
def pool():
    with ThreadPoolExecutor(12) as pool:
        yield pool


def say(server, text, **parameters):
    return server.client.text(text, model="words", **parameters)


def as_file(pixels, file_format="PNG"):
    Image.fromarray(pixels).save(file := io.BytesIO(), file_format)
    return file.getvalue()


def redraw(server, *files, **parameters):
    return server.client.image(images=files, model="pictures", **parameters)


def block(server, pool, release, **parameters):
    """Returns a request that keeps the model `shout` busy until the file `release` exists."""
    request = pool.submit(say, server, f"wait {release}", **parameters)
    eventually(Path(f"{release}.started").exists)
    return request


def in_stage(server):
    return server.metric("omni_requests", pipeline="words", stage="shout")


@pytest.fixture(scope="class")
def server(folder):
    repositories = [f"--model-repository={folder / name}" for name in ("texts", "images", "more")]
    pipelines = [folder / f"{name}.yaml" for name in ("words", "pictures", "films", "classified")]
    with Served(*pipelines, *repositories, name="words", api_key="k") as server:
        eventually(lambda: "omni: serving" in server.log)
        yield server


class TestOmniServe:
    def test_text_and_a_tensor_come_back(self, server):
        result = say(server, "grüß dich")
        assert result.text == "GRÜSS DICH"
        assert result.outputs["batch"].tolist() == [1]

    def test_an_image_passes_as_pixels_and_as_a_png_through_an_ensemble(self, server):
        (image,) = redraw(server, as_file(PIXELS, "TIFF")).images
        assert image.format == "PNG"
        assert np.array_equal(image, 255 - PIXELS[:, ::-1])
        assert redraw(server, as_file(PIXELS), output_format="webp").images[0].format == "WEBP"

    def test_the_manuals_classifier_gets_normalized_pixels_and_its_judge_refuses(self, server):
        pixels = np.zeros((100, 448, 3), np.uint8)
        pixels[:, :300, 2] = 255
        pixels[:, 300:, 0] = 255
        result = server.client.text(images=[as_file(pixels)], model="classified")
        assert result.outputs["logits"] == pytest.approx([(1 - 0.406) / 0.225, -0.485 / 0.229], abs=1e-3)
        with pytest.raises(OmniError) as caught:
            server.client.text(images=[as_file(pixels[..., ::-1])], model="classified")
        assert caught.value.reason == "refused_by_gate"

    def test_a_video_pipeline_takes_the_requests_video(self, server):
        file = save_video([PIXELS] * 3, (50, 30), "mp4", fps=8)
        assert server.client.video(videos=file, model="films").video_files == [file]
        (webm,) = server.client.video(videos=file, model="films", output_format="webm").video_files
        assert b"webm" in webm[:64]
        assert read_info("webm", webm)[:4] == (3, 8, 50, 30)
        with pytest.raises(OmniError, match="^video: is not an MP4") as caught:
            server.client.video(videos=b"some text", model="films")
        assert caught.value.code == "INVALID_ARG"

    def test_omni_generate_sends_a_video_to_a_video_pipeline(self, server, folder, tmp_path):
        file = save_video([PIXELS] * 3, (50, 30), "mp4", fps=8)
        (tmp_path / "in.mp4").write_bytes(file)
        pipeline = [f"--pipeline={folder / 'films.yaml'}", f"--model-repository={folder / 'more'}"]
        address = [f"--url={server.grpc}", "--api-key=k"]
        done = omni("generate", "--video=in.mp4", "-o", "out.mp4", *pipeline, *address, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        assert (tmp_path / "out.mp4").read_bytes() == file

    def test_the_restarter_takes_no_request(self, server):
        url = f"{server.http}/v2/models/omni.restarter/generate"
        with pytest.raises(urllib.error.HTTPError) as caught:
            urllib.request.urlopen(urllib.request.Request(url, b"{}", key_headers("k")), timeout=10)
        with caught.value as response:
            assert json.load(response) == {"error": "this model takes no requests"}

    def test_waiting_requests_fill_the_models_batch(self, server, pool, tmp_path):
        first = block(server, pool, tmp_path / "release")
        others = [pool.submit(say, server, f"text {number}") for number in range(7)]
        eventually(lambda: server.metric("nv_inference_pending_request_count", model="shout") == 7)
        (tmp_path / "release").touch()
        assert first.result().outputs["batch"] == 1
        assert [each.result().text for each in others] == [f"TEXT {number}" for number in range(7)]
        assert max(each.result().outputs["batch"] for each in others) > 1

    @pytest.mark.parametrize(
        "text, code, message",
        [
            ("invalid", "INVALID_ARG", "this text is not allowed"),
            ("raise", "INTERNAL", "the model shout failed; the server's log has more"),
            ("rude", "INVALID_ARG", "stage check has refused this request"),
            ("broken", "INTERNAL", "the model guard failed; the server's log has more"),
            ("silent", "INTERNAL", "the model guard gave a wrong output: PASSED: is missing"),
        ],
    )
    def test_an_error_ends_its_request_and_a_failing_gate_lets_nothing_pass(self, server, text, code, message):
        with pytest.raises(OmniError, match=message) as caught:
            say(server, text)
        assert caught.value.code == code
        if "log" in message:
            eventually(lambda: "a secret" in server.log)
        assert say(server, "next").text == "NEXT"

    def test_a_model_that_hangs_fails_only_its_own_requests(self, server, pool, tmp_path):
        processes = server.processes()
        first = block(server, pool, tmp_path / "release", timeout=1)
        others = [pool.submit(say, server, "queued", timeout=1) for _ in range(11)]
        assert redraw(server, as_file(PIXELS)).images
        assert {each.exception().reason for each in [first, *others]} == {"timeout"}
        eventually(lambda: in_stage(server) == 0)
        (tmp_path / "release").touch()
        assert say(server, "again").text == "AGAIN"
        assert server.processes() == processes

    def test_a_cancel_frees_the_request_while_the_model_still_works(self, server, tmp_path):
        release = tmp_path / "release"

        async def cancel():
            async with AsyncClient(server.grpc, api_key="k") as client:
                request = asyncio.create_task(client.text(f"wait {release}", model="words"))
                await asyncio.to_thread(eventually, lambda: in_stage(server) == 1)
                request.cancel()
                await asyncio.to_thread(eventually, lambda: in_stage(server) == 0)

        asyncio.run(cancel())
        release.touch()
        assert say(server, "next").text == "NEXT"

    def test_a_model_whose_process_dies_is_loaded_again_and_no_request_is_lost(self, server, pool, tmp_path):
        server.signal("invert")
        picture = pool.submit(redraw, server, as_file(PIXELS))
        assert say(server, f"die {tmp_path}/died").text.startswith("DIE")
        assert (tmp_path / "died").exists()
        assert np.array_equal(picture.result().images[0], 255 - PIXELS[:, ::-1])

    def test_sigterm_lets_a_call_finish_and_leaves_no_process(self, server, pool, tmp_path):
        processes = server.processes().values()
        request = block(server, pool, tmp_path / "release")
        server.process.terminate()
        eventually(lambda: not server.healthy())
        (tmp_path / "release").touch()
        assert request.result().text.startswith("WAIT")
        assert server.process.wait(30) == 0
        eventually(lambda: not any(each.is_running() and each.status() != "zombie" for each in processes))


def control(server, path):
    with urllib.request.urlopen(f"{server.http}/v2/repository/{path}", b"{}", timeout=60) as response:
        return response.read()


def state_of(server, model):
    return next(each.get("state") for each in json.loads(control(server, "index")) if each["name"] == model)


def test_an_export_works_in_a_plain_triton_that_unloads_either_model(folder, pool, tmp_path):
    theirs = f"--model-repository={folder / 'texts'}"
    done = omni("export", folder / "words.yaml", theirs, "-o", tmp_path / "ours")
    assert done.returncode == 0, done.stderr
    flags = [f"--model-repository={tmp_path / 'ours'}", theirs, "--model-control-mode=explicit", "--load-model=*"]
    with Served(*flags, plain=True, name="words") as server:
        assert say(server, "hello").text == "HELLO"

        control(server, "models/shout/unload")
        waiting = pool.submit(say, server, "later")
        eventually(lambda: "waiting for the model shout" in server.log)
        control(server, "models/shout/load")
        assert waiting.result().text == "LATER"

        hanging = block(server, pool, tmp_path / "release")
        control(server, "models/words_shout/unload")
        assert hanging.exception(30).code == "UNAVAILABLE"
        eventually(lambda: state_of(server, "words_shout") == "UNAVAILABLE", 30)
        (tmp_path / "release").touch()


@pytest.mark.long
def test_the_server_stops_while_a_model_hangs(folder, pool, tmp_path):
    with Served(folder / "words.yaml", f"--model-repository={folder / 'texts'}", name="words") as server:
        processes = server.processes().values()
        request = block(server, pool, tmp_path / "never", timeout=2)
        server.process.terminate()
        assert request.exception().reason == "timeout"
        assert server.process.wait(30) == 0
        eventually(lambda: not any(each.is_running() and each.status() != "zombie" for each in processes))


@pytest.mark.long
def test_an_image_that_shared_memory_cannot_hold_fails_alone_with_the_cause(folder):
    if subprocess.run([*INSIDE, "true"], capture_output=True, timeout=60).returncode:
        pytest.skip("this user cannot make a mount namespace")
    arguments = [folder / "pictures.yaml", f"--model-repository={folder / 'images'}"]
    with Served(*arguments, name="pictures", program=[*INSIDE, BIN / "omni", "serve"]) as server:
        for side in (6000, 3500):  # There is no room for the first one's input, and none for the second one's output.
            with pytest.raises(OmniError, match="/dev/shm has no room for this call"):
                redraw(server, as_file(np.zeros((side, side, 3), np.uint8)))
            assert redraw(server, as_file(PIXELS)).images


@pytest.mark.long
def test_another_pipeline_can_be_a_stage(folder, tmp_path):
    (tmp_path / "outer.yaml").write_text(OUTER)
    arguments = [tmp_path / "outer.yaml", folder / "words.yaml", f"--model-repository={folder / 'texts'}"]
    with Served(*arguments, name="outer") as server:
        eventually(lambda: "omni: serving" in server.log)
        assert server.client.text("hello", model="outer").text == "HELLO"
        with pytest.raises(OmniError, match="this text is not allowed") as caught:
            server.client.text("invalid", model="outer")
        assert caught.value.code == "INVALID_ARG"


@pytest.mark.long
def test_a_private_server_takes_several_repositories_and_survives_a_request_that_kills_a_model(folder, tmp_path):
    with Omni(folder / "words.yaml", model_repository=[folder / "texts", folder / "images"]) as private:
        for number in range(3):
            assert private.text(f"die {tmp_path}/{number}").text.startswith("DIE")


@pytest.mark.long
def test_on_ray_the_stage_stays_beside_its_model(folder, tmp_path):
    (tmp_path / "signed.yaml").write_text(SIGNED)
    (tmp_path / "signing.py").write_text("def sign(text: str) -> str:\n    return text + '!'\n")
    arguments = [tmp_path / "signed.yaml", f"--model-repository={folder / 'texts'}"]
    with TwoHosts() as hosts, OnRay(hosts, *arguments, names=["signed"]) as server:
        assert server.client.text("hello", model="signed").text == "HELLO!"
        assert server.replicas("add", "shout", "--pipeline=signed") == ["shout 1 up"]
        *here, on_ray = server.replicas("list", "--pipeline=signed")
        assert here == ["shout 0 up", "shout 1 up"]
        assert on_ray.startswith("sign 0 up 10.")
