"""Tests how the models of --model-repository are checked and loaded."""

import json
import shutil
import threading
from contextlib import nullcontext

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


@pytest.mark.parametrize(
    "config, file, output, is_refused",
    [
        ('platform: "onnxruntime_onnx"', "model.onnx", "SAFE", True),
        ('backend: "tensorrt"', "engine.plan", "SAFE", True),
        ("", "model.onnx", "SAFE", True),
        ("", "model.onnx", "Passed", False),
        ('backend: "python"', "model.onnx", "SAFE", False),
    ],
)
def test_a_gate_that_could_never_refuse_is_refused(tmp_path, config, file, output, is_refused):
    repository = write_model(tmp_path / "models", "nsfw", config)
    (repository / "nsfw/1" / file).touch()
    signature = {"inputs": {"image": "UINT8[-1,-1,3]"}, "outputs": {output: "BOOL[1]"}}
    stage = {"triton_model": "nsfw", "signature": signature, "gate": True}
    (tmp_path / "p.yaml").write_text(json.dumps({"stages": {"answer": {"role": "generate"}, "check": stage}}))
    refusal = pytest.raises(StartError, match="stages.check.gate: nsfw has no output named passed")
    with refusal if is_refused else nullcontext():
        check_other_models([open_pipeline(str(tmp_path / "p.yaml"))], [repository])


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
