"""Steps that are launched behind the one before. The scheduler and the worker are driven by hand."""

import itertools
from collections import deque

import numpy as np
import pytest

from omni_backend.config.chat import Message
from omni_backend.config.params import ImageParams, SpeechParams, TextParams
from omni_backend.config.query import Query
from omni_backend.engine.core import _with_adapter
from omni_backend.errors import RequestError
from omni_backend.kv.pool import PagePool
from omni_backend.messages import Add
from omni_backend.models.registry import open_pipeline
from omni_backend.runners.chunks import pack
from omni_backend.scheduler import Scheduler
from omni_backend.scheduler.request import Request
from omni_backend.worker.build import build_stage
from tests.cuda.on_gpu import on_gpu
from tests.cuda.scenarios import SCENARIOS
from tests.models.test_causal_lm import QWEN3_MOE
from tests.models.test_lora import OPTIONS, adapted
from tests.simulated_cuda.kernels import computing_with
from tests.simulated_cuda.quick_start import compute_nothing
from tests.simulated_cuda.state import record
from tests.support.local import greedy, local, tokens
from tests.support.text import PROMPTS, Reference, save_random_model

HEAVY = {"top_p": 0.9, "top_k": 20, "min_p": 0.01, "logprobs": 3, "min_tokens": 9}
HEAVY |= {"repetition_penalty": 1.2, "presence_penalty": 0.3, "frequency_penalty": 0.3}


def decode_step(pipeline, stage, queries, chunk=None):
    """What a decode step of these requests launches behind the one before. The host must wait once in it."""
    parts = build_stage(pipeline, stage)
    worker, scheduler = parts.worker, Scheduler(PagePool(parts.pages), parts.limits)
    tasks, steps = {}, deque()
    for number, query in enumerate(queries):
        job, tasks[str(number)] = worker.runner.prepare(Add(str(number), query, number))
        scheduler.accept(request := Request(str(number), 0, number))
        scheduler.enqueue(request, _with_adapter(job, Add("", query, 0)), 0)
        if chunk:
            scheduler.extend(request, tasks[str(number)].feed(chunk, True))

    def step():
        while len(steps) < 2:
            steps.append(scheduler.plan(0).scheduled)
            worker.submit([(each, tasks[each.request_id]) for each in steps[-1]])
        launched = steps[-1]
        for scheduled, result in zip(steps.popleft(), worker.collect(), strict=True):
            assert result.error is None
            scheduler.complete(scheduler.requests[scheduled.request_id], scheduled, result.token)
        return sum(each.seqs[0].pending for each in launched)

    assert any(step() == len(queries) for _ in range(8))
    step()
    record.launches.clear()
    record.waits.clear()
    assert step() == len(queries)
    assert len(record.waits) == 1
    assert "graph replay" in record.launches
    return list(record.launches)


def settings(requests):
    return ["devices=0", "dtype=float32", f"max_num_seqs={requests}", "kv_cache_memory_bytes=32MiB"]


@pytest.fixture
def launches_only(set_hardware):
    """The interpreter would take minutes for 256 requests. Without it every token is 0."""
    with computing_with(compute_nothing):
        yield


@pytest.mark.parametrize(("model", "options"), [("qwen3", {}), ("qwen3_moe", QWEN3_MOE)], ids=["dense", "experts"])
def test_a_decode_step_launches_as_much_for_256_requests_as_for_2_and_waits_once(
    tmp_path, vocabulary, launches_only, model, options
):
    folder = save_random_model(tmp_path / "base", model, vocabulary, **options)
    for name in OPTIONS:
        adapted(Reference(folder).model, tmp_path / name, r=2 + len(name), target_modules=["q_proj", "o_proj"])
    modules = [f"lora_modules.{name}={tmp_path / name}" for name in OPTIONS]
    pipeline = open_pipeline("text", str(folder), [*settings(256), "max_model_len=64", *modules])

    def mixed(count):
        choices = [HEAVY | {"temperature": 0.7, "lora": "wide"}, {"temperature": 0}]
        choices += [{"temperature": 0.3, "logprobs": 0, "lora": "narrow"}, HEAVY | {"top_k": 3, "temperature": 2}]
        asked = enumerate(itertools.islice(itertools.cycle(choices), count))
        return [
            Query(TextParams(max_tokens=40, ignore_eos=True, **each), seed, "A b" + " c" * (seed % 5))
            for seed, each in asked
        ]

    assert decode_step(pipeline, "ar", mixed(256)) == decode_step(pipeline, "ar", mixed(2))


@pytest.mark.parametrize("name", ["bagel", "hunyuan_image3", "sensenova"])
def test_a_step_of_thinking_launches_the_same_for_16_requests_as_for_4(tmp_path, vocabulary, launches_only, name):
    SCENARIOS[name].save(tmp_path, vocabulary)
    pipeline = open_pipeline("image", str(tmp_path), [*settings(16), "max_model_len=2048"])
    queries = [Query(ImageParams(think=True, max_tokens=40, temperature=0.7), seed, "a cat") for seed in range(16)]
    assert decode_step(pipeline, "ar", queries[:4]) == decode_step(pipeline, "ar", queries)


@pytest.mark.parametrize("stage", ["thinker", "talker"])
def test_a_step_of_qwen3_omni_launches_the_same_for_16_requests_as_for_4(qwen_folder, launches_only, stage):
    pipeline = open_pipeline("speech", str(qwen_folder), [*settings(16), "max_model_len=512"])
    queries = [Query(SpeechParams(ignore_eos=True), seed, messages=(Message("user", "a cat"),)) for seed in range(16)]
    text = {name: np.ones((size, 96), np.float32) for name, size in (("marks", 3), ("text", 30))}
    chunk = stage == "talker" and pack(dict, text)
    launches = decode_step(pipeline, stage, queries, chunk)
    assert launches == decode_step(pipeline, stage, queries[:4], chunk)
    assert launches.count("graph replay") == 1


@pytest.fixture(scope="module")
def folder(tmp_path_factory, vocabulary):
    return save_random_model(tmp_path_factory.mktemp("llama"), "llama", vocabulary)


@pytest.fixture
def behind(folder):
    with on_gpu(
        "text", folder, "kv_cache_memory_bytes=49152", "max_model_len=48", "max_num_seqs=8", "kernels=torch"
    ) as pipeline:
        yield pipeline


def test_stops_and_preemptions_that_meet_a_step_in_flight_change_no_answer(folder, behind):
    asks = [
        {"seed": seed, "max_tokens": 30, "stop": "eatsr"[seed % 5] + "i"} | (HEAVY if seed % 2 else {"logprobs": 0})
        for seed in range(12)
    ]
    answers = [behind.submit(PROMPTS[1], **ask) for ask in asks]
    answers = [each.last() for each in answers]
    assert {b"stop", b"length"} == {each["finish_reason"][0] for each in answers}
    assert behind.stages["ar"].totals["omni_preemptions_total"]
    with local("text", folder) as alone:
        assert [each["text_output"] for each in answers] == [
            alone.submit(PROMPTS[1], **ask).last()["text_output"] for ask in asks
        ]


def test_a_fault_in_a_step_that_is_launched_behind_ends_only_its_request(folder, behind):
    runner, met = behind.stages["ar"].parts.worker.runner, []
    launch = runner.launch

    def faulty(batch, cache, pending):
        if any(task.params.seed == 13 and each.seqs[0].start > 8 for each, task in batch):
            met.append(pending is not None)
            raise MemoryError
        return launch(batch, cache, pending)

    runner.launch = faulty
    asked = {seed: greedy(behind, PROMPTS[seed % 5], 30, seed=seed) for seed in (0, 13, 1)}
    with pytest.raises(RequestError):
        asked.pop(13).last()
    assert met[0] and {seed: tokens(each) for seed, each in asked.items()} == {
        seed: Reference(folder).greedy(PROMPTS[seed], 30) for seed in asked
    }
