"""Modular pipelines on the diffusers backend. test_steps.py compares them with diffusers while requests interleave."""

import io
import json
import shutil

import pytest
from PIL import Image

from omni_backend.errors import StartError
from omni_backend.loading import checkpoint
from tests.families import dit
from tests.support.diffusers_stage import Running, encoded, progress
from tests.support.local import local
from tests.support.pictures import noise_png

PHOTO = Image.open(io.BytesIO(noise_png(48, 32, 1)))


def changed_copy(folder, target, change):
    shutil.copytree(folder, target)
    file = target / "modular_model_index.json"
    index = json.loads(file.read_text())
    change(index)
    file.write_text(json.dumps(index))
    return target


def test_each_request_has_a_guider_of_its_own(running):
    served = running("modular-sdxl")
    requests = [("a cat", {"guidance_scale": 1}), ("a cat", {"guidance_scale": 12}), ("a cat", {})]
    for responses, (prompt, options) in zip(served.together(*requests), requests, strict=True):
        served.check(responses, prompt, **options)
    assert dit.largest_error(*(served.expected_frames(prompt, **options) for prompt, options in requests[:2])) > 4
    served.check(served.submit("a cat", guidance_scale=0), "a cat", guidance_scale=1)


@pytest.mark.parametrize(("name", "masked"), [("modular-sdxl", False), ("modular-sdxl", True), ("modular-flux", False)])
def test_an_edit_equals_the_stock_pipeline_s_and_counts_its_steps(running, name, masked):
    served = running(name)
    mask = Image.new("L", PHOTO.size)
    mask.paste(255, (8, 8, 40, 24))
    options = {"strength": 0.7, "num_inference_steps": 5}
    tensors = {"mask": [encoded(mask)]} if masked else {}
    stock = {"image": PHOTO, "mask_image": mask} if masked else {"image": PHOTO}
    served.check(served.submit("a cat", images=[PHOTO], tensors=tensors, **options), "a cat", **options, **stock)
    steps = 3 if name == "modular-sdxl" else 4
    streamed = served.submit("a cat", images=[PHOTO], tensors=tensors, stream=True, **options)
    assert progress(streamed) == [(step, steps) for step in range(1, steps)]


@pytest.mark.parametrize("entry", ["_class_name", "_blocks_class_name", "vae"])
def test_an_index_that_names_the_checkpoint_s_own_code_is_refused(folder_of, tmp_path, monkeypatch, entry):
    def change(index):
        index[entry] = ["own", "Own", {"type_hint": ["own", "Own"]}] if entry == "vae" else "Own"

    folder = changed_copy(folder_of("modular-flux"), tmp_path / "copy", change)
    (folder / "own.py").write_text("raise SystemExit('it was run')")
    (folder / "modular_config.json").write_text(json.dumps({"auto_map": {"ModularPipelineBlocks": "own.Own"}}))
    monkeypatch.syspath_prepend(folder)
    with pytest.raises(StartError, match="only the installed"):
        local("image", folder)


def test_a_part_comes_from_the_repository_that_the_index_names(folder_of, tmp_path, monkeypatch):
    original = folder_of("modular-flux")
    asked = []

    def change(index):
        source = {"repo": "someone/flux", "subfolder": "vae", "revision": "v2", "type_hint": index["vae"][:2]}
        index["vae"] = [None, None, source]

    def download_folder(model, patterns, skipped):
        asked.append((model, patterns))
        return original

    folder = changed_copy(original, tmp_path / "copy", change)
    shutil.rmtree(folder / "vae")
    monkeypatch.setattr(checkpoint, "download_folder", download_folder)
    with local("image", folder) as pipeline:
        served = Running(original, pipeline)
        served.check(served.submit("a cat"), "a cat")
    assert asked[-1] == ("someone/flux@v2", ["vae/*.safetensors"])


@pytest.mark.parametrize("leaves_by", ["repository", "subfolder"])
def test_a_part_is_not_read_from_another_folder_of_this_machine(folder_of, tmp_path, leaves_by):
    original = folder_of("modular-flux")

    def change(index):  # as saved, the index names the original's folder
        if leaves_by == "subfolder":
            index["vae"][2].update(pretrained_model_name_or_path="someone/flux", subfolder="../vae")

    folder = changed_copy(original, tmp_path / "copy", change)
    shutil.rmtree(folder / "vae")
    with pytest.raises(StartError, match="has no folder vae, and names no repository of the hub"):
        local("image", folder)
