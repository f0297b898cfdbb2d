"""Pipelines with functions and gates, through the `openai` package and the playground."""

import base64
import io
import json

import openai
import pytest
import soundfile
from playwright.sync_api import expect

from tests.e2e.test_realtime import joined, say, until
from tests.support.browser import add_file, assert_fits, choose, chromium, opened, run
from tests.support.pictures import from_base64, judge
from tests.support.server import Served, eventually

PROMPT = "a red circle on the left"
SUBJECT = ("red", "circle", "left")
STAGES = f"""
import dataclasses
import time
from collections.abc import Iterator

import numpy as np
from PIL import Image

import omni_backend


def hear(text: str, audio: omni_backend.Audio | None = None) -> str:
    return text if audio is None else {PROMPT!r}


@dataclasses.dataclass
class Described:
    thumbnail: Image.Image
    shape: np.ndarray


def describe(image: Image.Image, side: int = 8) -> Described:
    return Described(image.resize((side, side)), np.array([image.height, image.width]))


def check(text: str) -> None:
    if "forbidden" in text:
        time.sleep(0.1)  # so that the other stages have their outputs first
        raise omni_backend.InvalidRequest("that word is not allowed")


def shout(text: str) -> Iterator[str]:
    for word in text.split():
        yield word.upper()
        time.sleep(0.3)  # Pieces that wait to be sent are merged.


@dataclasses.dataclass
class Beep:
    audio: omni_backend.Audio
    words: int


def beep(text: str) -> Beep:
    words = len(text.split())
    return Beep(omni_backend.Audio(np.sin(np.arange(2400 * words, dtype=np.float32)), 24_000), words)


@dataclasses.dataclass
class Clip:
    video: omni_backend.Video
    title: str


def clip(text: str) -> Clip:
    return Clip(omni_backend.Video(np.zeros((5, 16, 32, 3), np.uint8), 10), text.title())
"""
PIPELINES = {
    "poster": """
stages:
  hear: {function: gateway_stages.hear}
  ar: {role: prefill}
  diffusion: {role: denoise}
  describe: {function: gateway_stages.describe}
  check: {function: gateway_stages.check, gate: true}
outputs: {image_output: diffusion.image, heard: hear.text, thumbnail: describe.thumbnail, shape: describe.shape}
""",
}
for name in ("shout", "beep", "clip"):
    PIPELINES[name] = f"""
stages:
  check: {{function: gateway_stages.check, gate: true}}
  {name}: {{function: gateway_stages.{name}}}
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipelines")
    (folder / "gateway_stages.py").write_text(STAGES)
    for name, settings in PIPELINES.items():
        (folder / f"{name}.yaml").write_text(f"name: {name}\n{settings}")
    with Served(*folder.glob("*.yaml"), openai=True) as server:
        yield server


@pytest.fixture(scope="module")
def recording(api):
    return api.audio.speech.create(model="beep", voice="alloy", input="one two", response_format="wav").content


def finished_video(api, prompt):
    job = api.post("/videos", body={"model": "clip", "prompt": prompt}, cast_to=object)
    path = f"/videos/{job['id']}"
    eventually(lambda: api.get(path, cast_to=object)["completed_at"])
    return api.get(path, cast_to=object)


def test_each_image_has_its_further_outputs(api):
    stages = {"describe": {"side": 4}}
    images = api.images.generate(model="poster", prompt=PROMPT, n=2, size="64x64", extra_body={"stages": stages}).data
    for image in images:
        assert judge(from_base64(image.b64_json)) == SUBJECT
        assert (image.outputs["heard"], image.outputs["shape"]) == (PROMPT, [64, 64])
        assert from_base64(image.outputs["thumbnail"].removeprefix("data:image/png;base64,")).size == (4, 4)
    (completed,) = api.images.generate(model="poster", prompt=PROMPT, stream=True, extra_body={"outputs": ["heard"]})
    assert completed.outputs == {"heard": PROMPT} and "describe" not in completed.stats["stages"]


@pytest.mark.parametrize("options", [{}, {"stream": True, "partial_images": 2}], ids=["whole", "streamed"])
def test_a_gate_refuses_as_openais_safety_system_does(api, options):
    with pytest.raises(openai.APIError, match="that word is not allowed") as refusal:
        answer = api.images.generate(
            model="poster", prompt=f"{PROMPT} forbidden", **options, extra_body={"outputs": []}
        )
        next(iter(answer))
    assert refusal.value.code == "content_policy_violation"


def test_no_route_gives_what_a_gate_refuses(api):
    chat = {"model": "shout", "messages": [{"role": "user", "content": "a forbidden word"}]}
    prompt = "a forbidden word"
    for stream in (False, True):
        for path, body in [
            ("/chat/completions", chat),
            ("/completions", {"model": "shout", "prompt": prompt}),
            ("/responses", {"model": "shout", "input": prompt}),
        ]:
            with pytest.raises(openai.BadRequestError, match="that word is not allowed"):
                api.post(path, body=body | {"stream": stream}, cast_to=bytes)
    for stream_format in ("audio", "sse", "json"):
        with pytest.raises(openai.BadRequestError, match="that word is not allowed"):
            api.audio.speech.create(model="beep", voice="alloy", input=prompt, stream_format=stream_format)

    with api.realtime.connect(model="shout") as connection:
        say(connection, prompt)
        connection.response.create()
        events = until(connection, "response.done")
    assert not joined(events, "output_text")
    assert events[-1].response.status_details.error.code == "content_policy_violation"

    video = finished_video(api, prompt)
    assert video["error"]["code"] == "content_policy_violation" and "outputs" not in video
    for variant in ("video", "thumbnail"):
        with pytest.raises(openai.BadRequestError, match="has failed"):
            api.get(f"/videos/{video['id']}/content?variant={variant}", cast_to=bytes)


@pytest.mark.parametrize(
    "fields",
    [{"outputs": ["secret"]}, {"stages": {"secret": {}}}, {"stages": {"secret": 1}}, {"stages": {"ar": {"secret": 1}}}],
    ids=["output", "stage", "not an object", "parameter"],
)
def test_an_unknown_name_is_told_to_the_client_and_not_to_the_log(server, api, fields):
    with pytest.raises(openai.BadRequestError, match="unknown name 'secret'") as refusal:
        api.images.generate(model="poster", prompt=PROMPT, extra_body=fields)
    eventually(lambda: server.log.count(f"request {refusal.value.request_id} re") == 2)  # rejected, and refused
    assert "secret" not in server.log


def test_an_image_pipeline_takes_a_recording_in_a_chat(api, recording):
    audio = {"type": "input_audio", "input_audio": {"data": base64.b64encode(recording).decode(), "format": "wav"}}
    body = {"model": "poster", "messages": [{"role": "user", "content": [audio]}]}
    (image,) = api.post("/chat/completions", body=body, cast_to=object)["choices"][0]["message"]["content"]
    assert image["outputs"]["heard"] == PROMPT
    assert judge(from_base64(image["image_url"]["url"].partition(",")[2])) == SUBJECT


def test_a_functions_text_streams_through_every_text_route(api):
    chat = {"model": "shout", "messages": [{"role": "user", "content": "a b"}]}
    assert api.chat.completions.create(**chat).choices[0].message.content == "AB"
    choices = [chunk.choices[0] for chunk in api.chat.completions.create(**chat, stream=True)]
    assert [each.delta.content for each in choices if each.delta.content] == ["A", "B"]
    assert choices[-1].finish_reason == "stop"
    completion = api.post("/completions", body={"model": "shout", "prompt": "a b"}, cast_to=object)
    assert [(each["text"], each["finish_reason"]) for each in completion["choices"]] == [("AB", "stop")]
    assert api.responses.create(model="shout", input="a b").output_text == "AB"


def test_a_function_can_be_a_voice(api, recording):
    assert soundfile.info(io.BytesIO(recording)).samplerate == 24_000
    request = {"model": "beep", "voice": "alloy", "input": "one two three", "response_format": "wav"}
    response = api.audio.speech.create(**request, extra_body={"outputs": ["words"]}).response
    assert json.loads(response.headers["X-Outputs"]) == {"words": 3}
    assert soundfile.info(io.BytesIO(response.content)).duration == pytest.approx(0.3)


def test_a_function_can_make_a_video(api):
    video = finished_video(api, "a cat")
    assert (video["status"], video["size"], video["outputs"]) == ("completed", "32x16", {"title": "A Cat"})


def test_the_playground_runs_them_and_shows_their_further_outputs(server, recording, tmp_path):
    (tmp_path / "recording.wav").write_bytes(recording)
    with chromium() as browser, opened(browser, server.gateway, "phone") as page:
        choose(page, "poster")
        add_file(page, "Add audio", tmp_path / "recording.wav")
        run(page, "")
        expect(page.locator(".outputs dt")).to_have_text(["heard", "thumbnail", "shape"])
        expect(page.locator(".outputs dd").first).to_have_text(PROMPT)
        expect(page.get_by_alt_text("thumbnail")).to_have_js_property("naturalWidth", 8)
        assert_fits(page, tmp_path)
        for model, selector, text in [("shout", ".answer", "AB"), ("beep", "dd", "2"), ("clip", "dd", "A B")]:
            choose(page, model)
            run(page, "a b")
            expect(page.locator(f".turn {selector}").last).to_have_text(text)
