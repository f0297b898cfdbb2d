"""The checked-in model repository under a plain tritonserver, with the clients that users have."""

import asyncio
import json
import stat
import subprocess
import sys

import numpy as np
import psutil
import pytest
import tritonclient.grpc
import tritonclient.http
from PIL import Image
from tritonclient.utils import InferenceServerException

from omni_backend.host.rundir import RunDir
from omni_client import AsyncClient, Client, OmniError
from tests.support.pictures import from_base64, judge, largest_error
from tests.support.server import ROOT, Served, eventually, omni

PROMPT = "a red circle on the left"
SUBJECT = ("red", "circle", "left")


@pytest.fixture(scope="module")
def server():
    with Served("--model-repository", ROOT / "model_repository", plain=True) as server:
        yield server
        server.assert_nothing_leaks()


def infer(server, module, model="image", **inputs):
    address = (server.grpc if module is tritonclient.grpc else server.http).partition("//")[2]
    tensors = [
        module.InferInput(name, [1], "BYTES").set_data_from_numpy(np.array([value], object))
        for name, value in inputs.items()
    ]
    with module.InferenceServerClient(address) as client:
        return client.infer(model, tensors)


def curl(server, route, body):
    command = ["curl", "-sS", "--noproxy", "*", "--max-time", "60", f"{server.http}/v2/models/{route}", "-d", body]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("module", [tritonclient.grpc, tritonclient.http], ids=["grpc", "http"])
def test_plain_tritonclient_gets_the_picture(server, module):
    result = infer(server, module, text_input=PROMPT.encode(), sampling_parameters=b'{"seed": 1}')
    assert judge(from_base64(result.as_numpy("image_output")[0])) == SUBJECT
    stats = json.loads(result.as_numpy("stats")[0])
    assert stats["seed"] == 1
    assert list(stats["stages"]) == ["ar", "diffusion"]
    assert stats["stages"]["diffusion"]["transfer_ms"] > 0


def test_curl_gets_the_picture_and_its_progress(server):
    answer = json.loads(curl(server, "image/generate", json.dumps({"text_input": PROMPT, "seed": 1})))
    assert judge(from_base64(answer["image_output"])) == SUBJECT
    body = json.dumps({"text_input": PROMPT, "parameters": {"num_inference_steps": 4, "seed": "1"}})
    *steps, last = (
        json.loads(line[5:]) for line in curl(server, "image_stream/generate_stream", body).split("\n") if line
    )
    assert [json.loads(event["progress"])["step"] for event in steps] == [1, 2, 3]
    assert judge(from_base64(last["image_output"])) == SUBJECT


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_the_clients_get_pictures_previews_and_errors(server, protocol):
    options = {"seed": 1, "num_inference_steps": 6}

    async def with_async_client():
        async with AsyncClient(getattr(server, protocol)) as client:
            with pytest.raises(OmniError, match="sed: unknown name; did you mean seed") as error:
                await client.image(PROMPT, sed=1)
            assert error.value.code == "INVALID_ARG"
            with pytest.raises(OmniError, match="height: the sketch model"):
                await anext(client.stream("image", PROMPT, height=32))
            events = [event async for event in client.stream("image", PROMPT, preview_every=2, **options)]
            return await client.image(PROMPT, **options), events

    with Client(getattr(server, protocol)) as client:
        with pytest.raises(OmniError, match="height: the sketch model") as error:
            list(client.stream("image", PROMPT, height=32))
        assert error.value.code == "INVALID_ARG"
        answers = [(client.image(PROMPT, **options), list(client.stream("image", PROMPT, preview_every=2, **options)))]
    for whole, (*steps, last) in [*answers, asyncio.run(with_async_client())]:
        assert judge(whole.images[0]) == SUBJECT
        assert largest_error(last.images[0], whole.images[0]) <= 8  # the default dtype may be bfloat16
        assert [(e.progress.stage, e.progress.step, e.progress.steps) for e in steps] == [
            ("diffusion", s, 6) for s in range(1, 6)
        ]
        assert [e.progress.step for e in steps if e.progress.preview] == [2, 4]
        assert judge(steps[3].progress.preview) == SUBJECT


@pytest.mark.parametrize("url", ["grpc://127.0.0.1:{}", "http://127.0.0.1:{}"])
def test_a_server_that_is_not_there_is_a_clear_error(url):
    from omni_backend.launch.server import Addresses

    with Client(url.format(Addresses.unused().http)) as client, pytest.raises(OmniError) as error:
        client.image(PROMPT)
    assert error.value.code == "UNAVAILABLE"


def test_a_random_seed_is_reported_and_repeats_the_picture(server):
    first = server.client.image(PROMPT)
    assert largest_error(server.client.image(PROMPT, seed=first.stats["seed"]).images[0], first.images[0]) == 0


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"sampling_parameters": b"{"}, "sampling_parameters: is not valid JSON"),
        ({"sampling_parameters": b'{"guidance_scale": NaN}'}, "guidance_scale: must be a number"),
        ({"sampling_parameters": b'{"seed": [1]}'}, "seed: must be an integer"),
        ({"sampling_parameters": b'{"num_inference_steps": 100000}'}, "num_inference_steps: .* 1 to 1000"),
        ({"sampling_parameters": b'{"height": 100000}'}, "height: .* 16 to 4096"),
        ({"sampling_parameters": b'{"min_tokens": 1}'}, "min_tokens: unknown name"),
        ({"text_input": b"\xff\xfe"}, "text_input: is not UTF-8"),
        ({"text_input": b"red " * 9000}, r"text_input: has \d+ tokens, and max_model_len is 8192"),
        ({"text_input": b"x" * 2_000_000}, "text_input: has 2000000 bytes"),
        ({"image": b"/etc/passwd"}, r"image\[0\]: is not base64"),
        ({"audio": b""}, "audio"),
    ],
    ids=range(11),
)
def test_bad_input_is_refused_and_the_server_goes_on(server, inputs, message):
    with pytest.raises(InferenceServerException, match=message) as error:
        infer(server, tritonclient.grpc, **{"text_input": b"a circle"} | inputs)
    assert error.value.status() == "StatusCode.INVALID_ARGUMENT"
    assert judge(server.client.image(PROMPT, seed=1).images[0]) == SUBJECT


def test_a_tensor_of_the_wrong_type_is_refused(server):
    body = json.dumps({"inputs": [{"name": "text_input", "datatype": "FP32", "shape": [1], "data": [1.0]}]})
    assert "text_input" in json.loads(curl(server, "image/infer", body))["error"]


def test_a_stage_refuses_callers_without_the_secret_which_only_the_owner_can_read(server):
    with pytest.raises(InferenceServerException, match="secret: is wrong"):
        infer(server, tritonclient.grpc, "image_diffusion", secret=b"guess", call=b"")
    run = RunDir(server.process.pid)
    assert stat.S_IMODE((run.path / "secret").stat().st_mode) == 0o600
    assert stat.S_IMODE(run.path.stat().st_mode) == 0o700
    assert run.secret().decode() not in server.log


def test_everything_listens_on_loopback_only(server):
    sockets = [each for process in server.processes().values() for each in process.net_connections()]
    listening = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
    assert listening
    assert listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


def test_metrics_count_pages_transfers_and_requests(server):
    def counts():
        return [
            server.metric("omni_requests_total", model="image", outcome="completed"),
            server.metric("omni_request_seconds_count", model="image"),
            server.metric("omni_kv_transfer_seconds_count", stage="diffusion", connector="nixl", pipeline="image"),
            server.metric("omni_queue_seconds_count", stage="ar", replica="0"),
        ]

    server.client.image(PROMPT)
    server.assert_nothing_leaks()
    before = counts()
    moved = server.metric("omni_kv_transfer_bytes_total")
    pool = server.metric("omni_kv_pages", stage="diffusion")
    server.client.image(PROMPT + " and so on" * 10)
    eventually(lambda: counts() == [count + 1 for count in before])
    # Three pages and the negative row's one, of just the four layers that the sketch model reads.
    assert server.metric("omni_kv_transfer_bytes_total") - moved in [4 * 4 * 2 * 16 * 192 * size for size in (2, 4)]
    server.assert_nothing_leaks()
    assert server.metric("omni_kv_pages", stage="diffusion") == pool
    assert server.metric("omni_kv_pages", stage="diffusion", state="cached") >= 2


def test_omni_generate_and_health_use_a_running_server(server, tmp_path):
    done = omni("generate", PROMPT, "--url", server.grpc, "-o", tmp_path / "a.webp", "-p", "seed=1")
    assert (done.returncode, done.stdout.strip()) == (0, str(tmp_path / "a.webp"))
    with Image.open(tmp_path / "a.webp") as picture:
        assert (picture.format, judge(picture)) == ("WEBP", SUBJECT)
    assert omni("health", "--url", server.http).returncode == 0
    assert "unknown model" in omni("health", "text", "--url", server.http).stderr


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_the_locust_files_run_without_failures(server, protocol):
    command = [sys.executable, "-m", "locust", "-f", ROOT / f"load_tests/locust_{protocol}.py", "--headless", "--json"]
    options = ["--host", getattr(server, protocol), "--users", "4", "--spawn-rate", "4", "--run-time", "3s"]
    done = subprocess.run([*command, *options, "--stop-timeout", "10"], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    report = {entry["name"]: entry for entry in json.loads(done.stdout)}
    assert report.keys() == {"image", "image_stream"}
    assert all(entry["num_requests"] > 0 and entry["num_failures"] == 0 for entry in report.values())


def test_the_client_does_not_import_torch():
    check = "import sys, omni_client; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], timeout=60).returncode == 0
