"""BAGEL's sizes, refusals and guidance. test_families.py compares it with its reference."""

import json
import shutil
from dataclasses import replace

import pytest

from omni_backend.errors import Code, RequestError, StartError
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.models.bagel import FAMILY
from omni_backend.models.bagel.prompt import fitted
from omni_backend.models.registry import find_family, kind_of_model, open_pipeline
from tests.families import bagel
from tests.support.families import answer_in, assert_no_effect, submit
from tests.support.local import local

SETTINGS = ("kv_cache_memory_bytes=16MiB", "max_model_len=2048")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bagel")
    bagel.save(folder, side=4)
    (folder / "config.json").write_text('{"name": ["BAGEL-7B-MoT"],}')  # as it was first published
    return folder


@pytest.fixture(scope="module")
def pipeline(folder):
    with local("image", folder, *SETTINGS, "dtype=bfloat16") as running:
        yield running


def test_it_is_known_without_a_valid_config(folder):
    assert find_family(open_pipeline("image", str(folder)), "ar")[0] is FAMILY
    assert kind_of_model(str(folder)) == "image"


def test_an_invalid_config_that_no_family_recognizes_is_reported(tmp_path):
    (tmp_path / "config.json").write_text("{,}")
    with pytest.raises(StartError, match=r"cannot read .*config\.json"):
        kind_of_model(str(tmp_path))


@pytest.mark.parametrize(
    ("size", "for_vae", "for_vit"),  # as the reference has them
    [
        ((640, 480), (688, 512), (686, 518)),
        ((100, 100), (512, 512), (518, 518)),
        ((4000, 3000), (1024, 768), (980, 728)),
        ((333, 1999), (176, 1024), (168, 980)),
        ((1000, 1010), (992, 1008), (966, 980)),
        ((50, 3000), (16, 1024), (14, 980)),
    ],
)
def test_input_images_get_the_sizes_of_the_reference(size, for_vae, for_vit):
    assert fitted(size, 512, 1024, 16) == for_vae
    assert fitted(for_vae, 224, 980, 14) == for_vit


@pytest.mark.parametrize(
    ("field", "params"),
    [
        ("height", {"height": 40}),
        ("width", {"width": 80}),
        ("negative_prompt", {"negative_prompt": "blurry"}),
        ("recaption", {"recaption": True}),
        ("flow_shift", {"flow_shift": 1e-9, "think": True}),
    ],
)
def test_refusals(pipeline, field, params):
    with pytest.raises(RequestError, match=field) as caught:
        next(iter(pipeline.submit("a fox", stream=True, **params)))
    assert caught.value.code is Code.INVALID_ARG


@pytest.mark.parametrize(("name", "value"), [("max_input_image_size", 32), ("img_guidance_scale", 2)])
def test_a_parameter_without_effect_is_named_in_the_warnings(pipeline, name, value):
    assert_no_effect(pipeline, name, value, guidance_scale=1, height=16, width=16)


def test_in_bfloat16_it_thinks_and_edits_to_a_size_of_the_client(pipeline):
    case = bagel.CASES["think_and_edit"]
    answer = answer_in(submit(pipeline, case, height=16, width=64).last())
    assert answer.tokens and answer.pictures[0].size == (64, 16)


def test_each_of_n_has_its_own_noise(pipeline):
    first, second = answer_in(submit(pipeline, replace(bagel.CASES["edit"], prompt=""), n=2).last()).pictures
    assert first.tobytes() != second.tobytes()


def test_a_scaled_rope_is_refused(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    config = Checkpoint(folder).read_json("llm_config.json") | {"rope_scaling": {"type": "yarn", "factor": 4}}
    (tmp_path / "llm_config.json").write_text(json.dumps(config))
    with pytest.raises(StartError, match="rope_scaling"):
        local("image", tmp_path, *SETTINGS)


@pytest.mark.parametrize("threshold", [0, 1e-9])
def test_once_guidance_has_ended_only_the_first_sequence_is_computed(pipeline, monkeypatch, threshold):
    model_runner = pipeline.stages["diffusion"].parts.worker.runner.spec.model_runner
    run = model_runner.run
    seqs = []
    monkeypatch.setattr(model_runner, "run", lambda step: seqs.append(step.metadata.seqs.tolist()) or run(step))
    submit(pipeline, bagel.CASES["draw"], step_cache_threshold=threshold).last()
    # Its noise levels are 1, 0.89, 0.75, 0.57 and 0.33, and guidance ends at 0.4.
    assert seqs[:: 2 if threshold else 1] == [[0, 1]] * 4 + [[0]]
