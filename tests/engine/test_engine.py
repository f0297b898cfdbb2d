"""Real engines and models, without Triton."""

import json
import threading

import pytest
import torch

from omni_backend.config.pipeline_file import load_pipeline
from omni_backend.engine import mailbox
from omni_backend.errors import Code, RequestError, StartError
from omni_backend.messages import Add, Commands, Poll
from omni_backend.scheduler import Scheduler
from omni_backend.worker import profiler
from omni_backend.worker.build import build_stage
from tests.support.local import assert_nothing_leaks, greedy, local, picture, tokens
from tests.support.pictures import largest_error
from tests.support.server import eventually
from tests.support.text import PROMPTS, Reference, save_random_model

PAGE = 2 * 2 * 16 * 2 * 16 * 4  # layers, keys and values, slots, heads, channels, bytes


class NewestFirst(Scheduler):
    def order(self, request):
        return (-request.arrival,)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("llama"), "llama")


def build(folder, *settings, kind="text", stage="ar"):
    return build_stage(load_pipeline(kind, folder and str(folder), ["dtype=float32", "devices=cpu", *settings]), stage)


def test_the_pool_is_sized_from_its_setting(folder):
    assert build(folder, f"kv_cache_memory_bytes={40 * PAGE + 1}").pages == 40


def test_only_a_stage_that_uses_all_the_cores_takes_turns_on_them(folder):
    assert build(folder).identity.cpu
    assert not build(folder, "cpu_threads=1").identity.cpu
    assert not build(folder, "num_replicas=2").identity.cpu


def test_a_pool_too_small_for_one_request_says_what_would_do(folder):
    with pytest.raises(StartError, match=f"raise it to {32 * PAGE}, or lower max_model_len to 160"):
        build(folder, f"kv_cache_memory_bytes={10 * PAGE}")
    assert build(folder, f"kv_cache_memory_bytes={10 * PAGE}", "max_model_len=160").pages == 10


def test_with_neither_set_the_length_follows_the_default_pool(tmp_path):
    save_random_model(tmp_path, "llama", max_position_embeddings=1 << 23)
    assert build(tmp_path).limits.max_model_len == (1 << 30) // PAGE * 16
    with pytest.raises(StartError, match="cannot hold one request of 8388608 tokens"):
        build(tmp_path, "max_model_len=auto")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("devices=99", "devices: there is no GPU 99"),
        ("gpu_memory_utilization=0.5", "gpu_memory_utilization: has no effect on a CPU"),
        ("quantization=fp8", "quantization: fp8 needs bfloat16 and a GPU"),
        ("profiler=/dev/null/traces", "profiler: .*Not a directory"),
        ("profiler=true", "profiler: must be the absolute path of a folder"),
        ("kv_cache_memory_bytes=1e17", "kv_cache_memory_bytes: cannot allocate"),
        ("scheduler_cls=no.such.Class", "scheduler_cls: cannot import"),
        ("scheduler_cls=pathlib.Path", "scheduler_cls: pathlib.Path is not a subclass"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(folder, setting, message):
    with pytest.raises(StartError, match=message):
        local("text", folder, setting)


def test_settings_reach_the_scheduler(folder):
    settings = f"scheduler_cls={__name__}.NewestFirst", "admission_wait_ms=250", "step_execution=false"
    with local("text", folder, *settings) as pipeline:
        scheduler = pipeline.stages["ar"].engine.core.scheduler
    assert isinstance(scheduler, NewestFirst)
    assert (scheduler.limits.admission_wait, scheduler.limits.step_execution) == (0.25, False)


def test_a_step_is_one_pass_and_a_fault_in_it_ends_only_the_request_that_caused_it(folder):
    reference = Reference(folder)
    with local("text", folder, "admission_wait_ms=60000", "max_num_seqs=5") as pipeline:
        runner = pipeline.stages["ar"].parts.worker.runner
        forward = runner.forward
        sizes = []

        def fragile(batch, cache):
            sizes.append(len(batch))
            if any(task.stream[0] == 2 and len(task.written) == 3 for _, task in batch):
                raise ValueError("a user's secret words")
            return forward(batch, cache)

        runner.forward = fragile
        asked = [greedy(pipeline, prompt, 8, seed=seed) for seed, prompt in enumerate(PROMPTS[:5])]
        with pytest.raises(RequestError, match="the model failed with ValueError; the") as error:
            asked.pop(2).last()
        assert error.value.code is Code.INTERNAL
        assert list(map(tokens, asked)) == [reference.greedy(PROMPTS[i], 8) for i in (0, 1, 3, 4)]
        assert sizes[:4] == [5] * 4
        assert_nothing_leaks(pipeline)


def test_a_nan_in_one_drawing_is_its_own_error():
    with local("image", None, "admission_wait_ms=300") as pipeline:
        runner = pipeline.stages["diffusion"].parts.worker.runner
        prepare = runner.prepare

        def poisoned(add):
            job, task = prepare(add)
            task.latents *= torch.nan if add.query.seed == 13 else 1
            return job, task

        runner.prepare = poisoned
        bad, good = (pipeline.submit("a red square", seed=seed) for seed in (13, 1))
        with pytest.raises(RequestError, match="the image is not finite"):
            bad.last()
        assert largest_error(picture(good), picture(pipeline.submit("a red square", seed=1))) <= 1


@pytest.mark.parametrize("kind", ["text", "text-split"])
def test_after_an_abort_no_further_step_runs(folder, kind):
    with local(kind, folder) as pipeline:
        stage = list(pipeline.stages.values())[-1]
        runner = stage.parts.worker.runner
        steps = []
        go_on = threading.Event()
        forward = runner.forward

        def held_up(batch, cache):
            steps.append(len(batch))
            assert len(steps) < 3 or go_on.wait(10)
            return forward(batch, cache)

        runner.forward = held_up
        responses = pipeline.submit("Once", max_tokens=100, ignore_eos=True, stream=True)
        eventually(lambda: len(steps) == 3)
        responses.leaving = True
        eventually(lambda: [e.state.value for e in list(stage.engine.core.scheduler.requests.values())] == ["draining"])
        go_on.set()
        with pytest.raises(RequestError, match="cancelled"):
            responses.last()
        assert_nothing_leaks(pipeline)
        assert len(steps) == 3


def test_a_caller_that_stops_polling_has_its_requests_aborted(folder, monkeypatch):
    from omni_backend.config.params import TextParams
    from omni_backend.config.query import Query

    monkeypatch.setattr(mailbox, "SILENCE_SECONDS", 1.0)
    with local("text", folder, "admission_wait_ms=60000") as pipeline:
        stage = pipeline.stages["ar"]
        stage.call(Poll("quitter", 0, opening=True))
        stage.call(Commands("quitter", 0, [Add("a", Query(TextParams(), 0, "Once"), 0.0)]))
        assert list(stage.engine.core.scheduler.requests) == ["a"]
        assert_nothing_leaks(pipeline)


def test_a_request_that_asks_for_a_profile_gets_its_steps_traced(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(profiler, "MAX_TRACES", 2)
    monkeypatch.setattr(profiler, "MAX_STEPS", 5)
    written = []
    with local("text", folder, f"profiler={tmp_path}") as pipeline:
        greedy(pipeline, "Once", 4).last()
        assert not list(tmp_path.iterdir())
        for count in (2, 3, 9):
            greedy(pipeline, "Once", count, profile=True).last()
            written.extend(eventually(lambda: set(tmp_path.glob("*.trace.json")) - set(written)))
    assert sorted(tmp_path.iterdir()) == written[1:]
    traces = [json.loads(path.read_text())["traceEvents"] for path in written[1:]]
    assert [[event["name"] for event in trace].count("omni::blocks") for trace in traces] == [3, 5]


def test_a_profile_is_refused_without_the_setting(folder):
    with local("text", folder) as pipeline, pytest.raises(RequestError, match="profile: no stage"):
        greedy(pipeline, "Once", 1, profile=True).last()
