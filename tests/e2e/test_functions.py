"""A pipeline of functions, which a plain Triton serves from an export whose original folder is gone."""

import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import tritonclient.grpc

from omni_client import OmniError
from tests.support.server import ROOT, Served, eventually, omni

PIPELINE = """
name: text
stages:
  plain: {function: first.Plain, model: some/name, devices: cpu}
  batched: {function: my_stages.batched}
  awaited: {function: my_stages.awaited}
  words: {function: my_stages.words}
"""
SOON = 30  # seconds, against a step_timeout of 300 and a request_timeout of 600


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    original = tmp_path_factory.mktemp("original")
    folder = tmp_path_factory.mktemp("functions")
    shutil.copy(ROOT / "tests/support/function_stages.py", original / "my_stages.py")
    shutil.copy(original / "my_stages.py", original / "first.py")
    (original / "pipeline.yaml").write_text(PIPELINE)
    exported = omni("export", original / "pipeline.yaml", "-o", folder / "repository")
    assert exported.returncode == 0, exported.stderr
    shutil.rmtree(original)
    flags = ["--model-repository", folder / "repository", "--model-control-mode=explicit", "--load-model=*"]
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("CALLS_LOG", str(folder / "calls"))
        served = Served(*flags, plain=True, name="text")
    with served:
        served.folder = folder
        yield served


@pytest.fixture
def pool():
    with ThreadPoolExecutor(32) as pool:
        yield pool


def ask(server, text, **parameters):
    """Returns the answer, or the error."""
    try:
        return server.client.text(text, **{"timeout": SOON} | parameters).text
    except OmniError as error:
        return error


def calls(server, stage, text=None):
    """Returns the worker's pid and the texts of each call that a stage has begun."""
    lines = [line.split("|") for line in Path(server.folder, "calls").read_text().splitlines()]
    return [(int(pid), texts) for name, pid, *texts in lines if name == stage and text in (None, *texts)]


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def start(server, text):
    """Sends a request with default settings, and returns a function that cancels it."""
    client = tritonclient.grpc.InferenceServerClient(server.grpc.removeprefix("grpc://"))
    tensor = tritonclient.grpc.InferInput("text_input", [1], "BYTES")
    tensor.set_data_from_numpy(np.array([text], dtype=object))
    call = client.async_infer("text", [tensor], callback=lambda result, error: None)

    def cancel():
        call.cancel()
        client.close()

    return cancel


def test_a_class_is_built_once_and_its_calls_do_not_overlap(server, pool):
    texts = [f"text {number}" for number in range(32)]
    assert list(pool.map(lambda text: ask(server, text), texts)) == texts
    assert [settings for _, settings in calls(server, "built")] == [["cpu", "some/name"]]
    assert ask(server, "ab", times=3) == "ababab"
    assert ask(server, "plain torch") == "False"
    assert server.metric("omni_stage_up") == 4


@pytest.mark.parametrize("stage", ["plain", "batched", "awaited"])
def test_a_function_that_raises_fails_only_its_own_request(server, pool, stage):
    texts = [f"{stage} {fault}" for fault in ("sleep 0.3", "refuse", "raise", "exit", "number", "fine", "good")]
    slow, refused, raised, exited, number, *others = pool.map(lambda text: ask(server, text), texts)
    assert [slow, *others] == [texts[0], *texts[-2:]]
    assert (refused.code, str(refused)) == ("INVALID_ARG", "not this one")
    assert (raised.code, exited.code, number.code) == ("INTERNAL",) * 3
    assert "KeyError" in str(raised) and "a secret" not in str(raised)
    assert f"stage {stage}: its output text must be of the type str, not int" in str(number)
    eventually(lambda: "a secret" in server.log)


def test_lists_get_several_requests_and_an_element_fails_only_its_own(server, pool):
    first = pool.submit(ask, server, "batched sleep 0.6")
    eventually(lambda: calls(server, "batched", "batched sleep 0.6"))
    answers = list(pool.map(lambda text: str(ask(server, text)), ["left", "element", "right"]))
    assert answers == ["left", "one of many", "right"] and first.result() == "batched sleep 0.6"
    [(_, batch)] = calls(server, "batched", "element")
    assert len(batch) > 1


def test_async_calls_overlap_and_a_cancel_reaches_them(server):
    texts = [f"awaited wait 1000 {number}" for number in range(3)]
    cancels = [start(server, text) for text in texts]
    eventually(lambda: all(calls(server, "awaited", text) for text in texts))
    assert ask(server, "passes") == "passes"
    for cancel in cancels:
        cancel()
    eventually(lambda: len(calls(server, "cancelled")) == 3)
    assert len({pid for pid, _ in calls(server, "awaited")}) == 1


def test_a_generator_streams_and_a_cancel_closes_it(server):
    events = server.client.stream("text", "words count 100000")
    assert next(events).text.startswith("0 ")
    events.close()
    eventually(lambda: calls(server, "closed", "words count 100000"))
    assert ask(server, "words count 3") == "0 1 2 "


def test_a_cancelled_request_that_is_queued_never_starts(server, pool):
    first = pool.submit(ask, server, "plain sleep 0.9")
    eventually(lambda: calls(server, "plain", "plain sleep 0.9"))
    assert ask(server, "too late", timeout=0.1).reason == "timeout"
    assert first.result() == "plain sleep 0.9" and ask(server, "next") == "next"
    assert not calls(server, "plain", "too late")


def test_killing_the_worker_loses_no_request(server, pool):
    events = server.client.stream("text", "words count 12")
    streamed = next(events).text
    others = [pool.submit(ask, server, f"behind {number}") for number in range(8)]
    [(pid, _)] = calls(server, "words", "words count 12")
    os.kill(pid, signal.SIGKILL)
    assert streamed + "".join(event.text for event in events) == "".join(f"{number} " for number in range(12))
    assert [other.result() for other in others] == [f"behind {number}" for number in range(8)]
    eventually(lambda: server.metric("omni_stage_restarts_total", stage="words") == 1)


def test_a_generator_that_runs_again_keeps_no_piece_of_its_first_attempt(server):
    assert ask(server, "words once") == ""
    assert len(calls(server, "words", "words once")) == 2


@pytest.mark.parametrize(
    "stage", ["batched", *(pytest.param(stage, marks=pytest.mark.long) for stage in ("plain", "awaited"))]
)
def test_a_function_that_crashes_fails_only_its_own_request(server, pool, stage):
    texts = [f"{stage} sleep 0.2", f"{stage} crash", *(f"beside {number}" for number in range(6))]
    answers = list(pool.map(lambda text: ask(server, text), texts))
    crashed = answers.pop(1)
    assert answers == [texts[0], *texts[2:]]
    assert crashed.code == "INTERNAL" and f"stage {stage} died 3 times" in str(crashed)


def test_functions_that_hang_hold_up_no_other_request_and_leave_nothing(server, pool):
    hangs = ["plain hang", "plain hold", "batched hang", "awaited hold"]
    cancels = [start(server, text) for text in hangs]
    texts = [f"beside {number}" for number in range(8)]
    assert list(pool.map(lambda text: ask(server, text), texts)) == texts
    eventually(lambda: all(calls(server, text.split()[0], text) for text in hangs), SOON)
    assert list(pool.map(lambda text: ask(server, text), texts)) == texts

    hung = [pid for text in hangs for pid, _ in calls(server, text.split()[0], text)]
    assert any(map(is_running, hung))
    for cancel in cancels:
        cancel()
    children = [int(texts[0]) for _, texts in calls(server, "child")]
    eventually(lambda: not any(map(is_running, hung + children)), SOON)
    eventually(lambda: not server.metric("omni_requests"))


def test_an_async_function_that_hangs_in_a_thread_leaves_nothing(server):
    assert ask(server, "awaited thread", timeout=1).reason == "timeout"
    [(pid, _)] = calls(server, "awaited", "awaited thread")
    eventually(lambda: not is_running(pid), SOON)
    assert ask(server, "next") == "next"


@pytest.mark.long
def test_a_frozen_worker_loses_no_request(server):
    assert ask(server, "before freezing") == "before freezing"
    [(pid, _)] = calls(server, "plain", "before freezing")
    os.kill(pid, signal.SIGSTOP)
    assert ask(server, "frozen") == "frozen"


@pytest.mark.long
def test_an_endless_generator_fails_only_its_own_request(server, pool):
    endless = pool.submit(ask, server, "words endless", timeout=120)
    eventually(lambda: calls(server, "words", "words endless"))
    assert ask(server, "beside") == "beside"
    assert "more than 100000 pieces" in str(endless.result())


def test_a_reload_takes_an_edited_module_and_refuses_another_signature(server, pool):
    module = server.folder / "repository/text/1/functions/first.py"
    source = module.read_text()

    def reload(edited):
        module.write_text(edited)
        with tritonclient.grpc.InferenceServerClient(server.grpc.removeprefix("grpc://")) as client:
            client.load_model("text")

    with pytest.raises(Exception, match=r"signature of first\.Plain has changed: its parameters"):
        reload(source.replace("times: int", "times: float"))
    assert ask(server, "old") == "old"

    loaded = pool.submit(reload, source.replace("self.answer * times", "self.answer.upper()"))
    while not loaded.done():
        assert ask(server, "during") in ("during", "DURING")
        time.sleep(0.1)
    loaded.result()
    eventually(lambda: ask(server, "new") == "NEW")
    assert "reloading text_words" not in server.log
