"""The clients with a pipeline's further inputs and outputs, on each way that a request can travel."""

import asyncio
import io

import numpy as np
import pytest
from PIL import Image

from omni_backend import Omni
from omni_client import AsyncClient, Client
from tests.support.pictures import judge

STAGES = """
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from omni_backend import InvalidRequest


@dataclass
class Found:
    text: str
    title: str
    small: Image.Image
    facts: dict
    score: NDArray[np.int16]


def inspect(text: str, style: str, logo: Image.Image, box: NDArray[np.int16], width: int = 4) -> Found:
    if text == "bad":
        raise InvalidRequest("not this one")
    return Found(text.upper(), f"{style} {text}", logo.resize((width, 1)), {"sum": int(box.sum())}, box * 2)
"""
PIPELINE = """
name: inspector
stages:
  look: {function: inspector_stages.inspect, inputs: {style: request.style, logo: request.logo, box: request.box}}
outputs: {text_output: look.text, title: look.title, small: look.small, facts: look.facts, score: look.score}
"""
INPUTS = {"style": "größer", "logo": Image.new("RGB", (8, 8), "red"), "box": np.array([1, 2, 3], np.int16)}


@pytest.fixture(scope="module")
def omni(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inspector")
    (folder / "inspector_stages.py").write_text(STAGES)
    (folder / "inspector.yaml").write_text(PIPELINE)
    with Omni(folder / "inspector.yaml") as omni:
        yield omni


def results_of_each_call(omni, protocol, **parameters):
    url = omni._server.addresses.url(protocol)

    async def with_asyncio():
        async with AsyncClient(url, api_key=omni.api_key) as client:
            events = [event async for event in client.stream("inspector", "fox", **parameters)]
            return await client.text("fox", model="inspector", **parameters), events[-1]

    with Client(url, api_key=omni.api_key) as client:
        *_, last = client.stream("inspector", "fox", **parameters)
        return [client.text("fox", model="inspector", **parameters), last, *asyncio.run(with_asyncio())]


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_further_inputs_arrive_and_further_outputs_come_back_decoded(omni, protocol):
    for result in results_of_each_call(omni, protocol, inputs=INPUTS, stages={"look": {"width": 2}}):
        outputs = result.outputs
        assert (outputs["title"], outputs["facts"]) == ("größer fox", {"sum": 6})
        assert Image.open(io.BytesIO(outputs["small"])).getcolors() == [(2, (255, 0, 0))]
        assert (outputs["score"].dtype, outputs["score"].tolist()) == (np.int16, [2, 4, 6])

    for result in results_of_each_call(omni, protocol, inputs=INPUTS, n=2, outputs=["title", "score"]):
        assert result.outputs.keys() == {"title", "score"}
        assert result.outputs["title"] == ["größer fox"] * 2
        assert [each.tolist() for each in result.outputs["score"]] == [[2, 4, 6]] * 2


def test_map_runs_a_pipeline_of_functions(omni):
    first, refused, last = omni.map("text", ["a", "bad", "c"], inputs=INPUTS)
    assert (first.text, last.outputs["title"]) == ("A", "größer c")
    assert "not this one" in str(refused.error)


@pytest.mark.long
def test_image_takes_audio_in_place_of_a_prompt(tmp_path):
    (tmp_path / "voice.yaml").write_text("name: voice\nstages: {tts: {role: speak, voices: en_US-john-medium}}")
    with Omni(tmp_path / "voice.yaml") as voice:
        (recording,) = voice.speech("A red circle on the left.", verbatim=True).audio_files
    stages = "{asr: {role: transcribe}, ar: {role: prefill}, diffusion: {role: denoise}}"
    (tmp_path / "painter.yaml").write_text(f"name: painter\nstages: {stages}")
    with Omni(tmp_path / "painter.yaml") as painter:
        result = painter.image(audio=recording, seed=1)
    assert "red circle" in result.transcript.lower()
    assert judge(result.images[0]) == ("red", "circle", "left")
