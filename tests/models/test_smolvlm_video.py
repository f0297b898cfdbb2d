"""SmolVLM2's video input, against transformers."""

import json

import pytest
import torch
import transformers
from transformers.models.smolvlm import processing_smolvlm

from omni_backend.loading.checkpoint import CONFIGS, Checkpoint
from omni_backend.models.vision_lm.smolvlm_video import in_words
from tests.models.test_video_input import VIDEO, ask, clip, user
from tests.models.test_vision_lm import IMAGE, drawing, text
from tests.support.local import local, result
from tests.support.text import tokens_in
from tests.support.video_files import as_transformers_inputs

MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
# What the package num2words, which transformers calls, gives for these numbers.
WORDS = {1: "one", 3: "three", 19: "nineteen", 21: "twenty-one", 40: "forty", 100: "one hundred"}
WORDS |= {164: "one hundred and sixty-four"}


def test_a_number_of_frames_is_spelled_as_in_training():
    assert {number: in_words(number) for number in WORDS} == WORDS


def save_small_smolvlm2(folder):
    """Has the published tokenizer, template and layout, with tiles of 64 pixels and at most 21 frames."""
    for file in Checkpoint.locate(MODEL, CONFIGS).files(CONFIGS):
        (folder / file.name).write_bytes(file.read_bytes())
    config = transformers.AutoConfig.from_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config.text_config.update(sizes | {"num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.2})
    config.vision_config.update(sizes | {"image_size": 64, "initializer_range": 0.2})
    config.scale_factor = 2
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32).save_pretrained(folder)
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    settings |= {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 64}}
    settings["video_sampling"]["max_frames"] = 21
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    (folder / "processor_config.json").write_text(json.dumps({"image_seq_len": 4}))
    return folder


def check(folder, chats, monkeypatch, count):
    """Compares the prompt's tokens, and the log probabilities of the answer, since the frames are scaled apart."""
    monkeypatch.setattr(processing_smolvlm, "num2words", WORDS.__getitem__)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    with local("text", folder) as pipeline:
        for messages, videos in chats:
            media = as_transformers_inputs(videos)
            for metadata in media["video_metadata"]:
                metadata.duration = metadata.total_num_frames / metadata.fps
            prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
            inputs = processor(text=prompt, **media, do_sample_frames=True, return_tensors="pt")
            options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
            expected = model.generate(**inputs, max_new_tokens=count, **options)
            prompt_tokens = inputs.input_ids[0].tolist()
            assert result(ask(pipeline, messages, [], videos, tokenize=True)).stats["tokens"] == prompt_tokens
            (found,) = result(ask(pipeline, messages, [], videos, max_tokens=count)).logprobs
            assert tokens_in(found) == expected.sequences[0, len(prompt_tokens) :].tolist()
            logprobs = [float(logits.log_softmax(1).max()) for logits in expected.logits]
            assert [next(iter(entry.values()))["logprob"] for entry in found] == pytest.approx(logprobs, abs=0.03)


def test_a_small_model_equals_transformers(tmp_path, monkeypatch):
    chats = [
        ([user(VIDEO, text("What moves?"))], [clip(27, 96, 64)]),
        ([user(text("See "), VIDEO, text(" now."))], [clip(130, 50, 86, fps=2)]),  # Its ends are skipped.
        ([user(VIDEO)], [clip(2, 64, 64)]),
    ]
    check(save_small_smolvlm2(tmp_path), chats, monkeypatch, count=4)


def test_videos_and_images_keep_their_order_and_a_users_placeholder_is_text(tmp_path):
    parts = [text("A <video> "), VIDEO, IMAGE, text(" B "), VIDEO]
    with local("text", save_small_smolvlm2(tmp_path)) as pipeline:
        videos = [clip(2, 64, 64), clip(27, 96, 64)]
        prompt = result(ask(pipeline, [user(*parts)], [drawing("red", 64, 64)], videos, tokenize=True)).stats["prompt"]
    marks = ["A <video> You", "one frames", "<row_1_col_1>", " B You", "three frames"]
    assert sorted(marks, key=prompt.index) == marks


@pytest.mark.long
def test_the_published_model_equals_transformers(monkeypatch):
    chats = [([user(VIDEO, text("Describe this video."))], [clip(27, 320, 180)])]
    check(Checkpoint.locate(MODEL).folder, chats, monkeypatch, count=12)
