"""The pipeline in examples/poster, in a real server."""

import base64
import io
import json
import urllib.request

import numpy as np
import openai
import pytest
import tritonclient.grpc as triton
from PIL import Image

from omni_client import OmniError
from tests.support.server import ROOT, Served

POSTER = [ROOT / "examples/poster/poster.yaml", "--model-repository", ROOT / "examples/poster/models"]


def rewritten_as(*choices):
    """Makes the language model write one of these prompts, since the sketch model draws only a few."""
    return {"rewrite": {"structured_outputs": {"choice": list(choices)}, "temperature": 100}}


@pytest.fixture(scope="module")
def server():
    with Served(*POSTER, name="poster", openai=True) as server:
        yield server
        server.assert_nothing_leaks()


def main_colour(image):
    pixels = np.asarray(image.convert("RGB"), int).reshape(-1, 3)
    coloured = pixels[np.ptp(pixels, axis=1) > 80]
    return ("red", "green", "blue")[coloured.mean(axis=0).argmax()]


def test_the_poster_is_the_rewritten_prompts_image_enlarged(server):
    options = {"model": "poster", "seed": 1, "stages": rewritten_as("a blue square")}
    (small,) = server.client.image("a red circle", scale=1, **options).images
    result = server.client.image("a red circle", scale=3, **options)
    assert main_colour(small) == "blue"
    assert result.images[0].tobytes() == small.resize((3 * small.width, 3 * small.height), Image.LANCZOS).tobytes()
    assert result.outputs["rewritten"] == "a blue square"
    assert result.outputs["score"].tolist() == [0]
    assert set(result.stats["stages"]) == {"rewrite", "ar", "diffusion", "upscale", "check"}


def test_each_of_n_posters_has_its_own_prompt(server):
    prompts = ("blue square", "green circle")
    result = server.client.image("x", model="poster", seed=1, n=8, stages=rewritten_as(*prompts))
    assert set(result.outputs["rewritten"]) == set(prompts)
    assert list(map(main_colour, result.images)) == [prompt.split()[0] for prompt in result.outputs["rewritten"]]


def test_the_poster_comes_through_tritons_http_port_and_the_gateway(server):
    parameters = {"stages": rewritten_as("a blue square"), "seed": 1}
    body = {"text_input": "anything", "sampling_parameters": json.dumps(parameters)}
    with urllib.request.urlopen(f"{server.http}/v2/models/poster/generate", json.dumps(body).encode()) as response:
        answer = json.load(response)
    assert (answer["rewritten"], answer["score"]) == ("a blue square", 0)

    with openai.OpenAI(base_url=f"{server.gateway}/v1", api_key="unused", max_retries=0) as api:
        (item,) = api.images.generate(model="poster", prompt="anything", extra_body=parameters).data
        with pytest.raises(openai.BadRequestError, match="stage check has refused"):
            api.images.generate(model="poster", prompt="x", extra_body={"stages": rewritten_as("a red circle")})
    assert item.b64_json == answer["image_output"]
    assert item.outputs["rewritten"] == "a blue square"


def test_the_upscaled_image_has_the_format_that_was_asked_for(server):
    parameters = {"stages": rewritten_as("a blue square"), "output_format": "jpeg"}
    body = {"text_input": "anything", "sampling_parameters": json.dumps(parameters)}
    with urllib.request.urlopen(f"{server.http}/v2/models/poster/generate", json.dumps(body).encode()) as response:
        file = base64.b64decode(json.load(response)["image_output"])
    assert Image.open(io.BytesIO(file)).format == "JPEG"


def test_a_stage_whose_outputs_are_not_wanted_is_not_run_but_the_gate_is(server):
    result = server.client.image("x", model="poster", outputs=["rewritten"], stages=rewritten_as("a blue square"))
    assert set(result.stats["stages"]) == {"rewrite", "ar", "diffusion", "check"}
    assert not result.images and list(result.outputs) == ["rewritten"]


@pytest.mark.parametrize("outputs", [None, ["rewritten"], ["image_output"], ["score"]])
def test_no_choice_of_outputs_or_previews_gets_past_the_gate(server, outputs):
    events = []
    with pytest.raises(OmniError, match="stage check has refused") as refusal:
        options = {"outputs": outputs, "preview_every": 1, "stages": rewritten_as("a red circle")}
        for event in server.client.stream("poster", "x", **options):
            events.append(event)
    assert refusal.value.reason == "refused_by_gate"
    assert events and not any(event.images or event.outputs or event.progress.preview for event in events)


@pytest.mark.parametrize("output", ["rewritten", "image_output", "stats"])
def test_nor_does_a_choice_of_tritons_requested_outputs(server, output):
    inputs = []
    for name, text in (
        ("text_input", "x"),
        ("sampling_parameters", json.dumps({"stages": rewritten_as("a red circle")})),
    ):
        inputs.append(triton.InferInput(name, [1], "BYTES").set_data_from_numpy(np.array([text], object)))
    client = triton.InferenceServerClient(server.grpc.removeprefix("grpc://"))
    with client, pytest.raises(triton.InferenceServerException, match="stage check has refused"):
        client.infer("poster", inputs, outputs=[triton.InferRequestedOutput(output)])


def test_the_functions_refusal_reaches_the_client(server):
    with pytest.raises(OmniError, match="scale: must be from 1 to 4"):
        server.client.image("x", model="poster", scale=9, stages=rewritten_as("a blue square"))
