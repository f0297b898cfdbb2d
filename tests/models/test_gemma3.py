"""Gemma 3 against transformers, on prompts and images that are longer than its window."""

import re
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from omni_backend.errors import RequestError, StartError
from omni_backend.layers.norm import NormWeight
from tests.models.test_vision_lm import CHATS, ask, drawing, expected
from tests.support.gemma3 import IMAGE_TOKENS, save_random_gemma3, save_random_gemma3_text
from tests.support.local import assert_nothing_leaks, cached_tokens, local, result, tokens
from tests.support.parity import assert_text_equals_transformers, split_cases

NEW_TOKENS = 8
# For each layout: the names of the language model, the image encoder and the projector.
LAYOUTS = {
    "published": ("language_model.model.", "vision_tower.vision_model.", "multi_modal_projector."),
    "transformers' modules": ("model.language_model.", "model.vision_tower.", "model.multi_modal_projector."),
}
SAVED_NAMES = (
    r"(model\.)?language_model\.(model\.)?",
    r"(model\.)?vision_tower\.(vision_model\.)?",
    r"(model\.)?multi_modal_projector\.",
)


@pytest.fixture(scope="module")
def text_folder(tmp_path_factory, small_vocabulary):
    return save_random_gemma3_text(tmp_path_factory.mktemp("gemma3_text"), small_vocabulary)


@pytest.fixture(scope="module")
def vision_folder(tmp_path_factory, small_vocabulary):
    return save_random_gemma3(tmp_path_factory.mktemp("gemma3"), small_vocabulary)


@pytest.fixture(scope="module")
def answers(vision_folder):
    answers = list(expected(vision_folder, CHATS, NEW_TOKENS))
    assert answers[0] != answers[1], "the image must matter"
    return answers


def answer_all(pipeline, **options):
    asked = [ask(pipeline, *chat, max_tokens=NEW_TOKENS, **options) for chat in CHATS]
    return [tokens(responses) for responses in asked]


def copy_in_layout(source, folder, layout):
    shutil.copytree(source, folder)
    renamed = {}
    for name, weight in load_file(source / "model.safetensors").items():
        for pattern, prefix in zip(SAVED_NAMES, LAYOUTS[layout], strict=True):
            name = re.sub(f"^{pattern}", prefix, name)
        renamed[name] = weight
    save_file(renamed, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize(("kind", "settings"), split_cases(in_ci=[], long=["tensor=2", "sequence=2", "pipeline=2"]))
def test_text_equals_transformers(text_folder, kind, settings):
    assert_text_equals_transformers(text_folder, kind, settings)


@pytest.mark.parametrize(("kind", "settings"), split_cases(in_ci=["sequence=2"], long=["tensor=2", "pipeline=2"]))
def test_images_equal_transformers_alone_in_a_batch_and_on_a_hit(vision_folder, answers, kind, settings):
    """The pages have 4 tokens, so that a hit ends inside an image, and so that pages leave the window."""
    with local(kind, vision_folder, "max_num_batched_tokens=21", "block_size=4", *settings) as pipeline:
        assert [tokens(ask(pipeline, *chat, max_tokens=NEW_TOKENS)) for chat in CHATS] == answers
        assert answer_all(pipeline, cache_salt="anew") == answers
        assert answer_all(pipeline) == answers
        again = ask(pipeline, *CHATS[0], max_tokens=1)
        assert cached_tokens(again.last(), next(iter(pipeline.stages))) > IMAGE_TOKENS
        assert_nothing_leaks(pipeline)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_loads_and_takes_pefts_adapter(tmp_path, vision_folder, answers, layout):
    model = transformers.AutoModelForImageTextToText.from_pretrained(vision_folder, dtype=torch.float32)
    torch.manual_seed(0)
    options = peft.LoraConfig(r=4, target_modules=r".*language_model.*\.(q|down)_proj", init_lora_weights=False)
    adapted = peft.get_peft_model(model, options)
    adapted.save_pretrained(tmp_path / "adapter")
    merged = shutil.copytree(vision_folder, tmp_path / "merged")
    adapted.merge_and_unload().save_pretrained(merged)
    adapted_answers = list(expected(merged, CHATS, NEW_TOKENS))
    assert adapted_answers != answers

    folder = copy_in_layout(vision_folder, tmp_path / "model", layout)
    with local("text", folder, f"lora_modules.tuned={tmp_path}/adapter") as pipeline:
        assert answer_all(pipeline) == answers
        assert answer_all(pipeline, lora="tuned") == adapted_answers


def test_pan_and_scan_follows_the_image_processors_config(tmp_path, small_vocabulary):
    options = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 32}
    folder = save_random_gemma3(tmp_path, small_vocabulary, **options)
    with local("text", folder) as pipeline:
        assert answer_all(pipeline) == list(expected(folder, CHATS, NEW_TOKENS, **options))
        prompt = result(ask(pipeline, *CHATS[0], tokenize=True)).stats["token_strs"]
    assert prompt.count("<image_soft_token>") == (1 + 3) * IMAGE_TOKENS


def test_an_image_token_in_a_system_message_is_refused(vision_folder):
    messages = [{"role": "system", "content": "<image_soft_token>"}, {"role": "user", "content": "Hi"}]
    with local("text", vision_folder) as pipeline, pytest.raises(RequestError, match="^messages: have the model's own"):
        ask(pipeline, messages, [drawing("red", 64, 64)]).last()


def test_the_norms_keep_one_plus_their_weight_exactly_in_bfloat16(text_folder):
    saved = load_file(text_folder / "model.safetensors")
    with local("text", text_folder, "dtype=bfloat16") as pipeline:
        assert len(tokens(pipeline.submit("A", max_tokens=2, ignore_eos=True, logprobs=0))) == 2
        model = pipeline.stages["ar"].parts.worker.runner.spec.model_runner.model
    norms = [module for module in model.modules() if isinstance(module, NormWeight)]
    assert len(norms) == 3 * 5 + 1
    for norm in norms:
        exact = [1 + saved[f"{source.layer}.weight"] for source in norm.sources]
        assert torch.equal(norm.values[0], torch.stack(exact))


def test_float16_is_refused(text_folder):
    with pytest.raises(StartError, match="^dtype: Gemma 3's activations overflow"):
        local("text", text_folder, "dtype=float16")
