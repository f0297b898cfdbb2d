"""Tests what only SenseNova has. test_families.py compares it with its reference."""

import json
from dataclasses import replace

import pytest

from omni_backend.errors import Code, RequestError, StartError
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.models.sensenova.config import read_config
from tests.families.sensenova import SMALL, TALL, VARIANT, WIDE, config_of, save
from tests.support.families import Case, answer_in, assert_no_effect, recorded, submit
from tests.support.local import local


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sensenova")
    save(folder, variant=True)
    with local("image", folder, "kv_cache_memory_bytes=16MiB", "max_model_len=512") as running:
        yield running


def test_experts_and_the_convolution_head(pipeline):
    answer_in(submit(pipeline, VARIANT).last()).assert_equals(recorded("sensenova", "variant"))


def test_reasoning_leaves_room_for_the_image(pipeline):
    params = {name: value for name, value in VARIANT.params.items() if name != "max_tokens"}
    answer = answer_in(submit(pipeline, replace(VARIANT, prompt="1" * 470, params=params)).last())
    assert 0 < len(answer.tokens) < 20
    assert len(answer.pictures) == 1


@pytest.mark.parametrize(
    ("field", "prompt", "params", "images"),
    [
        ("height", "a fox", {"height": 48}, ()),
        ("negative_prompt", "a fox", {"negative_prompt": "a dog"}, ()),
        ("recaption", "a fox", {"recaption": True}, ()),
        ("max_input_image_size", "a fox", {"max_input_image_size": 256}, (WIDE,)),
        ("max_tokens", "a fox", SMALL | {"think": True, "max_tokens": 500, "system_prompt": ""}, ()),
        ("text_input", "<image> <image> <image>", {"max_input_image_size": 512}, (WIDE, TALL)),
        ("system_prompt", "a fox", {"system_prompt": "<image>"}, (WIDE,)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(pipeline, field, prompt, params, images):
    with pytest.raises(RequestError, match=f"^{field}: ") as refusal:
        submit(pipeline, Case(prompt, params, images)).last()
    assert refusal.value.code is Code.INVALID_ARG


def test_a_parameter_without_effect_is_named_in_the_warnings(pipeline):
    assert_no_effect(pipeline, "img_guidance_scale", 2, system_prompt="", **SMALL)


@pytest.mark.parametrize(("name", "value"), [("fm_head_layers", 6), ("template", "other"), ("hidden_act", "gelu")])
def test_a_checkpoint_that_is_not_implemented_is_refused(tmp_path, name, value):
    config = config_of(1000, 64, 2, variant=False)
    section = config if name in config else config["llm_config"]
    section[name] = value
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartError, match=name):
        read_config(Checkpoint(tmp_path))
