"""The routes for videos and edits, before a stand-in for Triton that answers as each prompt says."""

import asyncio
import base64
import time
from types import SimpleNamespace

import pytest
import torch
from starlette.testclient import TestClient

from omni_backend.gateway import app, video_jobs
from omni_backend.gateway.backend import Backend, Model
from omni_backend.gateway.errors import ApiError, bad
from omni_backend.media.video import encode_video
from omni_client import Progress, Result
from tests.support.pictures import noise_png
from tests.support.server import eventually

VIDEO, IMAGE = encode_video(torch.zeros(3, 5, 16, 32), "mp4", 10), noise_png(16, 16, 0)


@pytest.fixture
def triton(monkeypatch):
    seen = SimpleNamespace(asked=[], open=0)

    async def events(self, model, prompt, prompt_field, **parameters):
        seen.asked.append(parameters)
        seen.open += 1
        try:
            if "load_lora" in parameters and "images" not in parameters:
                raise bad("image", "is required")
            if prompt == "queue":
                await asyncio.Event().wait()
            if parameters.get("stream", True):
                yield Result(progress=Progress("diffusion", 1, 4))
            if prompt == "run":
                await asyncio.Event().wait()
            if prompt == "fail":
                await asyncio.sleep(0.1)
                raise ApiError(503, "a stage is down")
            yield Result(image_files=[IMAGE], video_files=[VIDEO], stats={"seed": 1})
        finally:
            seen.open -= 1

    async def models(self):
        return [(kind, Model(kind, kind)) for kind in ("image", "video")]

    monkeypatch.setattr(Backend, "events", events)
    monkeypatch.setattr(Backend, "models", models)
    monkeypatch.setattr(Backend, "loads_adapters", lambda self, model: True)
    monkeypatch.setattr(video_jobs, "REFUSAL_SECONDS", 0.2)
    return seen


def gateway():
    return TestClient(app.make_app(app.GatewayOptions("grpc://127.0.0.1:1", 1 << 20)))


@pytest.fixture
def http(triton):
    with gateway() as client:
        yield client


def start(http, prompt):
    return http.post("/v1/videos", json={"prompt": prompt}).json()["id"]


def ended(http, prompt="end"):
    name = start(http, prompt)
    return eventually(lambda: (job := http.get(f"/v1/videos/{name}").json())["completed_at"] and job)


def listed(http, **query):
    return [job["id"] for job in http.get("/v1/videos", params=query).json()["data"]]


def test_a_job_shows_its_state_and_has_content_only_when_it_has_ended_well(http):
    jobs = [http.get(f"/v1/videos/{start(http, prompt)}").json() for prompt in ("queue", "run")]
    jobs += [ended(http, "fail"), ended(http)]
    assert [(job["status"], job["progress"], job["size"], job["seconds"]) for job in jobs] == [
        ("queued", 0, "auto", "auto"),
        ("in_progress", 25, "auto", "auto"),
        ("failed", 25, "auto", "auto"),
        ("completed", 100, "32x16", "0.5"),
    ]
    assert (jobs[2]["error"]["code"], jobs[2]["error"]["message"]) == ("server_error", "a stage is down")
    contents = [http.get(f"/v1/videos/{job['id']}/content") for job in jobs]
    assert [each.status_code for each in contents] == [404, 404, 400, 200]
    assert (contents[3].content, contents[3].headers["content-type"]) == (VIDEO, "video/mp4")


def test_running_jobs_are_bounded_and_end_with_a_delete_or_with_the_gateway(triton, monkeypatch):
    monkeypatch.setattr(video_jobs, "MAX_RUNNING", 2)
    monkeypatch.setattr(Backend, "close", lambda self, close=Backend.close: left.append(triton.open) or close(self))
    left = []
    with gateway() as http:
        first, _ = start(http, "run"), start(http, "queue")
        assert http.post("/v1/videos", json={"prompt": "run"}).status_code == 429
        assert http.delete(f"/v1/videos/{first}").json()["deleted"]
        eventually(lambda: triton.open == 1)
        assert start(http, "run") and triton.open == 2
    assert left == [0]


@pytest.mark.parametrize(("limit", "value"), [("MAX_KEPT", 2), ("MAX_KEPT_BYTES", 3 * len(VIDEO) - 1)])
def test_the_oldest_result_gives_way_and_never_a_running_job(http, monkeypatch, limit, value):
    monkeypatch.setattr(video_jobs, limit, value)
    running, _, *kept = start(http, "run"), *(ended(http)["id"] for _ in range(3))
    assert listed(http, order="asc") == [running, *kept]


def test_a_result_expires(http, monkeypatch):
    monkeypatch.setattr(video_jobs, "KEEP_SECONDS", 1)
    job = ended(http)
    eventually(lambda: http.get(f"/v1/videos/{job['id']}").status_code == 404)
    assert time.time() >= job["expires_at"] > job["created_at"] and not listed(http)


def test_a_page_may_start_after_a_job_that_is_gone(http):
    names = [start(http, "run") for _ in range(4)]
    http.delete(f"/v1/videos/{names[2]}")
    assert listed(http, after=names[2], limit=1) == [names[1]]
    assert listed(http, after=names[2], order="asc") == [names[3]]


def test_a_first_frame_arrives_however_it_is_sent(http, triton):
    url = f"data:image/png;base64,{base64.b64encode(IMAGE).decode()}"
    http.post("/v1/videos", json={"prompt": "a", "input_reference": {"image_url": url}})
    http.post("/v1/videos", data={"prompt": "a"}, files={"input_reference": IMAGE})
    http.post("/v1/videos", data={"prompt": "a"}, files={"input_reference[image_url]": (None, url)})
    assert [each["images"] for each in triton.asked] == [[IMAGE]] * 3


def test_an_edit_passes_on_its_mask_and_scales(http, triton):
    scales = {"strength": 0.5, "true_cfg_scale": 4, "lora_scale": 0.25}
    http.post("/v1/images/edits", data={"prompt": "a", **scales}, files={"image": IMAGE, "mask": b"mask"})
    assert triton.asked[0].items() >= (scales | {"mask": b"mask"}).items() and triton.asked[0]["images"] == [IMAGE]


def test_an_adapter_loads_into_a_model_that_needs_an_image(http, triton):
    assert http.post("/v1/load_lora_adapter", json={"model": "video", "lora_name": "a", "lora_path": "a"}).is_success
    assert triton.asked[-1]["num_frames"] == 1 and triton.asked[-1]["images"][0].startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("path", "request_", "message"),
    [
        ("videos", {"content": b"{"}, "the body is not valid JSON"),
        ("videos", {"json": []}, "body: must be an object"),
        ("videos", {"json": {}}, "prompt: is required"),
        ("videos", {"json": {"prompt": "a", "n": 2}}, "n: a job makes one video"),
        ("videos", {"json": {"prompt": "a", "size": "32x32", "width": 32}}, "size: give it, or"),
        ("videos", {"json": {"prompt": "a", "model": "image"}}, "model: 'image' is of the kind image"),
        ("videos", {"json": {"prompt": "a", "input_reference": {"file_id": "f"}}}, "input_reference.file_id: this"),
        ("videos", {"files": {"input_reference[file_id]": (None, "f")}}, "input_reference.file_id: this"),
        ("videos", {"json": {"prompt": "a", "input_reference": {"image_url": "a.png"}}}, "input_reference: must be"),
        ("images/edits", {"files": [("image", b"a"), ("mask", b"b"), ("mask", b"c")]}, "mask: must be one file"),
        ("images/generations", {"json": {"prompt": "a", "mask": "AA=="}}, "mask: send it as a file"),
        ("images/generations", {"json": {"prompt": "a", "model": "video"}}, "model: 'video' is of the kind video"),
    ],
)
def test_a_mistake_is_a_400_that_names_it(http, triton, path, request_, message):
    answer = http.post(f"/v1/{path}", **request_)
    assert answer.status_code == 400 and answer.json()["error"]["message"].startswith(message) and not triton.asked
