"""Further outputs, `stages` and `outputs` on every route, before a stand-in for Triton. Stock clients read them."""

import base64
import json
from types import SimpleNamespace

import numpy as np
import openai
import pytest
import torch

from omni_backend.gateway import further_outputs
from omni_backend.gateway.backend import Backend, Model
from omni_backend.media.video import encode_video
from omni_backend.media.wav import wav_file
from omni_client import OmniError, Result
from tests.support.pictures import noise_png
from tests.support.server import eventually
from tests.support.stand_in_gateway import ThreadedGateway

IMAGE = noise_png(64, 64, 0)
VIDEO = encode_video(torch.zeros(3, 5, 16, 32), "mp4", 10)
WAV = wav_file(bytes(4800), 24_000)
STAGES = {"rewrite": {"system_prompt": "Be brief.", "stop": ["a", "b"]}}
EXTRA = {"extra_body": {"stages": STAGES, "outputs": ["note"]}}
CHAT = [{"role": "user", "content": "Hi"}]
MAIN_OUTPUTS = {
    "text": ["text_output"],
    "image": ["image_output"],
    "video": ["video_output"],
    "speech": ["audio_output", "text_output", "transcript"],
    "embedding": ["embedding"],
}


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    """Gives the text output `note`, and also the image `picture` if a request names it. A gate refuses "bad"."""
    seen = SimpleNamespace()

    async def pipelines(self):
        return [Model(kind, kind) for kind in MAIN_OUTPUTS]

    async def describe(self, pipeline):
        roles = ["transcribe", "generate", "speak"] if pipeline == "speech" else ["generate", "function"]
        self._descriptions[pipeline] = {"roles": roles, "inputs": ["text"], "main_outputs": MAIN_OUTPUTS[pipeline]}

    async def stream(self, model, prompt, parameters):
        if parameters.keys() & {"describe", "health_check", "validate_only"}:
            yield Result(stats={})
            return
        seen.parameters = parameters
        n = parameters.get("n", 1)
        if parameters.get("stream", True) and model == "text_stream":
            yield Result(texts=["a"] * n, num_output_tokens=[1] * n, finish_reasons=[None] * n)
        if prompt in ("bad", [{"role": "user", "content": "bad"}]):
            raise OmniError("stage check refused the request", "INVALID_ARG", reason="refused_by_gate")
        types = {"note": "text"}
        if "picture" in parameters.get("outputs", ()):
            types["picture"] = "image"
        yield Result(
            texts=[""] * n,
            num_output_tokens=[0] * n,
            num_input_tokens=1,
            finish_reasons=["stop"] * n,
            image_files=[IMAGE] * n,
            video_files=[VIDEO],
            audio_files=[WAV] * n if model == "speech_stream" else [],
            transcript="Hi" if parameters.get("transcribe") else None,
            embeddings=np.ones((1, 2), np.float32),
            scores=[0.5],
            output_lists={"note": [f"note {index}" for index in range(n)], "picture": [IMAGE] * n},
            stats={"stages": {"only": {"cached_tokens": 0}}, "outputs": types},
        )

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Backend, "_pipelines", pipelines)
        patch.setattr(Backend, "_describe", describe)
        patch.setattr(Backend, "_stream_with_retry", stream)
        patch.setenv("OMNI_VIDEO_FOLDER", str(tmp_path_factory.mktemp("videos")))
        gateway = ThreadedGateway().start()
        with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="unused", max_retries=0) as seen.api:
            yield seen
        gateway.stop()


def header(response):
    return [json.loads(response.headers["X-Outputs"])]


def those_in(items):
    return [item.outputs for item in items if hasattr(item, "outputs")]


def streamed_choices(chunks):
    return those_in(choice for chunk in chunks for choice in chunk.choices)


def video(api):
    job = api.post("/videos", body={"prompt": "a", **EXTRA["extra_body"]}, cast_to=object)
    outputs = eventually(lambda: api.get(f"/videos/{job['id']}", cast_to=object).get("outputs"))
    assert "outputs" not in api.get("/videos", cast_to=object)["data"][0]
    return [outputs]


def speech(api, **options):
    return api.audio.speech.create(model="speech", voice="a", input="a", **options, **EXTRA).response


def transcription(api, **options):
    return api.audio.transcriptions.with_raw_response.create(model="speech", file=WAV, **options, **EXTRA)


def realtime(api):
    with api.realtime.connect(model="text") as connection:
        connection.session.update(session={"type": "realtime", **EXTRA["extra_body"]})
        item = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]}
        connection.conversation.item.create(item=item)
        connection.response.create()
        return [next(event for event in connection if event.type == "response.done").response.outputs]


def chat(api, model, **options):
    return api.chat.completions.create(model=model, messages=CHAT, n=2, **options, **EXTRA)


def completion(api, **options):
    return api.completions.create(model="text", prompt="a", n=2, **options, **EXTRA)


WITH_TWO_OUTPUTS = {
    "chat": lambda api: those_in(chat(api, "text").choices),
    "chat stream": lambda api: streamed_choices(chat(api, "text", stream=True)),
    "spoken chat": lambda api: those_in(chat(api, "speech").choices),
    "image chat": lambda api: [part["outputs"] for part in chat(api, "image").choices[0].message.content],
    "completion": lambda api: those_in(completion(api).choices),
    "completion stream": lambda api: streamed_choices(completion(api, stream=True)),
    "image": lambda api: those_in(api.images.generate(prompt="a", n=2, **EXTRA).data),
    "image stream": lambda api: those_in(api.images.generate(prompt="a", n=2, stream=True, **EXTRA)),
    "edit form": lambda api: those_in(api.images.edit(prompt="a", image=IMAGE, n=2, **EXTRA).data),
}
WITH_ONE_OUTPUT = {
    "response": lambda api: [api.responses.create(model="text", input="a", **EXTRA).outputs],
    "response stream": lambda api: [[*api.responses.create(input="a", stream=True, **EXTRA)][-1].response.outputs],
    "embedding": lambda api: [api.embeddings.create(model="embedding", input="a", **EXTRA).outputs],
    "rerank": lambda api: [
        api.post("/rerank", body={"query": "a", "documents": ["b"], **EXTRA["extra_body"]}, cast_to=object)["outputs"]
    ],
    "video": video,
    "speech": lambda api: header(speech(api)),
    "speech json": lambda api: [speech(api, stream_format="json").json()["outputs"]],
    "speech sse": lambda api: [json.loads(speech(api, stream_format="sse").text.split("data: ")[-1])["outputs"]],
    "transcription": lambda api: [transcription(api).parse().outputs],
    "transcription stream": lambda api: those_in(transcription(api, stream=True).parse()),
    "subtitles": lambda api: header(transcription(api, response_format="srt")),
    "realtime": realtime,
}


@pytest.mark.parametrize("route", WITH_TWO_OUTPUTS | WITH_ONE_OUTPUT)
def test_every_route_passes_the_fields_on_and_gives_each_output_once(triton, route):
    n = 2 if route in WITH_TWO_OUTPUTS else 1
    call = (WITH_TWO_OUTPUTS | WITH_ONE_OUTPUT)[route]
    assert call(triton.api) == [{"note": f"note {index}"} for index in range(n)]
    *main_outputs, last = triton.parameters["outputs"]
    assert triton.parameters["stages"] == STAGES and last == "note" and main_outputs


def test_an_empty_list_asks_only_for_the_routes_own_result(triton):
    triton.api.chat.completions.create(model="speech", messages=CHAT, extra_body={"outputs": []})
    assert triton.parameters["outputs"] == MAIN_OUTPUTS["speech"]
    triton.api.audio.speech.create(model="speech", voice="a", input="a", extra_body={"outputs": []})
    assert triton.parameters["outputs"] == ["audio_output"] and triton.parameters["stream"]


def test_a_streamed_completion_ends_once_even_if_its_last_event_has_no_token(triton):
    chunks = triton.api.completions.create(model="text", prompt="a", stream=True)
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None, "stop"]


def test_an_output_that_is_too_large_for_the_header_gets_a_warning(triton):
    request = {"model": "speech", "voice": "a", "input": "a", "extra_body": {"outputs": ["picture", "note"]}}
    response = triton.api.audio.speech.create(**request).response
    assert header(response) == [{"note": "note 0"}] and "no room for picture" in response.headers["X-Warnings"]
    whole = triton.api.audio.speech.create(**request, stream_format="json").response.json()
    assert whole["outputs"]["picture"] == f"data:image/png;base64,{base64.b64encode(IMAGE).decode()}"


def test_a_form_may_have_stages_as_json(triton):
    triton.api.images.edit(prompt="a", image=IMAGE, extra_body={"stages": json.dumps(STAGES)})
    assert triton.parameters["stages"] == STAGES
    for stages in ("{", "[]", '{"a": 1}', {"a": {"logit_bias": {"1": 2}}}):
        with pytest.raises(openai.BadRequestError, match="stages"):
            triton.api.images.edit(prompt="a", image=IMAGE, extra_body={"stages": stages})


def test_a_gates_refusal_has_openais_code(triton):
    with pytest.raises(openai.BadRequestError) as refusal:
        triton.api.images.generate(prompt="bad")
    assert (refusal.value.code, refusal.value.type) == ("content_policy_violation", "invalid_request_error")
    with pytest.raises(openai.APIError) as in_a_stream:
        list(triton.api.completions.create(model="text", prompt="bad", stream=True))
    assert in_a_stream.value.code == "content_policy_violation"
    *_, last = triton.api.responses.create(input="bad", stream=True)
    assert (last.type, last.response.error.code) == ("response.failed", "invalid_prompt")


@pytest.mark.parametrize(
    ("output_type", "value", "expected"),
    [
        ("json", {"a": [1]}, {"a": [1]}),
        ("tensor", np.float32(0.5), 0.5),
        ("tensor", np.array([[np.nan, 1], [-np.inf, 2]], np.float16), [[None, 1], [None, 2]]),
        ("tensor", np.array([True]), [True]),
        ("tensor", np.array([2**63], np.uint64), [2**63]),
        ("tensor", np.array([[b"cat", b"\xff"]], object), [["cat", "data:application/octet-stream;base64,/w=="]]),
        ("audio", WAV, f"data:audio/wav;base64,{base64.b64encode(WAV).decode()}"),
        ("video", VIDEO, f"data:video/mp4;base64,{base64.b64encode(VIDEO).decode()}"),
    ],
    ids=["json", "number", "not finite", "boolean", "integer", "bytes", "audio", "video"],
)
def test_each_type_becomes_valid_json(output_type, value, expected):
    result = Result(output_lists={"a": [value]}, stats={"outputs": {"a": output_type}})
    assert json.loads(json.dumps(further_outputs.outputs_field(result), allow_nan=False)) == {
        "outputs": {"a": expected}
    }
