"""The talker's graphs. Its scheduler and its worker are driven by hand, so that each step's requests are known."""

from collections import deque
from unittest import mock

import numpy as np
import pytest
import torch

from omni_backend.config.chat import Message
from omni_backend.config.params import SpeechParams
from omni_backend.config.query import Query
from omni_backend.kv.pool import PagePool
from omni_backend.messages import Add
from omni_backend.models.qwen3_omni import talker
from omni_backend.models.registry import open_pipeline
from omni_backend.runners.chunks import pack, unpack_arrays
from omni_backend.runners.talker import graphs
from omni_backend.runners.talker.sampling import TalkerSampling
from omni_backend.scheduler import Scheduler
from omni_backend.scheduler.request import Request
from omni_backend.worker.build import build_stage
from tests.simulated_cuda.kernels import computing_with
from tests.simulated_cuda.quick_start import compute_nothing
from tests.simulated_cuda.state import record

FRAMES = 5
THINKER_WIDTH = 96
SETTINGS = ["dtype=float32", "max_num_seqs=3", "max_model_len=128", "block_size=4", "kv_cache_memory_bytes=1MiB"]


def thinker_chunk(seed, prompt_tokens):
    rng = np.random.default_rng(seed)
    sizes = {"prompt": prompt_tokens, "marks": 3, "text": 6}
    arrays = {name: rng.standard_normal((size, THINKER_WIDTH), np.float32) for name, size in sizes.items()}
    arrays["media"] = np.arange(prompt_tokens) % 2 == 1
    arrays["positions"] = np.tile(np.arange(prompt_tokens), (3, 1))
    arrays["keys"] = -rng.integers(1, 1 << 60, prompt_tokens)
    return pack(dict, arrays)


class Driver:
    def __init__(self, folder, *settings, pages=None):
        self.parts = build_stage(open_pipeline("speech", str(folder), [*SETTINGS, *settings]), "talker")
        self.scheduler = Scheduler(PagePool(pages or self.parts.pages), self.parts.limits)
        self.tasks = {}
        self.codes = {}
        self.steps = deque()
        self.overlapped = 0
        self.preempted = 0

    def add(self, seed, prompt_tokens, played=(), **fields):
        params = SpeechParams(max_audio_tokens=FRAMES, **fields)
        add = Add(str(seed), Query(params, seed, messages=(Message("user", "a"),)), seed, spoken=played)
        job, task = self.parts.worker.runner.prepare(add)
        self.scheduler.accept(request := Request(add.id, 0, seed))
        self.scheduler.enqueue(request, job, 0)
        self.scheduler.extend(request, task.feed(thinker_chunk(seed, prompt_tokens), True))
        self.tasks[add.id] = task
        self.codes[seed] = []

    def step(self, in_flight=2):
        """Collects one step, with the next one planned behind it. Returns False once there is none."""
        worker = self.parts.worker
        while len(self.steps) < in_flight:
            plan = self.scheduler.plan(0)
            self.preempted += len(plan.preempted)
            if not plan.scheduled:
                break
            self.overlapped += sum(each.seqs[0].pending for each in plan.scheduled)
            self.steps.append(plan.scheduled)
            worker.submit([(each, self.tasks[each.request_id]) for each in plan.scheduled])
        if not self.steps:
            return False
        for scheduled, result in zip(self.steps.popleft(), worker.collect(), strict=True):
            assert result.error is None
            request = self.scheduler.requests[scheduled.request_id]
            self.scheduler.complete(request, scheduled, result.token)
            for chunk in result.chunks:
                self.codes[int(request.id)] += unpack_arrays(chunk)["codes"].tolist()
            if result.done and request.in_flight:
                self.scheduler.drain(request, 0)
            elif result.done:
                self.scheduler.finish(request)
        return True

    def finish(self):
        while self.step():
            pass
        return self.codes


# Each has a seed, its prompt's length, and its parameters.
REQUESTS = [(1, 2, {}), (2, 7, {"temperature": 0}), (3, 4, {"voice_temperature": 0.5})]


@pytest.fixture(scope="module", autouse=True)
def strong_penalty():
    """With the model's own penalty, the result would seldom show whether a pending frame's code was counted."""
    with mock.patch.object(talker, "TalkerSampling", lambda **own: TalkerSampling(**own | {"repetition_penalty": 0.3})):
        yield


@pytest.fixture(scope="module")
def expected(qwen_folder, strong_penalty):
    """Returns each request's codes when it runs alone, in plain torch on the CPU."""
    driver = Driver(qwen_folder, "devices=cpu", "kernels=torch")
    for seed, prompt_tokens, fields in REQUESTS:
        driver.add(seed, prompt_tokens, **fields)
        driver.finish()
    assert [len(frames) for frames in driver.codes.values()] == [FRAMES] * len(REQUESTS)
    return driver.codes


@pytest.mark.parametrize(
    ("settings", "pages", "longest_prompt"),
    [
        pytest.param(["max_num_batched_tokens=16"], 8, 256, id="chunked and preempted"),
        pytest.param([], None, 4, id="prompts without a graph"),
        pytest.param(["cpu_offload=true"], None, 256, id="offloaded", marks=pytest.mark.long),
    ],
)
def test_requests_that_join_overlapping_steps_get_the_codes_that_they_get_alone(
    qwen_folder, expected, monkeypatch, settings, pages, longest_prompt
):
    monkeypatch.setattr(graphs, "MAX_PROMPT_TOKENS", longest_prompt)
    driver = Driver(qwen_folder, "devices=0", *settings, pages=pages)
    driver.parts.worker.cache.tensor.fill_(torch.nan)
    for seed, prompt_tokens, fields in REQUESTS:
        driver.add(seed, prompt_tokens, **fields)
        driver.step()
    assert driver.finish() == expected
    assert driver.overlapped
    assert bool(driver.preempted) == bool(pages)


def test_after_a_restart_the_audio_goes_on_from_the_frames_that_were_played(qwen_folder, expected):
    played = [np.array(expected[3][:2]).tobytes()]  # not those that this request would sample
    found = []
    for devices in ("cpu", "0"):
        driver = Driver(qwen_folder, f"devices={devices}", "max_num_batched_tokens=16")
        driver.add(1, 2, played)
        found.append(driver.finish()[1])
    assert found[0] == found[1]
    assert found[0][:2] == expected[3][:2]
    assert found[0][2:] != expected[1][2:]


@pytest.mark.simulated
def test_a_step_with_a_prompt_or_without_is_two_uploads_one_graph_one_download_and_one_wait(qwen_folder):
    driver = Driver(qwen_folder, "devices=0")
    with computing_with(compute_nothing):
        for seed in range(4):
            if seed < 3:
                driver.add(seed, prompt_tokens=20)
            record.clear()
            driver.step(in_flight=1)
            assert record.launches == ["copy", "copy", "graph replay", "copy"]
            assert len(record.waits) == 1


@pytest.mark.simulated
def test_a_large_batch_has_a_graph_with_more_tokens_than_requests(qwen_folder, monkeypatch):
    monkeypatch.setattr(graphs, "MAX_PROMPT_TOKENS", 16)
    with computing_with(compute_nothing):
        driver = Driver(qwen_folder, "devices=0", "max_num_seqs=16")
        driver.add(0, prompt_tokens=10)
        assert len(driver.tasks["0"].text.prompt) > 16
        record.clear()
        driver.step(in_flight=1)
    assert record.launches == ["copy", "copy", "graph replay", "copy"]


def test_on_a_cpu_each_pass_of_the_predictor_replays_a_graph(qwen_folder, expected):
    driver = Driver(qwen_folder, "devices=cpu", "kernels=native")
    assert all(each.graph for each in driver.parts.worker.runner._sampler.predictor.passes)
    for seed, prompt_tokens, fields in REQUESTS:  # the number of frames in a step goes up, and down again
        driver.add(seed, prompt_tokens, **fields)
        driver.step()
    assert driver.finish() == expected
