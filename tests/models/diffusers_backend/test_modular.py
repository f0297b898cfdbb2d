"""Modular pipelines on the diffusers backend. test_steps.py compares them with diffusers while requests interleave."""

import copy
import io
import json
import shutil

import diffusers
import pytest
import torch
from PIL import Image

from omni_backend.errors import StartError
from omni_backend.loading import checkpoint
from omni_backend.runners.model_cards import WAN_NEGATIVE_PROMPT
from tests.families import dit, whole
from tests.support.diffusers_stage import SMALL_VIDEO, Running, encoded, progress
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


def test_a_saved_guider_is_used_and_one_that_hooks_into_the_denoiser_keeps_requests_apart(folder_of, tmp_path):
    def change(index):
        index["guider"] = ["diffusers", "SkipLayerGuidance", {"subfolder": "guider"}]

    guider = diffusers.SkipLayerGuidance(skip_layer_config={"indices": [0]}, skip_layer_guidance_stop=0.5)
    folder = changed_copy(folder_of("modular-wan"), tmp_path / "copy", change)
    guider.save_pretrained(folder / "guider")
    with local("video", folder) as pipeline:
        served = Running(folder, pipeline)
        assert not served.runner._abilities.interleaves
        found = dit.drawn(served.submit("a cat", num_inference_steps=6))
    stock = copy.copy(whole._stock(folder_of("modular-wan")))
    stock.guider = guider
    options = SMALL_VIDEO | {"num_inference_steps": 6, "negative_prompt": WAN_NEGATIVE_PROMPT}
    frames = stock(prompt="a cat", generator=torch.Generator().manual_seed(0), output="videos", **options)[0]
    assert dit.largest_error(found, (frames * 255).round()) <= 2


def test_an_adapter_equals_the_one_that_diffusers_loads(folder_of, tmp_path):
    adapter = dit.save_adapter(tmp_path / "own.safetensors", folder_of("flux"))
    folder = shutil.copytree(folder_of("modular-flux"), tmp_path / "copy")  # so that it has a stock pipeline of its own
    with local("image", folder, f"lora_modules.own={adapter}") as pipeline:
        served = Running(folder, pipeline)
        plain, adapted = map(dit.drawn, served.together(("a cat", {}), ("a cat", {"lora": "own"})))
    assert dit.largest_error(plain, served.expected_frames("a cat")) <= 2 < dit.largest_error(plain, adapted)
    whole._stock(folder).load_lora_weights(tmp_path, weight_name=adapter.name)
    assert dit.largest_error(adapted, served.expected_frames("a cat")) <= 2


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


def test_a_guidance_scale_holds_for_both_transformers_and_none_leaves_each_its_own(running):
    served = running("modular-wan-2.2")
    default, strong, unguided = served.together(*(("a cat", {"guidance_scale": scale}) for scale in (None, 12, 1)))
    served.check(default, "a cat")
    served.check(strong, "a cat", guidance_scale=12)
    served.check(unguided, "a cat", guidance_scale=1.0001)  # at 1, diffusers' blocks fail
    assert len(served.runner._abilities.layouts) == 2


def test_a_checkpoint_that_lacks_a_part_which_every_request_needs_is_refused(folder_of, tmp_path):
    folder = shutil.copytree(folder_of("modular-flux"), tmp_path / "copy")
    index = folder / "modular_model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"text_encoder_2": [None, None, {}]}))
    with pytest.raises(StartError, match="FluxModularPipeline fails before its first step"):
        local("image", folder)
