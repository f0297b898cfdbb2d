"""What is refused before any weight is fetched, and weights that are made up."""

import json
import os
import shutil
import subprocess

import pytest
import torch

from omni_backend.bench import published
from omni_backend.config.settings import DEFAULT_MODEL
from omni_backend.errors import StartError
from omni_backend.loading.weights import DummyWeights
from omni_backend.models.registry import open_pipeline
from omni_backend.worker.checkpoints import locate
from omni_backend.worker.estimate import footprint_of
from omni_backend.worker.load import load_rank
from tests.families import sensenova
from tests.support.families import PAGED, Family
from tests.support.local import greedy, local, picture, tokens
from tests.support.pictures import largest_error
from tests.support.server import BIN
from tests.support.text import save_random_model


def without_weights(folder, copy):
    return shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("*.safetensors"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["text", "--model", "google-t5/t5-small"], "cannot serve 't5': it has an encoder and a decoder"),
        (["--model", "microsoft/resnet-50"], "no pipeline serves the architecture 'resnet'; text serves llama"),
        (["text", "--model", DEFAULT_MODEL, "--set", "tensor_parallel_size=2"], "tensor_parallel_size: cannot be 2"),
    ],
    ids=["unsupported", "with no pipeline named", "a split that it cannot take"],
)
def test_from_the_hub_only_the_configs_are_fetched_of_what_is_refused(tmp_path, arguments, message):
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path)}
    done = subprocess.run(
        [BIN / "omni", "serve", *arguments], env=environment, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 1 and message in done.stderr
    assert list(tmp_path.rglob("config.json")) and not list(tmp_path.rglob("*.safetensors"))
    assert sum(path.stat().st_size for path in tmp_path.rglob("blobs/*")) < 20e6


@pytest.mark.parametrize(
    ("make", "file", "changes", "message"),
    [
        (published.qwen3_8b, "config.json", {"quantization_config": {"quant_method": "bitsandbytes"}}, "quantized"),
        (published.omnigen, "transformer/config.json", {"quantization_config": {"bits": 4}}, "quantized"),
        (published.bagel, "config.json", {"quantization_config": {"bits": 4}}, "quantized"),
        (published.bagel, "llm_config.json", {"rope_scaling": {"type": "yarn"}}, "rope_scaling"),
        (published.cosmos3, "transformer/config.json", {"quantization_config": {"bits": 4}}, "quantized"),
    ],
    ids=range(5),
)
def test_what_the_configs_rule_out_is_refused_before_the_weights_are_looked_for(tmp_path, make, file, changes, message):
    path = make(tmp_path, small=True) / file
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(StartError, match=message):
        locate(open_pipeline("text" if make is published.qwen3_8b else "image", str(tmp_path)), "ar")


def test_hunyuans_instruct_checkpoint_is_refused_from_its_generation_config(tmp_path):
    Family("hunyuan_image3", tmp_path)
    folder = without_weights(tmp_path, tmp_path / "configs")
    path = folder / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"use_system_prompt": "en_unified"}))
    with pytest.raises(StartError, match="not served with 'en_unified'"):
        locate(open_pipeline("image", str(folder)), "diffusion")


def assert_estimated_as_loaded(kind, folder, copy, *settings):
    settings = ["dtype=float32", "devices=cpu", "kernels=torch", *settings]
    real, configs = (open_pipeline(kind, str(each), settings) for each in (folder, without_weights(folder, copy)))
    for stage in real.stages:
        loaded = load_rank(real, stage)
        footprint = footprint_of(configs, stage)
        assert footprint.other_bytes + footprint.block_bytes == loaded.runner.spec.weight_bytes > 0
        assert footprint.layout == (loaded.whole if loaded.whole.layers else None)


@pytest.mark.parametrize("name", [name for name in PAGED if name != "bagel"] + ["sensenova with experts"])
def test_an_image_familys_configs_give_the_sizes_that_its_weights_have(tmp_path, name):
    """No config has the sizes of BAGEL's VAE, so the memory plan's test holds that to its published file."""
    (folder := tmp_path / "whole").mkdir()
    Family(name, folder) if name in PAGED else sensenova.save(folder, variant=True)
    assert_estimated_as_loaded("image", folder, tmp_path / "configs")


def test_so_do_those_of_the_other_families(tmp_path, omnigen_folder, qwen_folder, tts_folders):
    assert_estimated_as_loaded("image", omnigen_folder, tmp_path / "omnigen")
    assert_estimated_as_loaded("speech", qwen_folder, tmp_path / "qwen")
    assert_estimated_as_loaded("speech", tts_folders["base"], tmp_path / "qwen3_tts")
    for name in ("qwen2", "phi3"):
        assert_estimated_as_loaded("text", save_random_model(tmp_path / name, name), tmp_path / f"{name} configs")


def test_dummy_weights_are_the_same_in_every_stage_and_need_no_file(tmp_path):
    folder = published.qwen3_8b(tmp_path, small=True)
    written = []
    for kind in ("text", "text-split"):
        with local(kind, folder, "load_format=dummy", "max_model_len=64") as pipeline:
            written.append(tokens(greedy(pipeline, "a red cat", 8, ignore_eos=True)))
    assert written[0] == written[1] and len(set(written[0])) > 1
    with pytest.raises(StartError, match="has no file 'model.safetensors'"):
        local("text", folder)


def test_a_diffusers_pipeline_that_runs_whole_has_dummy_weights_too(tmp_path):
    from tests.families.whole import save

    save(tmp_path / "whole", "flux")
    with local("image", without_weights(tmp_path / "whole", tmp_path / "configs"), "load_format=dummy") as pipeline:
        one, other = (picture(pipeline.submit("a", seed=n, height=32, width=32, num_inference_steps=1)) for n in (1, 2))
    assert largest_error(one, other) > 10


def test_a_dummy_tensor_takes_no_memory_until_it_is_copied():
    weight = DummyWeights(torch.device("cpu"), torch.float32).tensor("w", 512, 2048)
    assert weight.untyped_storage().nbytes() == 4 * (512 + 2048)
    assert (weight @ torch.ones(2048).bernoulli_().mul(2).sub(1)).std() == pytest.approx(1, rel=0.2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["stages.ar.load_format=dummy"], "load_format: pages move between the stages"),
        (["load_format=dummy", "lora_modules.a=some/one"], "an adapter needs the real weights"),
    ],
)
def test_dummy_weights_are_refused_where_they_could_not_work(settings, message):
    with pytest.raises(StartError, match=message):
        open_pipeline("image", None, settings)
