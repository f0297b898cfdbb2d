"""`Omni`, `map` and the clients' wait for a full queue, on one small server that is started as a notebook would."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, contextmanager
from itertools import count, islice

import psutil
import pytest

from omni_backend import Omni
from omni_backend.bench.serving import read_samples
from omni_backend.host.network import allow_many_connections, direct_opener
from omni_client import AsyncClient, Client, OmniError
from tests.support.server import ROOT, eventually

CAPACITY = 16
ENDLESS = {"max_tokens": 30_000, "ignore_eos": True}
SHORT = {"max_tokens": 2, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory, small_vocabulary):
    from tests.support.text import save_random_model

    return save_random_model(tmp_path_factory.mktemp("llama"), "llama", small_vocabulary, max_position_embeddings=32768)


@pytest.fixture(scope="module")
def omni(tmp_path_factory, model):
    """It is started in a running event loop, by a thread that then ends."""
    file = tmp_path_factory.mktemp("pipeline") / "writer.yaml"
    file.write_text("name: writer\nkind: text\nmax_queue_size: 8")

    async def start():
        return Omni(file, model=model, gateway=True, max_num_seqs=8, default_sampling_params={"temperature": 0})

    with ThreadPoolExecutor(1) as pool:
        omni = pool.submit(asyncio.run, start()).result()
    yield omni
    omni.close()
    omni.close()


def url_of(omni, protocol):
    return omni._server.addresses.url(protocol)


def metric(omni, name, **labels):
    time.sleep(0.3)  # the metrics lag
    samples = read_samples(f"{url_of(omni, 'metrics')}/metrics", name)
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def refusals(omni):
    return metric(omni, "omni_requests_total", outcome="overloaded")


def prompt_of(number):
    """Its number of tokens tells a result's prompt."""
    return "<|im_start|>" * (1 + number % 97)


def assert_in_order(results, total):
    assert [result.num_input_tokens for result in results] == [1 + number % 97 for number in range(total)]


@contextmanager
def full_queue(omni, until_refusal=False):
    """Another client fills the server, until the block ends or until shortly after a request is refused."""

    def make_room():
        eventually(lambda: refusals(omni) > before)
        stream.close()

    before = refusals(omni)
    with Client(omni.url, api_key=omni.api_key) as other, ThreadPoolExecutor(1) as pool:
        stream = other.stream("writer", "Once", n=CAPACITY, max_tokens=4000, ignore_eos=True)
        next(stream)
        room = pool.submit(make_room) if until_refusal else None
        yield
        if room:
            room.result()
    eventually(lambda: not metric(omni, "omni_requests"))


def test_the_server_has_the_files_and_the_keywords_settings_and_is_private(omni):
    assert omni.text(describe=True).stats["capacity"] == CAPACITY
    assert omni.text("Once").text == "".join(event.text for event in omni.stream("text", "Once")) != ""
    with Client(omni.url) as stranger, pytest.raises(OmniError) as refusal:
        stranger.text("Once", model="writer")
    assert refusal.value.code == "UNAUTHENTICATED"
    processes = psutil.Process(omni._server.process.pid).children(recursive=True)
    listening = [each for process in processes for each in process.net_connections() if each.status == "LISTEN"]
    assert {each.laddr.ip.removeprefix("::ffff:") for each in listening} == {"127.0.0.1"}


@pytest.mark.parametrize("protocol", ["grpc", pytest.param("http", marks=pytest.mark.long)])
def test_a_thousand_concurrent_calls_lose_none_and_cause_no_storm(omni, protocol):
    async def call(client, number):
        if number % 10:
            return await client.text(prompt_of(number), model="writer", **SHORT)
        return [event async for event in client.stream("writer", prompt_of(number), **SHORT)][-1]

    async def call_all():
        async with AsyncClient(url_of(omni, protocol), api_key=omni.api_key) as client:
            return await asyncio.gather(*(call(client, number) for number in range(1000)))

    allow_many_connections()
    before = refusals(omni)
    assert_in_order(asyncio.run(call_all()), 1000)
    assert 0 < refusals(omni) - before < 1500  # the first attempts, which all go at once, and few others


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_threads_and_streams_wait_for_another_clients_requests_to_end(omni, protocol):
    def call(number):
        if number % 2:
            return client.text(prompt_of(number), model="writer", **SHORT)
        return list(client.stream("writer", prompt_of(number), **SHORT))[-1]

    before = refusals(omni)
    client = Client(url_of(omni, protocol), api_key=omni.api_key)
    with client, full_queue(omni, until_refusal=True), ThreadPoolExecutor(64) as pool:
        assert_in_order(pool.map(call, range(64)), 64)
    assert 0 < refusals(omni) - before < 2 * 64


def test_the_wait_ends_with_the_timeout_and_the_gateway_does_not_wait(omni):
    with full_queue(omni):
        started = time.monotonic()
        with pytest.raises(OmniError, match=r"no room within the timeout of 0.3 s") as error:
            omni.text("Once", timeout=0.3)
        assert error.value.reason == "queue_full" and time.monotonic() - started >= 0.3
        with pytest.raises(OmniError, match="try again later"):  # which the client cannot do for a lone segment
            next(omni.stream("writer", "Once", session_id="mine"))

        body = json.dumps({"model": "writer", "prompt": "Once"}).encode()
        headers = {"Authorization": f"Bearer {omni.api_key}", "Content-Type": "application/json"}
        with pytest.raises(urllib.error.HTTPError, match="429"):
            direct_opener().open(urllib.request.Request(f"{omni.base_url}/completions", body, headers), timeout=10)


def test_the_wait_counts_against_the_requests_timeout(omni):
    with full_queue(omni, until_refusal=True), pytest.raises(OmniError, match=r"\b[01]\.\d+ s") as error:
        omni.text("Once", timeout=2, **ENDLESS)
    assert error.value.reason == "timeout"


def test_a_turn_that_meets_a_full_queue_is_answered_with_all_its_segments(omni):
    def last_event():
        with omni.conversation(**SHORT) as talk:
            talk.send("What is the capital ", end=False)
            talk.send("of France?")
            return list(talk.answer())[-1]

    expected = last_event()
    with full_queue(omni, until_refusal=True):
        found = last_event()
    assert (found.num_input_tokens, found.stats["turn"]) == (expected.num_input_tokens, 1)


@pytest.mark.parametrize(
    ("protocol", "total"), [("grpc", 300), ("http", 100), pytest.param("grpc", 10_000, marks=pytest.mark.long)]
)
def test_map_gives_every_result_in_order_and_is_never_refused(omni, protocol, total):
    before = refusals(omni)
    with Client(url_of(omni, protocol), api_key=omni.api_key) as client:
        assert_in_order(client.map("writer", map(prompt_of, range(total)), **SHORT), total)
    assert refusals(omni) == before


def test_a_bad_item_fails_alone(omni):
    items = ["Once", {"prompt": "Once", "max_tokens": -1}, {"prompt": "Once", "images": ["no-such.png"]}, "Once"]
    first, refused, unreadable, last = omni.map("text", items)
    assert first.text == last.text == omni.text("Once").text
    assert refused.error.field == "max_tokens"
    assert "no-such.png" in str(unreadable.error)


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_leaving_a_map_early_cancels_the_running_requests(omni, kind):
    items = ({"prompt": "Once", **(SHORT if number < 2 else ENDLESS)} for number in count())

    async def take_two():
        async with (
            AsyncClient(omni.url, api_key=omni.api_key) as client,
            aclosing(client.map("text", items, model="writer")) as results,
        ):
            for _ in range(2):
                await anext(results)
            await results.aclose()
            eventually(lambda: not metric(omni, "omni_requests"))  # while the client is still open

    before = metric(omni, "omni_requests_total", outcome="aborted")
    if kind == "async":
        asyncio.run(take_two())
    else:
        assert len(list(islice(omni.map("text", items), 2))) == 2
    eventually(lambda: not metric(omni, "omni_requests"))
    assert metric(omni, "omni_requests_total", outcome="aborted") >= before + CAPACITY // 2


def test_closing_a_client_ends_its_maps(omni):
    with Client(omni.url, api_key=omni.api_key) as client:
        results = client.map("writer", [{"prompt": "Once", **SHORT}, *["Once"] * 4], **ENDLESS)
        next(results)
    eventually(lambda: not metric(omni, "omni_requests"), 5)
    with pytest.raises(ValueError, match="the client is closed"):
        next(results)


def test_a_script_that_ends_during_a_map_does_not_wait_for_its_requests(omni):
    code = f"""
from omni_client import Client
client = Client({omni.url!r}, api_key={omni.api_key!r})
results = client.map("writer", [dict(prompt="Once", max_tokens=2), *["Once"] * 8], **{ENDLESS})
next(results)
"""
    before = metric(omni, "omni_requests_total", outcome="completed")
    subprocess.run([sys.executable, "-c", code], check=True, timeout=30)
    eventually(lambda: not metric(omni, "omni_requests"))
    assert metric(omni, "omni_requests_total", outcome="completed") == before + 1


@pytest.mark.long
def test_a_map_loses_nothing_when_triton_is_killed(omni):
    def prompts():
        for number in range(200):
            if number == 100:
                children = psutil.Process(omni._server.process.pid).children()
                (triton,) = [child for child in children if child.name() == "tritonserver"]
                os.kill(triton.pid, signal.SIGKILL)
            yield prompt_of(number)

    assert_in_order(omni.map("text", prompts(), **SHORT), 200)


def test_the_example_of_an_offline_batch_answers_every_line(tmp_path, model):
    questions = ["Why is the sky blue?", "Was ist größer?", "word " * 40_000, "What is a KV cache?"]
    (tmp_path / "in.txt").write_text("\r\n".join(questions) + "\r\n\r\n", encoding="utf-8-sig")
    command = [sys.executable, ROOT / "examples/offline_batch.py", "in.txt", "out.jsonl", f"--model={model}"]
    subprocess.run([*command, "--max-tokens=4"], cwd=tmp_path, check=True, timeout=120)
    lines = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text(encoding="utf-8").splitlines()]
    assert [line["question"] for line in lines] == [question.strip() for question in questions]
    assert [bool(line.get("answer")) for line in lines] == [True, True, False, True]
    assert "max_model_len" in lines[2]["error"]
