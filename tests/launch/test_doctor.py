import os
import re

import pytest

from omni_backend.bench import published
from omni_backend.config.pipeline_file import load_pipeline
from omni_backend.errors import StartError
from omni_backend.launch import doctor
from omni_backend.models.registry import open_pipeline
from tests.support.server import ROOT, omni


def test_it_reports_on_the_default_pipelines_and_fetches_no_weights(tmp_path):
    done = omni("doctor", "image", "speech", env=os.environ | {"HF_HUB_CACHE": str(tmp_path)})
    assert done.returncode == 0, done.stdout + done.stderr
    for line in (
        r"\d+ CPU core",
        r"/\S+/tritonserver",
        r"\d+ MiB free",
        "kernel linear: equals",
        r"NIXL: nixl-cu1\d 1",
    ):
        assert re.search(rf"^  {line}", done.stdout, re.M), done.stdout
    assert float(re.search(r"nixl from \S+ to \S+: (\S+) GB/s", done.stdout)[1]) > 0
    assert list(tmp_path.rglob("config.json")) and not [*tmp_path.rglob("*.safetensors"), *tmp_path.rglob("*.onnx")]


def test_it_exits_1_after_reporting_all_if_a_stage_could_not_start(tmp_path):
    folder = published.omnigen(tmp_path, small=True)
    settings = ["kernels=torch", "stages.ar.max_model_len=999999", "kv_transfer_config.kv_connector=inline"]
    done = omni("doctor", "--model", folder, *(f"--set={each}" for each in settings))
    assert (done.returncode, done.stderr.splitlines()[-1]) == (1, "omni: this could not start; see image_ar")
    assert "FAILED: max_model_len: 999999 is more than" in done.stdout
    assert "it runs in plain torch" in done.stdout.partition("image_diffusion")[2]


def test_it_fails_for_a_processor_that_cannot_be_imported(tmp_path):
    file = tmp_path / "speech.yaml"
    file.write_text(
        "name: speech\nkernels: torch\nstages: {ar: {role: generate}, tts: {role: speak}}\n"
        "edges: [{from: ar, to: tts, processor: nosuch.f}]"
    )
    done = omni("doctor", file)
    assert (done.returncode, done.stderr.splitlines()[-1]) == (1, "omni: this could not start; see Settings")
    assert "FAILED: processor: cannot import nosuch.f: No module named 'nosuch'" in done.stdout


@pytest.mark.parametrize("setting", ["scheduler_cls=nosuch.Order", "lora_folder=/no/such", "profiler=/proc/traces"])
def test_it_checks_the_other_settings_that_name_something(setting):
    with pytest.raises(StartError, match=f"^{setting.partition('=')[0]}: "):
        list(doctor._settings([load_pipeline("text", None, [setting])]))


def test_it_prints_the_graph_with_each_inputs_source_and_type():
    poster = open_pipeline(str(ROOT / "examples/poster/poster.yaml"), repositories=[ROOT / "examples/poster/models"])
    printed = "\n".join(doctor._graph(poster))
    assert "check: triton_model nsfw, a gate\n  IMAGE <- diffusion.image (image)" in printed
    assert "kv <- ar.kv (kv, on a kv edge)" in printed
    assert "output score <- check.SCORE (FP32[1])" in printed
