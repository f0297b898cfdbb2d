"""Tests how the models of --model-repository are checked and loaded."""

import shutil
import threading

import pytest

from omni_backend.errors import StartError
from omni_backend.launch.access import Access
from omni_backend.launch.other_models import check_other_models
from omni_backend.launch.server import Addresses, Server
from omni_backend.models.registry import open_pipeline
from tests.support.triton_models import NEGATIVE, SHOUT, write_model

SIGNATURE = "signature: {inputs: {TEXT: 'BYTES[1]'}, outputs: {LOUD: 'BYTES[1]'}}"


def pipeline_calling(tmp_path, model):
    stage = f"{{triton_model: {model}, inputs: {{TEXT: request.text}}, {SIGNATURE}}}"
    file = tmp_path / "words.yaml"
    file.write_text(f"name: words\nstages:\n  call: {stage}\noutputs: {{text_output: call.LOUD}}\n")
    return open_pipeline(str(file))


@pytest.mark.parametrize("name", ["words", "words_stream", "words_call", "words_call_7"])
def test_a_name_that_the_pipeline_needs_is_refused(tmp_path, name):
    repository = write_model(tmp_path / "models", "words_call_v2", *SHOUT)
    pipelines = [pipeline_calling(tmp_path, "words_call_v2")]
    check_other_models(pipelines, [repository])
    write_model(repository, name, *SHOUT)
    with pytest.raises(StartError, match=f"models/{name} has the name of a model of the pipeline words"):
        check_other_models(pipelines, [repository])


@pytest.mark.parametrize(
    "model, cause", [("lm", "there is no model lm"), ("words", "words belongs to this"), ("llm", "llm is decoupled")]
)
def test_a_signature_does_not_hide_a_wrong_model(tmp_path, model, cause):
    repository = write_model(tmp_path / "models", "llm", "model_transaction_policy { decoupled: true }")
    with pytest.raises(StartError, match=f"stages.call.triton_model: {cause}"):
        check_other_models([pipeline_calling(tmp_path, model)], [repository])


BROKEN = {
    "import": ((SHOUT[0], "    import not_installed"), "No module named 'not_installed'"),
    "config": (("max_batch_size: many", SHOUT[1]), "failed to read text proto"),
    "backend": (('backend: "other"\n' + SHOUT[0],), "unable to find backend library"),
    "ensemble": ((NEGATIVE,), "not available.*invert"),
    "no_version": (SHOUT, "version"),
}


@pytest.mark.parametrize("case", BROKEN)
def test_a_model_that_does_not_load_ends_the_start_with_its_cause(tmp_path, case):
    files, cause = BROKEN[case]
    repository = write_model(tmp_path / "models", "broken", *files)
    (repository / ".git").mkdir()
    if case == "no_version":
        shutil.rmtree(repository / "broken/1")
    (tmp_path / "ours").mkdir()
    with open(tmp_path / "log", "wb") as log:
        server = Server(tmp_path / "ours", [], Addresses.unused(), Access(), log, other_repositories=[repository])
        try:
            with pytest.raises(StartError, match=f"^--model-repository: (?=.*broken).*{cause}.*$"):
                server.wait_until_ready(threading.Event(), ready=lambda: False)
        finally:
            server.stop(gently=False)
    assert "broken" in (tmp_path / "log").read_text()
