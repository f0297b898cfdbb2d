"""Chats about images, against transformers' processor and model."""

import base64
import io
import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageDraw

from omni_backend.config.settings import DEFAULT_MODEL
from omni_backend.errors import RequestError
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.models.registry import kind_of_model
from tests.support.local import assert_nothing_leaks, cached_tokens, chat, local, result, tokens
from tests.support.text import words

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QWEN_TEMPLATE = """{% for m in messages %}<|im_start|>{{ m.role }} {% for part in m.content %}
{{- part.text if part.type == 'text' else '<|vision_start|><|' + part.type + '_pad|><|vision_end|>' }}
{%- endfor %}<|im_end|>
{%- endfor %}{% if add_generation_prompt %}<|im_start|>assistant{% endif %}"""
IMAGE = {"type": "image"}


def text(content):
    return {"type": "text", "text": content}


def drawing(colour, width, height):
    image = Image.fromarray(np.random.default_rng(width).integers(200, 255, (height, width, 3), np.uint8))
    ImageDraw.Draw(image).ellipse((width // 4, height // 4, 3 * width // 4, 3 * height // 4), colour)
    return image


CHATS = [
    ([{"role": "user", "content": [IMAGE, text("What colour is the shape?")]}], [drawing("red", 200, 70)]),
    ([{"role": "user", "content": [IMAGE, text("What colour is the shape?")]}], [drawing("blue", 200, 70)]),
    ([{"role": "user", "content": [text("Name a fruit.")]}], []),
    (
        [
            {"role": "user", "content": [text("See "), IMAGE, text(" first.")]},
            {"role": "assistant", "content": [text("Yes.")]},
            {"role": "user", "content": [text("And how does this differ?"), IMAGE]},
        ],
        [drawing("green", 40, 150), drawing("black", 160, 64)],
    ),
]


def save_random_qwen3_vl(folder, vocabulary=DEFAULT_MODEL):
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(vocabulary)
    marks = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    tokenizer.add_tokens(marks, special_tokens=True)
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "initializer_range": 0.2}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    config = transformers.Qwen3VLConfig(
        text_config=sizes
        | {"vocab_size": len(tokenizer), "num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2}
        | {"head_dim": 16, "max_position_embeddings": 512, "rope_parameters": rope, "eos_token_id": 2},
        vision_config=sizes | {"depth": 3, "num_heads": 2, "out_hidden_size": 64, "deepstack_visual_indexes": [0, 1]},
        tie_word_embeddings=True,
        **dict(zip(names, tokenizer.convert_tokens_to_ids(marks), strict=True)),
    )
    transformers.Qwen3VLForConditionalGeneration(config).save_pretrained(folder)
    images = transformers.Qwen2VLImageProcessorPil(patch_size=16, size={"shortest_edge": 64**2, "longest_edge": 256**2})
    video = transformers.Qwen3VLVideoProcessor()
    transformers.Qwen3VLProcessor(images, tokenizer, video, chat_template=QWEN_TEMPLATE).save_pretrained(folder)
    return folder


def smolvlm(folder, side):
    """On its real weights. An image is scaled to `side`, and cut into tiles of 512."""
    for file in Checkpoint.locate(SMOLVLM).folder.iterdir():
        (folder / file.name).symlink_to(file)
    settings = json.loads((file := folder / "preprocessor_config.json").read_text())
    file.unlink()
    file.write_text(json.dumps(settings | {"size": {"longest_edge": side}}))
    return folder


def expected(folder, chats, count, **image_options):
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    processor.image_processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    for messages, images in chats:
        prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = processor(text=prompt, images=images or None, return_tensors="pt", **image_options)
        yield model.generate(**inputs, max_new_tokens=count, do_sample=False)[0, inputs.input_ids.shape[1] :].tolist()


def ask(pipeline, messages, images, **options):
    files = [io.BytesIO() for _ in images]
    for image, file in zip(images, files, strict=True):
        image.save(file, "PNG")
    return chat(
        pipeline, messages, [base64.b64encode(file.getvalue()) for file in files], temperature=0, logprobs=0, **options
    )


def check(kind, folder, chats, *settings):
    wanted = list(expected(folder, chats, 8))
    assert wanted[0] != wanted[1] and kind_of_model(str(folder)) == "text"
    with local(kind, folder, *settings) as pipeline:
        assert [tokens(ask(pipeline, *each, max_tokens=8)) for each in chats] == wanted
        assert cached_tokens(ask(pipeline, *chats[0], max_tokens=1).last(), next(iter(pipeline.stages))) >= 16
        assert [*map(tokens, [ask(pipeline, *each, max_tokens=8, cache_salt="anew") for each in chats])] == wanted
        assert_nothing_leaks(pipeline)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return save_random_qwen3_vl(tmp_path_factory.mktemp("qwen3_vl"))


@pytest.mark.parametrize(("kind", "kernels"), [("text", "auto"), ("text-split", "torch")])
def test_qwen3_vl_alone_and_in_a_batch_whose_steps_cut_the_images(qwen, kind, kernels):
    check(kind, qwen, CHATS, "max_num_batched_tokens=11", f"kernels={kernels}")


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("side", "chats"), [(512, 3), pytest.param(1024, 4, marks=pytest.mark.long)])
def test_smolvlm_alone_and_in_a_batch(tmp_path, side, chats):
    check("text", smolvlm(tmp_path, side), CHATS[:chats])


def test_a_config_may_leave_the_end_of_an_answer_to_the_generation_config(qwen, tmp_path):
    folder = shutil.copytree(qwen, tmp_path / "qwen")
    config = json.loads((folder / "config.json").read_text())
    del config["text_config"]["eos_token_id"]
    (folder / "config.json").write_text(json.dumps(config))
    with local("text", folder) as pipeline:
        assert len(tokens(ask(pipeline, *CHATS[0], max_tokens=2))) == 2


def test_a_users_image_placeholder_is_text(qwen):
    parts = [text("<|image_pad|> is <|vision_"), IMAGE, text("end|> not one")]
    with local("text", qwen) as pipeline:
        asked = ask(pipeline, [{"role": "user", "content": parts}], [drawing("red", 32, 32)], tokenize=True)
        stats = result(asked).stats
    image_tokens = stats["token_strs"].count("<|image_pad|>")
    image = f"<|vision_start|>{'<|image_pad|>' * image_tokens}<|vision_end|>"
    assert f"<|image_pad|> is <|vision_{image}end|> not one" in stats["prompt"]
    assert stats["token_strs"].count("<|vision_end|>") == 1


def test_an_image_is_encoded_over_several_steps_and_once_for_all_outputs(qwen):
    with local("text", qwen, "max_num_batched_tokens=24") as pipeline:
        runner = pipeline.stages["ar"].parts.worker.runner
        blocks = runner._encoder.modules[0].blocks
        events = []
        for block in blocks:
            block.register_forward_pre_hook(lambda *_: events.append("block"))
        advance = runner.advance_encoder
        runner.advance_encoder = lambda *arguments: (events.append("step"), advance(*arguments))
        ask(pipeline, "Hi", [drawing("red", 256, 256)], max_tokens=1).last()
        assert events == ["step", "block"] * len(blocks)
        ask(pipeline, words(20), [drawing("blue", 256, 256)], max_tokens=1, n=2).last()
        assert events.count("block") == 2 * len(blocks)


def test_a_fault_in_the_encoder_ends_only_its_request(qwen):
    with local("text", qwen) as pipeline:
        block = pipeline.stages["ar"].parts.worker.runner._encoder.modules[0].blocks[1]
        block.register_forward_pre_hook(lambda *_: 1 / 0)
        neighbour = ask(pipeline, "Hi", [], max_tokens=64, ignore_eos=True)
        with pytest.raises(RequestError, match="ZeroDivisionError"):
            ask(pipeline, "Hi", [drawing("red", 64, 64)]).last()
        assert len(tokens(neighbour)) == 64
        assert_nothing_leaks(pipeline)


def test_what_cannot_be_read_is_refused(qwen):
    system_mark = [{"role": "system", "content": "<|image_pad|>"}]
    with local("text", qwen, "max_model_len=32") as pipeline:
        for messages, images, message in (
            (system_mark, [drawing("red", 64, 64)], "messages: have the model's own mark"),
            ("Hi", [drawing("red", 256, 256)], "image: takes the prompt to over 64 tokens, and max_model_len is 32"),
        ):
            with pytest.raises(RequestError, match=f"^{message}"):
                ask(pipeline, messages, images).last()
