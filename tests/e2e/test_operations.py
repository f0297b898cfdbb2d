"""Metrics, traces and logs."""

import json
import os
import re
import secrets
import signal
import urllib.request

import openai
import psutil
import pytest

from omni_backend import metrics
from tests.support.server import ROOT, eventually

ALL = {metric.name for metric in vars(metrics).values() if isinstance(metric, metrics.Metric)}


def names_in(text):
    return set(re.findall(r"\b(omni_(?!backend|client)\w+?)(?:_bucket|_sum|_count)?\b", text))


def test_the_server_the_manual_and_the_dashboard_have_every_metric(server, api):
    api.images.generate(prompt="a red square")
    panels = json.loads((ROOT / "deploy/grafana-dashboard.json").read_text())["panels"]
    assert names_in(" ".join(target["expr"] for panel in panels for target in panel["targets"])) == ALL
    assert names_in((ROOT / "docs/api.md").read_text()) == ALL
    eventually(
        lambda: names_in(urllib.request.urlopen(f"{server.addresses.url('metrics')}/metrics").read().decode()) == ALL
    )


@pytest.mark.parametrize(("model", "stages"), [("image", ["ar", "diffusion"]), ("speech", ["ar", "tts"])])
def test_one_trace_has_the_callers_span_tritons_and_each_stages(server, api, model, stages):
    callers = {secrets.token_hex(16): secrets.token_hex(8) for _ in range(6)}
    body = {"model": model, "messages": [{"role": "user", "content": "Hi"}]}
    body |= {"max_tokens": 1} if model == "speech" else {"extra_body": {"num_inference_steps": 1}}
    for trace, caller in callers.items():
        api.chat.completions.with_raw_response.create(**body, extra_headers={"traceparent": f"00-{trace}-{caller}-01"})
    ours, trace_of = {f"{model}_{stage}" for stage in stages}, server.collector.trace
    eventually(lambda: all(ours <= trace_of(trace).keys() for trace in callers), 20)
    # Triton 2.51 loses about one header in ten, and then has no spans of its own.
    tritons = {"InferRequest", f"{model}_stream"}
    trace = eventually(lambda: next((trace for trace in callers if tritons <= trace_of(trace).keys()), None), 20)
    spans = trace_of(trace)
    assert spans["InferRequest"][1] == callers[trace]
    assert {spans[name][1] for name in ours} <= {own for own, _ in spans.values()}


def test_the_log_has_each_requests_id_and_never_its_prompt(server, api):
    word = secrets.token_hex(4)
    answer = api.completions.create(model="text", prompt=word, max_tokens=1, extra_headers={"X-Request-Id": "mine-1"})
    with pytest.raises(openai.BadRequestError) as error:
        api.audio.speech.create(model="speech", input=word, voice=word)
    stats = server.client.text(word, max_tokens=1, request_id="a\nb").stats
    assert (answer.stats["id"], stats["id"]) == ("mine-1", "a?b")
    lines = ["request mine-1 completed after", f"request {error.value.request_id} rejected", "request a?b completed"]
    eventually(lambda: all(line in server.log for line in lines))
    assert word not in server.log


def test_a_gateway_that_dies_is_started_again(server, api):
    (gateway,) = (child for child in psutil.Process(server.process.pid).children() if "gateway" in child.cmdline())
    os.kill(gateway.pid, signal.SIGKILL)
    eventually(lambda: "restarting the gateway" in server.log)
    assert len(api.with_options(max_retries=8).models.list().data) == 3
