"""Metrics, traces and logs."""

import json
import os
import re
import secrets
import signal
import time
import urllib.request

import openai
import psutil
import pytest
import yaml

from omni_backend import metrics
from omni_backend.launch import cli
from omni_client import Client, OmniError
from tests.support.server import ROOT, eventually
from tests.support.text import words

ALL = {metric.name for metric in vars(metrics).values() if isinstance(metric, metrics.Metric)}
GATEWAYS = {"omni_http_requests_total"}


def names_in(text):
    return set(re.findall(r"\b(omni_(?!backend|client)\w+?)(?:_bucket|_sum|_count)?\b", text))


def test_the_server_the_manual_and_the_dashboard_have_every_metric(server, api):
    api.images.generate(prompt="a red square")
    api.completions.create(model="text", prompt="Once", max_tokens=3)
    panels = json.loads((ROOT / "deploy/grafana-dashboard.json").read_text())["panels"]
    assert names_in(" ".join(target["expr"] for panel in panels for target in panel["targets"])) == ALL | GATEWAYS
    assert names_in((ROOT / "docs/api.md").read_text()) == ALL | GATEWAYS
    assert names_in(urllib.request.urlopen(f"{server.gateway}/metrics").read().decode()) == GATEWAYS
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
    total = answer.stats["stages"]["ar"]["total_ms"]
    assert re.search(rf"mine-1 completed after .* \(ar: queue .*, compute .*, total {total:.1f} ms\)", server.log)


def test_tokens_are_counted(server):
    def counts():
        names = ("omni_prompt_tokens_total", "omni_generation_tokens_total", "omni_inter_token_seconds_count")
        return [server.metric(name, model="text") for name in names]

    server.client.text("Once", max_tokens=2, ignore_eos=True)
    time.sleep(0.5)
    before = counts()
    server.client.text(words(7), n=2, max_tokens=5, ignore_eos=True)
    eventually(lambda: [now - then for now, then in zip(counts(), before, strict=True)] == [7, 10, 8])


def test_a_stages_times_fit_into_its_total(server):
    for n in (1, 1, 2, 3):
        *_, last = server.client.stream("image", "a red square", n=n, num_previews=3)
        for times in last.stats["stages"].values():
            assert times["queue_ms"] + times["transfer_ms"] + times["compute_ms"] <= times["total_ms"] + 0.01


def test_what_one_public_model_has_admitted_counts_against_the_other_and_apart_from_bad_requests(server):
    def refusals():
        return [
            server.metric("omni_requests_total", model="image", outcome=name) for name in ("overloaded", "rejected")
        ]

    time.sleep(0.3)  # the counters lag
    overloaded, rejected = refusals()
    stream = server.client.stream("image", "a red square", n=16, num_inference_steps=1000)
    next(stream)
    # The refusal is the public model's, and not a stage's.
    with Client(server.grpc, retry=False) as client, pytest.raises(OmniError, match="the queue is full; try again"):
        client.image("a red square")
    stream.close()
    for _ in range(2):
        with pytest.raises(OmniError, match="height: must be"):
            server.client.image("a red square", height=1)
    eventually(lambda: refusals() == [overloaded + 1, rejected + 2])
    server.assert_nothing_leaks()


def test_three_pipelines_need_few_threads_and_tritons_processes_have_no_torch(server):
    processes = server.processes()
    assert processes["tritonserver"].num_threads() < 500
    holders = {name for name, each in processes.items() if any("libtorch" in file.path for file in each.memory_maps())}
    assert holders == {name for name in processes if name.endswith(" worker")}


def test_a_gateway_that_dies_is_started_again(server, api):
    (gateway,) = (child for child in psutil.Process(server.process.pid).children() if "gateway" in child.cmdline())
    os.kill(gateway.pid, signal.SIGKILL)
    eventually(lambda: "restarting the gateway" in server.log)
    assert len(api.with_options(max_retries=8).models.list().data) == 3


def test_the_manifest_starts_what_its_probes_ask(server):
    deployment, *_ = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    entry = json.loads(re.search(r"^ENTRYPOINT (.*)", (ROOT / "deploy/Dockerfile").read_text(), re.M)[1])
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    arguments = cli._parser().parse_args([*entry[1:], *container["args"]])
    addresses = cli._addresses(arguments)
    assert ports == {"openai": addresses.openai, "metrics": addresses.metrics}
    for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
        assert container[probe]["httpGet"]["port"] == "openai"
        eventually(lambda probe=probe: urllib.request.urlopen(server.gateway + container[probe]["httpGet"]["path"]))
