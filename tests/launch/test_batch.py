"""`omni batch` against the real gateway, in front of a stand-in for Triton that answers as each prompt says."""

import asyncio
import base64
import errno
import json
import os
import signal
import subprocess
import sys
import threading
import tracemalloc
from collections import Counter
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch

from omni_backend.errors import StartError
from omni_backend.gateway.backend import Backend, Model
from omni_backend.gateway.errors import ApiError, bad
from omni_backend.launch import cli
from omni_backend.launch.batch import gateway_client, input_file, pace, runner
from omni_backend.launch.batch.index import Index
from omni_backend.launch.batch.input_file import read_input
from omni_backend.launch.batch.output_file import OutputFile
from omni_backend.media.video import encode_video
from omni_client import Result
from tests.support.pictures import noise_png
from tests.support.server import BIN, eventually
from tests.support.stand_in_gateway import ThreadedGateway

KEY = "secret"
IMAGE = noise_png(16, 16, 0)
VIDEO = encode_video(torch.zeros(3, 5, 16, 32), "mp4", 10)


@pytest.fixture
def triton(monkeypatch, tmp_path):
    """A prompt that starts with "hold" waits while `holds` is set, and one with "down" fails while `down` is."""
    seen = SimpleNamespace(prompts=[], asked=[], open=0, most=0, capacity=1000, refused=0, holds=True, down=True)

    async def events(self, model, prompt, prompt_field, **parameters):
        if parameters.keys() & {"describe", "health_check", "validate_only"}:
            yield Result(stats={})
            return
        if seen.open >= seen.capacity:
            seen.refused += 1
            raise ApiError(429, "the queue is full")
        seen.prompts.append(prompt)
        seen.asked.append(parameters)
        seen.open += 1
        seen.most = max(seen.most, seen.open)
        try:
            await asyncio.sleep(0.1 if prompt.startswith("slow") else 0.005)
            while prompt.startswith("hold") and seen.holds:
                await asyncio.sleep(0.01)
        finally:
            seen.open -= 1
        if prompt == "refuse":
            raise bad("prompt", "is refused")
        if (prompt == "down" and seen.down) or (prompt == "flaky" and seen.prompts.count(prompt) < 3):
            raise ApiError(503, "a stage is down")
        stats = {"stages": {"only": {"cached_tokens": 0}}}
        text = {"texts": [prompt.upper()], "num_output_tokens": [1], "finish_reasons": ["stop"]}
        if prompt == "surrogate":
            text["texts"] = ["half of \ud83d"]
        yield Result(**text, image_files=[IMAGE], video_files=[VIDEO], stats=stats)

    async def models(self):
        return [(kind, Model(kind, kind)) for kind in ("text", "image", "video")]

    async def check(self):
        pass

    for replacement in (events, models, check):
        monkeypatch.setattr(Backend, replacement.__name__, replacement)
    monkeypatch.setattr(gateway_client, "VIDEO_POLL_SECONDS", 0.01)
    monkeypatch.setattr(gateway_client, "HEALTH_POLL_SECONDS", 0.02)
    monkeypatch.setenv("OMNI_VIDEO_FOLDER", str(tmp_path))
    monkeypatch.setenv("OMNI_API_KEY", KEY)
    monkeypatch.chdir(tmp_path)
    seen.gateway = ThreadedGateway(KEY).start()
    yield seen
    seen.gateway.stop()


def line(prompt, custom_id=None, url="/v1/completions", **body):
    fields = {"custom_id": custom_id or prompt, "method": "POST", "url": url, "body": {"prompt": prompt, **body}}
    return json.dumps(fields, ensure_ascii=False)


def write(*lines):
    with open("in.jsonl", "w") as file:
        file.writelines(f"{each}\n" for each in lines)


def arguments(triton, *more):
    return ["batch", "in.jsonl", "-o", "out.jsonl", "--url", triton.gateway.url, *more]


def run(*words):
    args = cli._parser().parse_args(words)
    args.run(args)


def raw_output():
    with open("out.jsonl", "rb") as file:
        return file.read()


def output():
    return [json.loads(each) for each in raw_output().splitlines()]


def batch(triton, *more):
    run(*arguments(triton, *more))
    return output()


def texts(results):
    return [(each["custom_id"], each["response"]["body"]["choices"][0]["text"]) for each in results]


def answers(prompts):
    return [(prompt, prompt.upper()) for prompt in prompts]


def test_the_results_have_openais_form_and_the_order_of_the_input(triton, capsys):
    write(line("slow"), line("quick", stream=True, stream_options={"include_usage": True}), line("number", 7))
    run("batch", "-i", "in.jsonl", "--output-file", "out.jsonl", "--url", f"{triton.gateway.url}/v1/")
    assert texts(output()) == [("slow", "SLOW"), ("quick", "QUICK"), (7, "NUMBER")]
    first = output()[0]
    assert list(first) == ["id", "custom_id", "response", "error"] and first["error"] is None
    assert first["response"]["status_code"] == 200
    assert first["response"]["body"]["id"] == f"cmpl-{first['response']['request_id']}"
    assert "3/3" in capsys.readouterr().err
    assert sorted(os.listdir()) == ["in.jsonl", "out.jsonl"]


def test_a_bad_line_gets_its_error_and_the_rest_run(triton):
    no_body = '{"custom_id": "no body", "url": "/v1/completions"}'
    get = line("get").replace("POST", "GET")
    other_route = line("route", url="/v1/load_lora_adapter")
    write(line("a"), "{", "", "[]", no_body, get, other_route, line("again", "a"), line("refuse"), "[" * 100_000)
    with open("in.jsonl", "ab") as file:
        file.write(line("café").encode("cp1252") + b"\n" + line("z").encode())
    first, *failed, last = batch(triton)
    assert texts([first, last]) == answers("az")
    assert [(each["custom_id"], each["error"]["line"], each["error"]["code"]) for each in failed] == [
        (None, 2, "invalid_json_line"),
        (None, 4, "invalid_request"),
        ("no body", 5, "invalid_request"),
        ("get", 6, "invalid_request"),
        ("route", 7, "invalid_url"),
        (None, 8, "duplicate_custom_id"),
        ("refuse", 9, "invalid_request_error"),
        (None, 10, "invalid_json_line"),
        (None, 11, "invalid_json_line"),
    ]
    refused = failed[6]
    assert refused["response"]["status_code"] == 400 and refused["error"]["param"] == "prompt"
    assert refused["response"]["body"]["error"]["message"] == refused["error"]["message"] == "prompt: is refused"
    assert sorted(triton.prompts) == ["a", "refuse", "z"]


def test_a_bad_line_never_has_the_custom_id_of_a_result(triton):
    write(line("a"), line("a", url="/none"), line("b", url="/none"), line("b"), line("c", url="/none"))
    results = batch(triton)
    assert [each["custom_id"] for each in results] == ["a", None, None, "b", "c"]
    assert texts([results[0], results[3]]) == answers("ab")


@pytest.mark.parametrize("excess", [0, 1, 1000])
def test_a_line_that_is_too_long_fails_alone(triton, monkeypatch, excess):
    monkeypatch.setattr(input_file, "MAX_LINE_CHARACTERS", 200)
    write(line("a").ljust(200), line("b").ljust(201 + excess), line("c"), "{")
    first, long, third, last = batch(triton)
    assert texts([first, third]) == answers("ac")
    assert (long["error"]["code"], long["error"]["line"], last["error"]["line"]) == ("request_too_large", 2, 4)


def test_no_depth_of_nesting_stops_the_reading(tmp_path):
    depths = range(sys.getrecursionlimit() - 200, sys.getrecursionlimit())
    lines = [line("a", nested="X").replace('"X"', "[" * depth + "]" * depth) for depth in depths]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    assert len(list(read_input(tmp_path / "in.jsonl"))) == len(lines)


def test_an_answer_that_is_not_valid_unicode_is_written_and_kept(triton):
    write(line("surrogate"), line("a"))
    for _ in range(2):
        assert texts(batch(triton)) == [("surrogate", "half of ?"), ("a", "A")]
    assert len(triton.prompts) == 2


def test_an_error_in_another_servers_form_does_not_keep_the_batch_from_going_on(triton, monkeypatch):
    errors = {
        "number": {"code": 400, "type": "BadRequestError", "message": "no", "param": None},
        "list": {"code": "bad", "type": "bad", "message": ["no"], "param": 1},
    }

    async def send(self, request):
        return gateway_client._failure(400, None, json.dumps({"error": errors[request.custom_id]}).encode())

    write(*map(line, errors))
    with monkeypatch.context() as patched, pytest.raises(StartError, match="0 of 2 requests done"):
        patched.setattr(gateway_client.GatewayClient, "send", send)
        batch(triton)
    assert texts(batch(triton)) == answers(errors)


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-be", "\n"), ("utf-8", "\r")]
)
def test_a_file_as_people_save_it_is_the_same_batch(triton, tmp_path, encoding, newline):
    prompts = ["café\u2028日本", "b"]
    write(*map(line, prompts))
    clean = list(read_input(tmp_path / "in.jsonl"))
    (tmp_path / "in.jsonl").write_bytes(f"{line(prompts[0])} {newline * 2}{line(prompts[1])}".encode(encoding))
    assert [each.digest for each in read_input(tmp_path / "in.jsonl")] == [each.digest for each in clean]
    assert texts(batch(triton)) == answers(prompts)


def test_a_full_queue_loses_nothing_and_is_not_hammered(triton):
    triton.capacity = 4
    prompts = [f"p{number}" for number in range(200)]
    write(*map(line, prompts))
    assert texts(batch(triton)) == answers(prompts)
    assert len(triton.prompts) == 200 and 0 < triton.refused < 300


def test_max_inflight_holds_across_routes(triton):
    routes = ["/v1/completions", "/v1/images/generations"]
    write(*(line(f"slow{number}", url=routes[number % 2]) for number in range(6)))
    batch(triton, "--max-inflight=3")
    assert triton.most == 3


def test_the_limit_grows_until_a_refusal_or_until_responses_are_slow():
    limit = pace.Pace(start=8, maximum=512)
    for _ in range(24):
        limit.succeeded(1)
    assert limit.limit == 32
    for _ in range(100):
        limit.succeeded(pace.SLOW_SECONDS + 1)
    assert limit.limit == 8

    async def refuse_the_third():
        async with limit.slot(), limit.slot(), limit.slot():
            limit.overloaded()

    asyncio.run(refuse_the_third())
    assert limit.limit == 2
    for _ in range(10_000):
        limit.succeeded(1)
    assert limit.limit == 512


def test_a_transient_failure_runs_again_in_this_run_and_in_the_next(triton):
    write(line("down"), line("flaky"), line("a"))
    with pytest.raises(StartError, match="2 of 3 requests done, and 1 failed; 1 of the failures may pass"):
        batch(triton)
    assert output()[0]["response"]["status_code"] == 503
    triton.down = False
    assert texts(batch(triton)) == answers(["down", "flaky", "a"])
    assert Counter(triton.prompts) == {"down": 4, "flaky": 3, "a": 1}


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM], ids=lambda each: each.name)
def test_a_stopped_batch_goes_on_and_no_line_is_lost_or_doubled(triton, number):
    prompts = ["hold1", "a", "hold2", "b", "c"]
    write(*map(line, prompts))
    with subprocess.Popen([BIN / "omni", *arguments(triton)], stderr=subprocess.PIPE, text=True) as process:
        try:
            eventually(lambda: os.path.exists("out.jsonl") and raw_output().count(b"\n") == 3, 60)
            with pytest.raises(StartError, match="another omni batch is writing"):
                batch(triton)
        finally:
            process.send_signal(number)
        log = process.stderr.read()
    if number != signal.SIGKILL:
        assert process.returncode == 130 and "3 of 5 requests done" in log and "Traceback" not in log
    eventually(lambda: triton.open == 0)
    triton.holds = False
    assert texts(batch(triton)) == answers(prompts)
    assert Counter(triton.prompts) == {"hold1": 2, "hold2": 2, "a": 1, "b": 1, "c": 1}


def test_a_half_written_last_line_runs_again(triton, tmp_path):
    write(line("a"), line("b"))
    batch(triton)
    first, second = raw_output().splitlines(keepends=True)
    for tail in (second[:1], second[:20], second[:-1], second[:50] + b"\0\0", b"\0\0"):
        (tmp_path / "out.jsonl").write_bytes(first + tail)
        assert texts(batch(triton)) == answers("ab") and raw_output().startswith(first)
    assert Counter(triton.prompts) == {"a": 1, "b": 6}


def test_a_full_disk_leaves_whole_lines_and_the_batch_goes_on(triton):
    prompts = [f"p{number}" for number in range(20)]
    write(*map(line, prompts))
    command = ["prlimit", "--fsize=3000", BIN / "omni", *arguments(triton)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"})
    assert done.returncode == 1 and "out.jsonl: File too large" in done.stderr
    kept = [each["custom_id"] for each in output()]
    assert texts(batch(triton)) == answers(prompts)
    assert kept and all(triton.prompts.count(prompt) == 1 for prompt in kept)


def test_a_sort_that_fails_or_is_killed_loses_no_result(triton, monkeypatch, tmp_path):
    def fill_the_disk(self, target):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write(line("slow"), line("a"))
    with monkeypatch.context() as patched, pytest.raises(StartError, match="No space.*Its results are kept"):
        patched.setattr(OutputFile, "_copy_results", fill_the_disk)
        batch(triton)
    assert texts(output()) == answers(["a", "slow"])
    for _ in range(2):  # The output is already sorted the second time.
        (tmp_path / ".out.jsonl.partial").write_bytes(raw_output()[:-9])  # what a kill during the sort leaves
        assert texts(batch(triton)) == answers(["slow", "a"])
        assert sorted(os.listdir()) == ["in.jsonl", "out.jsonl"]
    assert len(triton.prompts) == 2


def test_only_mended_and_new_lines_run_and_a_finished_batch_needs_no_server(triton):
    write(line("a"), "{", line("refuse", "c"))
    batch(triton)
    write(line("new"), line("b"), line("c"), json.dumps(json.loads(line("a")), sort_keys=True))
    assert texts(batch(triton)) == answers(["new", "b", "c", "a"])
    assert triton.prompts.count("a") == 1
    finished = raw_output()
    triton.gateway.stop()
    batch(triton)
    assert raw_output() == finished


def test_a_file_that_is_not_this_batchs_output_is_left_alone(triton, tmp_path):
    write(line("a", "1"))
    batch(triton)
    write(line("other", "1"))
    cases = {
        raw_output(): "line 1, the result for '1', answers a request that is not in this input",
        b"my notes": "line 1 is not a result",
        b'{"id": "vllm-1", "custom_id": "1", "response": null, "error": null}\n': "line 1 is not a result",
    }
    for content, message in cases.items():
        (tmp_path / "out.jsonl").write_bytes(content)
        with pytest.raises(StartError, match=message):
            batch(triton)
        assert raw_output() == content
    with pytest.raises(StartError, match="is the input"):
        batch(triton, "-o", "in.jsonl")
    assert triton.prompts == ["a"]


def test_a_restart_of_the_server_is_waited_for_and_a_long_outage_stops_the_batch(triton, monkeypatch):
    def restart():
        eventually(lambda: triton.open)
        triton.gateway.stop()
        triton.holds = False
        triton.gateway.start()

    write(line("hold"), line("a"))
    restarting = threading.Thread(target=restart)
    restarting.start()
    assert texts(batch(triton)) == answers(["hold", "a"])
    restarting.join()

    async def check(self):
        raise ApiError(503, "a stage is gone")

    monkeypatch.setattr(Backend, "check", check)
    monkeypatch.setattr(gateway_client, "OUTAGE_SECONDS", 0.1)
    write(line("hold"), line("a"), line("down"))
    with pytest.raises(StartError, match="has been down for 0.1 s: a stage is gone"):
        batch(triton)
    assert texts(output()) == answers(["hold", "a"])


def test_the_batch_does_not_wait_for_a_private_server_that_has_exited(triton):
    triton.gateway.stop()

    async def wait():
        client = gateway_client.GatewayClient(gateway_client.Gateway(triton.gateway.url, KEY, has_exited=lambda: True))
        try:
            await client.wait_until_healthy()
        finally:
            await client.close()

    with pytest.raises(StartError, match="the server has exited"):
        asyncio.run(wait())


def test_a_queue_that_stays_full_stops_the_batch(triton, monkeypatch):
    monkeypatch.setattr(runner, "OUTAGE_SECONDS", 0.1)
    triton.capacity = 0
    write(line("a"), line("b"))
    with pytest.raises(StartError, match="queue has been full"):
        batch(triton)
    assert output() == []


def test_files_go_in_as_data_urls_and_a_video_comes_out_whole(triton, tmp_path):
    image = {"image_url": f"data:image/png;base64,{base64.b64encode(IMAGE).decode()}"}
    write(
        line("edit", url="/v1/images/edits", images=[image, image], mask={"image_url": "bWFzaw=="}),
        line("video", url="/v1/videos", input_reference=image),
        line("refuse", url="/v1/videos"),
        line("path", url="/v1/images/edits", images=[{"image_url": "a.png"}]),
    )
    edit, video, refused, path = batch(triton)
    asked = dict(zip(triton.prompts, triton.asked, strict=True))
    assert (asked["edit"]["images"], asked["edit"]["mask"], asked["video"]["images"]) == ([IMAGE] * 2, b"mask", [IMAGE])
    assert base64.b64decode(edit["response"]["body"]["data"][0]["b64_json"]) == IMAGE
    assert base64.b64decode(video["response"]["body"]["data"][0]["b64_json"]) == VIDEO
    assert video["response"]["body"]["status"] == "completed"
    assert (refused["response"]["status_code"], refused["error"]["message"]) == (400, "prompt: is refused")
    assert path["error"]["param"] == "images.0.image_url"
    assert not list(tmp_path.glob("omni-videos/video_*"))


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--api-key=wrong"], "the API key is missing or wrong"),
        (["--url=grpc://localhost:8001"], "must be the gateway's address"),
        (["--model=other"], "a running server has its own model"),
        (["-o", "no/out.jsonl"], "No such file or directory"),
        (["-o", "."], "must be a regular file"),
    ],
)
def test_a_wrong_option_stops_the_batch_before_any_request(triton, more, message):
    write(line("a"))
    with pytest.raises(StartError, match=message):
        batch(triton, *more)
    assert not triton.prompts


@pytest.mark.parametrize(("content", "message"), [("", "has no requests"), (f"[{line('a')}]", "is a JSON array")])
def test_a_file_without_lines_of_requests_is_refused(triton, content, message):
    write(content)
    with pytest.raises(StartError, match=message):
        batch(triton)


def test_a_batch_in_which_nothing_succeeds_fails(triton):
    write(line("a", model="gpt-4o"))
    with pytest.raises(StartError, match="0 of 1 requests done"):
        batch(triton)
    assert output()[0]["error"]["code"] == "model_not_found"


def test_the_files_are_read_and_sorted_in_flat_memory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    count = 5000
    write(*(line(f"p{number}") for number in range(count)))
    tracemalloc.start()
    try:
        with closing(Index()) as index, closing(OutputFile(tmp_path / "out.jsonl", index, "")) as file:
            index.add_input(read_input(tmp_path / "in.jsonl"))
            for parity in (0, 1):
                for request in index.unfinished("/v1/completions"):
                    if request.line % 2 == parity:
                        file.append(request.line, request.digest, request.custom_id, None, None)
            file.rewrite()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 20 * count  # less than one Python object for each line
    assert [each["custom_id"] for each in output()] == [f"p{number}" for number in range(count)]
