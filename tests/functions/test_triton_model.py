"""Tests how calls to another Triton model are limited and retried. A script stands for the model."""

import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from omni_backend.config.values import Tensor, Text
from omni_backend.errors import Code, RequestError, StartError, cancelled
from omni_backend.functions import triton_model
from omni_backend.functions.triton_endpoint import Endpoint, ModelError
from omni_backend.messages import Add
from omni_backend.models.registry import open_pipeline
from tests.support.server import eventually

PIPELINE = """
name: ours
stages:
  call:
    triton_model: theirs
    signature: {inputs: {X: "BYTES[1]"}, outputs: {Y: "BYTES[1]"}}
    inputs: {X: request.text}
    max_num_seqs: 4
outputs: {text_output: call.Y}
"""
DEAD = ModelError(500, "Stub process 'theirs_0_0' is not healthy.")
UNLOADED = ModelError(404, "Request for unknown model: 'theirs' has no available versions")
BUSY = ModelError(503, "Exceeds maximum queue size")


class Model:
    """Raises its `errors` in turn, and then echoes. It answers nothing while `running` is clear."""

    def __init__(self):
        self.errors = []
        self.calls = []
        self.running = threading.Event()
        self.running.set()

    def infer(self, inputs, outputs, wanted):
        self.calls.append(inputs["X"].elements[0].decode())
        while not self.running.wait(0.005):
            if not wanted():
                raise cancelled()
        if self.errors:
            raise self.errors.pop(0)
        return {"Y": Tensor("BYTES", (1,), elements=inputs["X"].elements)}


@pytest.fixture
def model(monkeypatch):
    model = Model()
    monkeypatch.setattr(triton_model, "Endpoint", lambda *_: model)
    monkeypatch.setattr(triton_model, "RESTART_SECONDS", 0)
    return model


@pytest.fixture
def call(model, tmp_path):
    (tmp_path / "ours.yaml").write_text(PIPELINE)
    caller = triton_model.TritonModelCaller(open_pipeline(str(tmp_path / "ours.yaml")), "call", server_pid=0)

    def call(text, seconds=10):
        deadline = time.monotonic() + seconds
        add = Add("id", None, 0.0, inputs={"X": Text(text)})
        return caller.call(add, lambda: time.monotonic() < deadline).values["Y"].text

    return call


def test_a_request_waits_for_a_model_that_is_dead_unloaded_or_busy(model, call):
    model.errors = [DEAD, UNLOADED, DEAD, BUSY]
    assert call("a") == "a"


def test_a_request_that_may_be_killing_the_model_is_sent_only_three_times(model, call):
    model.errors = [DEAD] * 5
    with pytest.raises(RequestError, match="the process of the model theirs has died") as caught:
        call("a")
    assert (caught.value.code, len(model.calls)) == (Code.UNAVAILABLE, 3)


def test_the_wait_for_a_model_ends_with_its_limit_or_with_the_request(model, call, monkeypatch):
    model.errors = [UNLOADED] * 100
    with pytest.raises(RequestError, match="cancelled"):
        call("a", seconds=0.1)
    monkeypatch.setattr(triton_model, "WAIT_SECONDS", 0.1)
    with pytest.raises(RequestError, match="the model theirs has not been loaded"):
        call("a")


def test_a_models_own_not_found_is_not_retried(model, call):
    model.errors = [ModelError(404, "no such document")]
    with pytest.raises(RequestError, match="the model theirs failed"):
        call("a")


def test_a_model_that_hangs_gets_only_single_calls_until_it_answers(model, call):
    model.running.clear()
    for _ in range(9):
        with pytest.raises(RequestError, match="cancelled"):
            call("lost", seconds=0.02)
    assert len(model.calls) == 4 + 1
    model.running.set()
    assert call("probe") == "probe"
    assert [call("next", seconds=0.5) for _ in range(5)] == ["next"] * 5


def test_large_calls_wait_their_turn_and_one_above_the_limit_goes_alone(model, call, monkeypatch):
    monkeypatch.setattr(triton_model, "MAX_BYTES_IN_FLIGHT", 10)
    model.running.clear()
    texts = ["four", "five!", "more than the limit", "a"]
    with ThreadPoolExecutor(4) as pool:
        requests = []
        for text in texts:
            requests.append(pool.submit(call, text))
            time.sleep(0.1)
        eventually(lambda: len(model.calls) >= 2)
        assert sorted(model.calls) == ["five!", "four"]
        model.running.set()
        assert [each.result() for each in requests] == texts


def test_a_triton_without_http_is_refused_at_start():
    command = [sys.executable, "-c", "print(flush=True); input()", "--allow-http", "False"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        server.stdout.readline()
        with pytest.raises(StartError, match="theirs is called through Triton's HTTP port"):
            Endpoint(server.pid, "theirs")
        server.communicate(b"\n")


def test_no_call_goes_to_a_port_that_the_server_itself_does_not_have(monkeypatch):
    monkeypatch.setattr("http.client.HTTPConnection", lambda *_, **__: pytest.fail("a connection was made"))
    with pytest.raises(RequestError, match="does not listen on the HTTP port 8000"):
        Endpoint(os.getpid(), "theirs").infer({}, [], lambda: True)
