"""A pipeline file's own stages and processor, with real models and connectors."""

import re
import threading

import pytest

from omni_backend.config.pipeline_file import load_pipeline
from omni_backend.errors import RequestError, StartError
from omni_backend.transfer.streams import WINDOW
from omni_backend.worker.build import build_stage
from tests.support.local import assert_nothing_leaks, local
from tests.support.server import ROOT, eventually
from tests.support.sound import sounds_in
from tests.support.text import save_random_model

DOC = (ROOT / "docs/pipelines.md").read_text().partition("## Edges")[2]
FILE, MODULE = (re.search(f"```{language}\n(.*?)```", DOC, re.S)[1] for language in ("yaml", "python"))
WRITING = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    (folder / "reader.yaml").write_text(FILE)
    (folder / "pronounce.py").write_text(MODULE)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        with local(
            str(folder / "reader.yaml"),
            save_random_model(folder / "llama", "llama"),
            "chunk_size=1",
            "first_chunk_size=1",
        ) as pipeline:
            yield pipeline


def test_the_documented_pipeline_speaks_what_its_processor_makes_of_the_text(example, monkeypatch):
    worker = example.stages["write"].parts.worker
    assert worker._processor("An **SQL** query") == "An sequel query"
    monkeypatch.setattr(worker, "_processor", lambda clause: "Yes.")
    sounds = sounds_in(example.submit("hi", stream=True, max_tokens=6, **WRITING))
    assert len(sounds) > 1 and set(sounds) == set(sounds_in(example.submit("Yes.", verbatim=True)))
    assert_nothing_leaks(example)


def test_a_clause_that_the_processor_empties_is_not_spoken(example, monkeypatch):
    clauses = []

    def keep_only_the_second(clause):
        clauses.append(clause)
        return "Yes." if len(clauses) == 2 else ""

    monkeypatch.setattr(example.stages["write"].parts.worker, "_processor", keep_only_the_second)
    sounds = sounds_in(example.submit("hi", stream=True, max_tokens=6, **WRITING))
    assert len(clauses) > 1
    assert sounds == sounds_in(example.submit("Yes.", verbatim=True))
    assert_nothing_leaks(example)


@pytest.mark.parametrize("processor", [lambda clause: 1 / 0, lambda clause: None])
def test_a_processor_that_fails_ends_its_request(example, monkeypatch, processor):
    monkeypatch.setattr(example.stages["write"].parts.worker, "_processor", processor)
    with pytest.raises(RequestError, match="^processor: <lambda> failed with (ZeroDivision|Type)Error"):
        example.submit("hi", max_tokens=6, **WRITING).last()
    assert_nothing_leaks(example)


def test_a_stalled_reader_of_chunks_stops_the_writer_with_a_few_in_hand(example, monkeypatch):
    runner = example.stages["mouth"].parts.worker.runner
    go_on = threading.Event()
    monkeypatch.setattr(runner, "speak", lambda voice, text: go_on.wait(60) and None)
    responses = example.submit("hi", max_tokens=400, **WRITING)
    core = example.stages["write"].engine.core
    try:
        (entry,) = eventually(lambda: [e for e in list(core.scheduler.requests.values()) if e.state.value == "blocked"])
        eventually(lambda: core.outboxes._boxes[entry.id].made >= 2 * WINDOW)
        assert not go_on.wait(1)
        assert (entry.state.value, len(entry.seqs[0].tokens) - len(entry.job.rows[0].tokens) < 60) == ("blocked", True)
    finally:
        go_on.set()
    assert responses.last()["num_output_tokens"][0] == 400
    assert_nothing_leaks(example)


def test_a_processor_that_is_not_there_is_refused_at_start(tmp_path):
    (tmp_path / "p.yaml").write_text(FILE.replace("pronounce.", "no_such_module."))
    pipeline = load_pipeline(str(tmp_path / "p.yaml"))
    with pytest.raises(StartError, match="^processor: cannot import no_such_module"):
        build_stage(pipeline, "write")
