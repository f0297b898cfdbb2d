"""`list_inputs` against what each model's authors say that it takes."""

import pytest

from tests.families import bagel, cosmos3, hunyuan_image3, sensenova
from tests.models.test_vision_lm import save_random_qwen3_vl
from tests.support.local import assert_nothing_leaks, local, result

TEXT = ["text_input"]
IMAGE = ["text_input", "image"]
TWO_IMAGES = [*IMAGE, "second_image"]
MASK = [*IMAGE, "mask"]


def listed(kind, folder, *settings):
    with local(kind, folder, *settings) as pipeline:
        stats = result(pipeline.submit("any", list_inputs=True)).stats
        assert_nothing_leaks(pipeline)
    assert "warnings" not in stats
    return stats


@pytest.mark.parametrize(
    ("kind", "name", "inputs"),
    [
        ("image", "flux", [TEXT, IMAGE, [*IMAGE, "strength"], MASK, [*MASK, "strength"]]),
        ("image", "klein", [TEXT, IMAGE, MASK, [*MASK, "strength"], TWO_IMAGES]),
        ("video", "wan", [TEXT]),
        ("video", "wan-image", [IMAGE]),
    ],
)
def test_a_diffusion_transformer_lists_the_inputs_of_its_pipelines_in_diffusers(dit_folder, kind, name, inputs):
    stats = listed(kind, dit_folder(name))
    assert stats["inputs"] == inputs
    assert stats["previews"]
    assert "256x256" in stats["sizes"]


def test_a_size_over_the_stages_budget_is_left_out(dit_folder):
    tokens = (512 // 16) ** 2 + 512  # a token for 16 by 16 pixels, and 512 for the text
    assert listed("image", dit_folder("flux"), f"max_num_batched_tokens={tokens}")["sizes"] == ["256x256", "512x512"]


def test_a_size_that_would_be_rounded_is_left_out(dit_folder):
    sizes = listed("video", dit_folder("wan22-5b"))["sizes"]  # whose sides are multiples of 32
    assert "1152x896" in sizes
    assert "1280x720" not in sizes


def test_omnigen_takes_images_though_the_prompt_does_not_place_them(omnigen_folder):
    assert listed("image", omnigen_folder)["inputs"] == [TEXT, IMAGE, TWO_IMAGES]


@pytest.mark.parametrize(
    ("family", "inputs"),
    [
        (bagel, [TEXT, IMAGE, TWO_IMAGES]),
        (hunyuan_image3, [TEXT, IMAGE, TWO_IMAGES]),
        (sensenova, [TEXT, IMAGE, TWO_IMAGES]),
        (cosmos3, [TEXT]),
    ],
)
def test_a_family_that_hands_over_pages_lists_its_inputs(tmp_path, family, inputs):
    family.save(tmp_path)
    assert listed("image", tmp_path)["inputs"] == inputs


def test_a_vision_language_model_takes_images_and_video_in_a_chat(tmp_path):
    chats = [["messages"], ["messages", "image"], ["messages", "video"], ["messages", "image", "video"]]
    assert listed("text-split", save_random_qwen3_vl(tmp_path))["inputs"] == [TEXT, *chats]


def test_qwen3_omni_takes_images_audio_and_video(qwen_folder):
    inputs = listed("speech", qwen_folder)["inputs"]
    assert ["messages", "image", "audio"] in inputs
    assert ["messages", "image", "audio", "video"] in inputs
