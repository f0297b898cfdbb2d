"""Triton's own load, reload and unload of our models, beside another team's."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import yaml

from omni_backend.launch.server import probe
from omni_client import OmniError
from tests.support.load import Load
from tests.support.recovery import (
    CALLERS,
    EXPLICIT,
    KINDS_OF_REQUEST,
    LONG,
    ask_neighbour,
    export_with_neighbour,
    footprint,
    is_running,
    leaving_nothing,
    load_again,
    post,
    reload,
    text_generator,
)
from tests.support.server import eventually
from tests.support.text import PROMPTS, Reference, save_random_model

MODELS = ["text_prefill", "text_decode", "text", "text_stream"]
NO_ROOM = """
from omni_backend.triton import reload_handover
reload_handover.available_bytes = lambda: 0
"""


@contextmanager
def serving(folder, *flags):
    with (
        leaving_nothing("--model-repository", folder, *flags, plain=True, name="text") as server,
        Load(ask_neighbour(server), 1) as neighbour,
    ):
        yield server
    assert neighbour.errors == []


@contextmanager
def editing(folder):
    pipeline = yaml.safe_load((folder / "text/pipeline.yaml").read_text())
    yield pipeline
    (folder / "text/pipeline.yaml").write_text(yaml.safe_dump(pipeline, sort_keys=False))


def replace_file(source, target):
    """Leaves the old file to the worker that has mapped it."""
    os.unlink(target)
    shutil.copy(source, target)


def through_both_models(server):
    streamed = text_generator(server)

    def ask(number):
        kind = number % KINDS_OF_REQUEST
        if number % 3:
            return streamed(number)
        return server.client.text(PROMPTS[kind], seed=kind, temperature=kind % 2, max_tokens=40, timeout=90).text

    return ask


@pytest.mark.parametrize("rounds", [1, pytest.param(20, marks=LONG)])
def test_each_model_is_reloaded_under_load_and_takes_up_the_edited_file(small_model, tmp_path, rounds):
    export_with_neighbour(tmp_path, "text-split", "--model", small_model)
    with serving(tmp_path, *EXPLICIT) as server:
        ask = through_both_models(server)
        undisturbed = [ask(number) for number in range(KINDS_OF_REQUEST)]
        with Load(ask, CALLERS) as load:
            eventually(lambda: len(load.outcomes) > 2 * CALLERS, 60)
        before = max(time.sleep(0.03) or footprint(server) for _ in range(10))
        with editing(tmp_path) as pipeline:
            pipeline["stages"]["decode"]["max_model_len"] = 200
        with Load(ask, CALLERS, pause=0.5 if rounds == 1 else 0) as load:
            for model in MODELS * rounds:
                reload(server, tmp_path, model)
                assert not load.errors
        print(f"{len(load.outcomes)} requests; the slowest took {max(o.seconds for o in load.outcomes):.1f} s")
        assert load.errors == []
        assert all(outcome.result == undisturbed[outcome.number % KINDS_OF_REQUEST] for outcome in load.outcomes)
        assert server.metric("omni_stage_restarts_total") == 0 and server.metric("omni_stage_info") == 2
        with pytest.raises(OmniError, match="max_model_len.* 200"):
            server.client.text("red " * 300, max_tokens=2)
        server.assert_nothing_leaks()
        eventually(lambda: all(now <= then for now, then in zip(footprint(server), before, strict=True) if then), 30)

        with server.client.conversation("text") as talk, server.client.conversation("text") as twin:
            answers = []
            for each in (twin, talk):
                for words in ("Remember seven.", "What was it?"):
                    each.send(words, max_tokens=8, temperature=0)
                    answers.append("".join(event.text for event in each.answer()))
                    if len(answers) == 3:
                        old = server.processes()["text_stream"]
                        load_again(server, tmp_path, "text_stream")
        assert answers[:2] == answers[2:]
        eventually(lambda: not is_running(old))  # an open gRPC stream has kept it

        # With model control, a stage's dead stub is loaded again.
        time.sleep(2)  # until no call is open
        server.signal("text_decode")
        eventually(lambda: server.metric("omni_stage_up", stage="decode") == 0)
        assert ask(0) == undisturbed[0]
        eventually(lambda: server.metric("omni_stage_up") == 2)


def test_reloading_the_public_model_rolls_the_file_out_and_no_answer_has_two_checkpoints(small_model, tmp_path):
    repository = export_with_neighbour(tmp_path / "models", "text", "--model", small_model)
    new_model = save_random_model(tmp_path / "new", "llama", intermediate_size=128)
    old, new = (Reference(model).text("Once", 60) for model in (small_model, new_model))
    with serving(repository, *EXPLICIT) as server:

        def stream(_):
            events = server.client.stream("text", "Once", max_tokens=60, temperature=0, timeout=200)
            return "".join(event.text for event in events)

        with Load(stream, 2) as load:
            eventually(lambda: load.outcomes, 60)
            with editing(repository) as pipeline:
                pipeline["model"] = str(new_model)
                pipeline["stages"]["ar"]["max_model_len"] = 200
            load_again(server, repository, "text")
            with pytest.raises(OmniError, match="max_model_len.* 200"):
                server.client.text("red " * 300, max_tokens=2)
            assert stream(0) == new
        assert load.errors == []
        assert {outcome.result for outcome in load.outcomes} == {old, new}
        eventually(lambda: server.metric("omni_stage_up") == 1)

        # What concerns only the public models leaves the worker alone, and either of them can start a rollout.
        worker = server.processes()["text_ar worker"]
        with editing(repository) as pipeline:
            pipeline["default_sampling_params"] = {"max_tokens": 3, "ignore_eos": True}
        load_again(server, repository, "text_stream")
        assert server.client.text("Once").num_output_tokens == [3]
        assert server.processes()["text_ar worker"] == worker

        with editing(repository) as pipeline:
            pipeline["stages"]["ar"]["num_replicas"] = 2
        with pytest.raises(OmniError, match="has no model text_ar_1; export again"):
            load_again(server, repository, "text")
        with editing(repository) as pipeline:
            pipeline["stages"]["ar"] |= {"num_replicas": 1, "scheduler_cls": "no.such"}
        with pytest.raises(OmniError, match="(?s)text_ar did not load: .*scheduler_cls.*Still to reload: text_ar"):
            load_again(server, repository, "text")
        assert stream(0) == new


def test_without_room_for_two_it_drains_first_and_a_reload_that_fails_leaves_the_old_life(small_model, tmp_path):
    export_with_neighbour(tmp_path, "text", "--model", small_model)
    with (tmp_path / "text_ar/1/model.py").open("a") as file:
        file.write(NO_ROOM)
    with serving(tmp_path, *EXPLICIT) as server, ThreadPoolExecutor(1) as pool:
        with Load(text_generator(server), 4, pause=0.2) as load:
            old, reloading = server.processes()["text_ar worker"], pool.submit(reload, server, tmp_path, "text_ar")
            while not reloading.done():
                assert server.processes().get("text_ar worker", old) == old or not is_running(old)
                time.sleep(0.1)
            reloading.result()
            assert "two copies of this stage do not fit" in server.log

            with editing(tmp_path) as pipeline:
                pipeline["stages"]["ar"]["max_model_len"] = 999_999
            with pytest.raises(OmniError, match="max_model_len: 999999 is more"):
                reload(server, tmp_path, "text_ar")
            refused = time.monotonic()
            eventually(lambda: load.successes_since(refused), 60)
        assert load.errors == [] and server.metric("omni_stage_restarts_total") == 0

        with Load(text_generator(server), 4) as load:
            post(server, "repository/models/text_ar/unload", {})
            eventually(lambda: load.errors and "text_ar" not in server.processes(), 30)
            for model in ("text_stream", "text"):
                post(server, f"repository/models/{model}/unload", {})
            eventually(lambda: server.processes().keys() == {"tritonserver", "neighbour"}, 30)
        assert str(load.errors[0]).startswith("stage ar cannot be reached")
        assert max(outcome.seconds for outcome in load.outcomes) < 20 and server.metric("omni_stage_info") == 0


@pytest.mark.long
def test_a_new_checkpoint_is_rolled_out_by_a_triton_that_polls_its_repository(small_model, tmp_path):
    repository = export_with_neighbour(tmp_path / "models", "text-split", "--model", small_model)
    new_model = save_random_model(tmp_path / "new", "llama", intermediate_size=128)
    old, new = (Reference(model).text("Once", 8) for model in (small_model, new_model))
    with serving(repository, "--model-control-mode=poll", "--repository-poll-secs=1") as server:
        with Load(lambda _: server.client.text("Once", max_tokens=8, temperature=0, timeout=120).text, 4) as load:
            eventually(lambda: load.outcomes)
            # Triton's first poll loads every model again.
            eventually(lambda: server.log.count('"loading: ') == server.log.count("successfully loaded"), 120)
            with editing(repository) as pipeline:
                pipeline["model"] = str(new_model)
            eventually(lambda: load.outcomes[-1].result == new, 120)
        assert load.errors == [] and old != new
        assert {outcome.result for outcome in load.outcomes} == {old, new}
        assert server.log.count("next poll reloads text_prefill") == 1

        # One stage alone is reloaded when its own folder changes, and here its checkpoint's folder has too.
        shutil.copytree(small_model, new_model, dirs_exist_ok=True, copy_function=replace_file)
        (repository / "text_decode/1").touch()
        eventually(lambda: "differ in their checkpoint" in (probe(server.http, "text") or ""), 60)
        (repository / "text_prefill/1").touch()
        assert server.client.text("Once", max_tokens=8, temperature=0, timeout=120).text == old
