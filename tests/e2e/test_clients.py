"""Stock clients, unchanged. `make clients` runs them, and notes their requests, which CI then sends again."""

import json
import os
import subprocess

import pytest
import websockets.sync.client
from httpx2 import Client

from omni_backend.config.settings import DEFAULT_MODEL
from omni_backend.loading.checkpoint import Checkpoint
from tests.support.recording import recording_gateway
from tests.support.server import ROOT, Served

FOLDER = ROOT / "tests/clients"
CLIENTS = ["langchain", "litellm", "agents", "pipecat", "livekit", "lm_eval"]
QUIET = {
    **dict.fromkeys(("DO_NOT_TRACK", "OPENAI_AGENTS_DISABLE_TRACING", "HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE"), "1"),
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LANGSMITH_TRACING": "false",
    "OTEL_SDK_DISABLED": "true",
    "no_proxy": "*",
}


@pytest.fixture(scope="module")
def greedy_server(tmp_path_factory):
    """The clients set no temperature and no length, and a model as small as this rambles when it samples."""
    folder = tmp_path_factory.mktemp("greedy")
    for file in Checkpoint.locate(DEFAULT_MODEL).folder.iterdir():
        if file.name != "generation_config.json":
            (folder / file.name).symlink_to(file)
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0, "eos_token_id": 2}))
    for name in ("text", "speech"):
        (folder / f"{name}.yaml").write_text(f"version: 2\nname: {name}\nmodel: {folder}\nmax_model_len: 1024")
    with Served("image", folder / "text.yaml", folder / "speech.yaml", "--set=dtype=float32") as server:
        server.checkpoint = folder
        yield server


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", CLIENTS)
def test_a_stock_client_works(greedy_server, tmp_path, name):
    if not (python := ROOT / ".clients/bin/python").exists():
        pytest.skip("run make clients")
    with recording_gateway(greedy_server) as (url, requests), Client(timeout=60) as http:
        asked = {"input": "What is the capital of France?", "voice": "john", "response_format": "pcm"}
        (tmp_path / "question").write_bytes(http.post(f"{url}/v1/audio/speech", json=asked).content)
        requests.clear()
        own = {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": "unused", "QUESTION": str(tmp_path / "question")}
        own |= {"CHECKPOINT": str(greedy_server.checkpoint), "HF_DATASETS_CACHE": str(tmp_path)}
        done = subprocess.run(
            [python, FOLDER / f"use_{name}.py"], cwd=tmp_path, env=os.environ | QUIET | own, timeout=800
        )
    assert done.returncode == 0
    (FOLDER / f"{name}.jsonl").write_text("".join(json.dumps(request) + "\n" for request in requests))


@pytest.mark.long
def test_langchains_embeddings_work(embedding_server, tmp_path):
    if not (python := ROOT / ".clients/bin/python").exists():
        pytest.skip("run make clients")
    with pytest.MonkeyPatch.context() as patch, recording_gateway(embedding_server) as (url, requests):
        patch.setenv("TIKTOKEN_CACHE_DIR", str(embedding_server.tiktoken_cache))  # for the client and the gateway
        own = {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": "unused"}
        script = FOLDER / "use_langchain_embeddings.py"
        done = subprocess.run([python, script], cwd=tmp_path, env=os.environ | QUIET | own, timeout=200)
    assert done.returncode == 0
    (FOLDER / "langchain_embeddings.jsonl").write_text("".join(json.dumps(request) + "\n" for request in requests))


def replay_session(url, events):
    """Returns the types of the server's events."""
    types = set()
    with websockets.sync.client.connect(url, proxy=None) as line:
        last = {"type": "response.create", "response": {"instructions": "Say yes.", "max_output_tokens": 4}}
        for event in [*(each for each in events if each["type"] == "session.update"), last]:
            line.send(json.dumps(event))
        while (event := json.loads(line.recv(60)))["type"] != "response.done":
            assert event["type"] != "error", event
            types.add(event["type"])
    usage = event["response"]["usage"]
    assert usage["input_token_details"]["text_tokens"] and usage["output_token_details"]["text_tokens"]
    return types


@pytest.mark.parametrize("name", CLIENTS)
def test_what_a_stock_client_has_sent_is_taken(server, question, name):
    requests = list(map(json.loads, (FOLDER / f"{name}.jsonl").read_text().splitlines()))
    assert requests
    with Client(base_url=server.gateway, timeout=120, trust_env=False) as http:
        for request in requests:
            path, body = request["path"], request.get("json")
            if "events" in request:
                replay_session(server.gateway.replace("http", "ws") + path, request["events"])
                continue
            if body and (
                limit := {"/v1/chat/completions": "max_tokens", "/v1/responses": "max_output_tokens"}.get(path)
            ):
                body[limit] = 8 if request["status"] == 200 else 8000  # this server's max_model_len is longer
            if body:
                answer = http.post(path, json=body)
            elif request.get("form"):
                answer = http.post(path, data=dict(request["form"]), files={"file": question.audio_files[0]})
            else:
                answer = http.get(path)
            assert answer.status_code == request["status"], (request, answer.text)
            assert b'"type": "error"' not in answer.content and b"response.failed" not in answer.content
