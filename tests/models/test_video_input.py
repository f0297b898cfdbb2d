"""Chats about videos, against transformers' processors and models."""

import base64
import json
import shutil
import threading
from functools import partial

import pytest
import torch
import transformers

from omni_backend.errors import RequestError
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.ops.device import Placement
from omni_backend.runners import qwen_video, video_prompt
from tests.models import test_qwen3_omni as omni
from tests.models.test_qwen3_vl_moe import save_in_layout
from tests.models.test_vision_lm import IMAGE, drawing, save_random_qwen3_vl, text
from tests.support import qwen3_5
from tests.support.gemma3 import save_random_gemma3
from tests.support.local import assert_nothing_leaks, cached_tokens, local, result, tokens
from tests.support.text import save_random_model
from tests.support.video_files import as_transformers_inputs, moving_square, video_file, video_with_times

VIDEO = {"type": "video"}
CPU = Placement(torch.device("cpu"), torch.float32, threads=1)
SMALL_VIDEOS = {"shortest_edge": 64**2, "longest_edge": 256**2}


def clip(frames, width, height, fps=10, seed=0, **options):
    return video_file(moving_square(frames, width, height, seed), fps, **options)


def user(*parts):
    return {"role": "user", "content": list(parts)}


# Each chat's messages, images and videos. These sizes need no scaling, where Pillow and torchvision round apart.
CHATS = [
    ([user(VIDEO, text("What moves?"))], [], [clip(27, 96, 64)]),
    ([user(VIDEO, text("What moves?"))], [], [clip(27, 96, 64, seed=1)]),
    (
        [
            user(text("See "), VIDEO, IMAGE, text(" first.")),
            {"role": "assistant", "content": [text("Yes.")]},
            user(IMAGE, VIDEO, text("And these?")),
        ],
        [drawing("green", 40, 150), drawing("black", 160, 64)],
        [clip(3, 32, 96, fps=25), clip(40, 64, 64, fps=12)],
    ),
]


def save_qwen3_vl_for_video(folder, vocabulary, save=save_random_qwen3_vl):
    save(folder, vocabulary)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    processor.video_processor = transformers.Qwen3VLVideoProcessor(size=SMALL_VIDEOS)
    processor.save_pretrained(folder)
    return folder


def expected_answers(folder, chats):
    """Returns the prompt's tokens and the answer's, for each chat."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    processor.image_processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    answers = []
    for messages, images, videos in chats:
        prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = processor(text=prompt, images=images or None, **as_transformers_inputs(videos), return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=8, do_sample=False)[0].tolist()
        length = inputs.input_ids.shape[1]
        answers.append((output[:length], output[length:]))
    return answers


def ask(pipeline, messages, images, videos, **options):
    tensors = {"text_input": [], "messages": [json.dumps(messages).encode()], "video": [*map(base64.b64encode, videos)]}
    options = {"temperature": 0, "logprobs": 0, "max_tokens": 8} | options
    return pipeline.submit("", [*map(omni.png, images)], tensors=tensors, **options)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory, small_vocabulary):
    return save_qwen3_vl_for_video(tmp_path_factory.mktemp("qwen3_vl"), small_vocabulary)


@pytest.fixture(scope="module")
def pipeline(qwen):
    with local("text", qwen) as pipeline:
        yield pipeline
        assert_nothing_leaks(pipeline)


@pytest.mark.parametrize("kind", ["text", "text-split"])
def test_qwen3_vl_equals_transformers_alone_in_a_batch_and_on_a_prefix_hit(qwen, kind):
    prompts, answers = map(list, zip(*expected_answers(qwen, CHATS), strict=True))
    assert prompts[0] == prompts[1]
    assert answers[0] != answers[1]  # so a prefix cache that ignored the video's content would fail
    with local(kind, qwen, "max_num_batched_tokens=11") as pipeline:
        assert [result(ask(pipeline, *chat, tokenize=True)).stats["tokens"] for chat in CHATS] == prompts
        assert [tokens(ask(pipeline, *chat)) for chat in CHATS] == answers
        again = ask(pipeline, *CHATS[0]).last()
        assert cached_tokens(again, next(iter(pipeline.stages))) >= len(prompts[0]) - 16
        assert tokens(ask(pipeline, *CHATS[0])) == answers[0]
        assert [*map(tokens, [ask(pipeline, *chat, cache_salt="anew") for chat in CHATS])] == answers
        assert_nothing_leaks(pipeline)


@pytest.mark.parametrize(
    "save",
    [qwen3_5.save_with_vision, partial(save_in_layout, layout="published")],
    ids=["qwen3_5", "qwen3_vl_moe"],
)
def test_another_model_with_the_same_encoder_equals_transformers(tmp_path, small_vocabulary, save):
    folder = save_qwen3_vl_for_video(tmp_path, small_vocabulary, save)
    answers = [answer for _, answer in expected_answers(folder, CHATS)]
    with local("text", folder) as pipeline:
        assert [*map(tokens, [ask(pipeline, *chat) for chat in CHATS])] == answers


def test_a_variable_frame_rate_gives_the_frames_and_times_of_a_constant_one(qwen):
    frames = moving_square(12, 64, 64)
    variable = video_with_times(frames, [*range(0, 1000, 100), 3000, 4900])
    constant = video_file(frames[[*range(10), *[9] * 20, *[10] * 19, 11]])
    vision_config = transformers.AutoConfig.from_pretrained(qwen).vision_config
    processor = qwen_video.Qwen3VLVideoProcessor(Checkpoint(qwen), vision_config)
    found, expected = (processor.read(0, file, tokens_before=0, max_model_len=1000) for file in (variable, constant))
    assert found.seconds == expected.seconds
    for ours, theirs in zip(found.groups, expected.groups, strict=True):
        assert (ours.features.float() - theirs.features).abs().mean() < 6


def assert_same_patches(ours, file, theirs):
    video = ours.read(0, file, tokens_before=0, max_model_len=1 << 20)
    grid = video.groups[0].grid[0].tolist()
    assert [len(video.groups), *grid[1:]] == theirs["video_grid_thw"][0].tolist()
    patches = torch.cat([ours.patches(group, CPU) for group in video.groups])
    levels = (patches - theirs["pixel_values_videos"]).abs() * max(ours.settings["image_std"]) * 255
    assert levels.max() < 2.5


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"size": SMALL_VIDEOS, "fps": 5, "max_frames": 9, "image_mean": [0.1, 0.2, 0.3]},
        {
            "size": {"shortest_edge": 32**2, "longest_edge": 1 << 24},
            "cap_pixels_per_frame": True,
            "max_video_tokens": 6,
        },
    ],
    ids=["defaults", "sampling", "cap"],
)
def test_qwen3_vls_frames_are_sampled_and_scaled_as_in_transformers(tmp_path, settings):
    theirs = transformers.Qwen3VLVideoProcessor(**settings)
    (tmp_path / "video_preprocessor_config.json").write_text(json.dumps(settings))
    ours = qwen_video.Qwen3VLVideoProcessor(Checkpoint(tmp_path), transformers.Qwen3VLConfig().vision_config)
    for file in (clip(2, 200, 120), clip(53, 170, 300, fps=15), clip(31, 24, 18, fps=3)):
        assert_same_patches(ours, file, theirs(**as_transformers_inputs([file]), return_tensors="pt"))


def omni_inputs(videos):
    return as_transformers_inputs(videos) | {"do_sample_frames": True, "fps": 2}


def test_qwen3_omnis_frames_are_sampled_and_scaled_as_in_transformers(qwen_folder, stock_qwen):
    ours = qwen_video.Qwen3OmniVideoProcessor(
        Checkpoint(qwen_folder), stock_qwen.model.config.thinker_config.vision_config
    )
    for file in (clip(3, 200, 120), clip(53, 170, 300, fps=15), clip(4, 1280, 720)):
        assert_same_patches(
            ours, file, stock_qwen.processor(text="<|video_pad|>", **omni_inputs([file]), return_tensors="pt")
        )


def test_qwen3_omnis_text_and_speech_equal_transformers(qwen_folder, stock_qwen):
    # With a width of 32 tokens, the position after the first video follows its columns, and after the second its times.
    videos = [clip(4, 512, 256, sound=True), clip(45, 368, 368)]
    image = drawing("red", 48, 80)
    messages = [user(VIDEO, IMAGE, VIDEO, text("what moves?"))]
    expected = stock_qwen.answer(messages, [image], frames=8, **omni_inputs(videos))
    options = {"voice": "ethan", "max_tokens": 12, "max_audio_tokens": 8, "stream": True}
    with local("speech", qwen_folder) as pipeline:
        omni.check(ask(pipeline, messages, [image], videos, **options), expected)
        last = omni.check(ask(pipeline, messages, [image], videos, **options), expected)[-1]
        assert_nothing_leaks(pipeline)
    assert cached_tokens(last, "thinker") > 3000
    warning, cut = json.loads(last["stats"][0])["warnings"]
    assert cut == "max_audio_tokens: the audio was cut after 8 frames"
    assert warning.startswith("video[0]: its sound is not read")


def test_a_video_is_decoded_beside_other_requests_and_once_for_all_outputs(pipeline, monkeypatch):
    calls = []
    released = threading.Event()
    read_frames = video_prompt.read_frames

    def slowly(*arguments):
        calls.append(arguments)
        assert released.wait(60)
        return read_frames(*arguments)

    monkeypatch.setattr(video_prompt, "read_frames", slowly)
    waiting = [ask(pipeline, *CHATS[0], n=2) for _ in range(5)]
    assert len(tokens(ask(pipeline, [user(IMAGE)], [drawing("red", 64, 64)], [], timeout=30))) == 8
    released.set()
    assert [len(result(responses).texts) for responses in waiting] == [2] * 5
    assert len(calls) == 5


def test_a_video_that_does_not_fit_is_refused_before_it_is_decoded(qwen, monkeypatch):
    monkeypatch.setattr(video_prompt, "read_frames", None)
    with local("text", qwen, "max_model_len=16") as pipeline:
        with pytest.raises(RequestError, match=r"video\[0\]: its 6 frames of 96x64 take the prompt to over 18 tokens"):
            ask(pipeline, *CHATS[0]).last()
        monkeypatch.setattr(video_prompt, "MAX_SAMPLED_PIXELS", 1000)
        with pytest.raises(RequestError, match="the limit is 1000 pixels in all"):
            ask(pipeline, *CHATS[0], truncation="auto").last()


def test_a_bad_request_is_refused(pipeline):
    messages, _, videos = CHATS[0]
    system_mark = {"role": "system", "content": "<|video_pad|>"}
    for responses, message in (
        (ask(pipeline, messages, [], [b"text"]), r"video\[0\]: is not an MP4"),
        (ask(pipeline, messages, [], videos * 5), "video: there are 5, and the limit is 4"),
        (ask(pipeline, messages, [], []), r"messages\[0\].content: has more parts of the type video"),
        (ask(pipeline, [system_mark, *messages], [], videos), "messages: have the model's own mark"),
        (pipeline.submit("Hi", tensors={"video": [base64.b64encode(videos[0])]}), "video: needs messages"),
    ):
        with pytest.raises(RequestError, match=f"^{message}"):
            responses.last()


def test_a_model_or_a_template_without_video_refuses_it(qwen, tmp_path, small_vocabulary):
    shutil.copytree(qwen, tmp_path / "template")
    (tmp_path / "template/chat_template.jinja").write_text("{{ messages[0].content[-1].text }}")
    for folder, message in (
        (save_random_model(tmp_path / "llama", "llama", small_vocabulary), "video: this model reads only text"),
        (save_random_gemma3(tmp_path / "gemma", small_vocabulary), "video: is not supported for this model"),
        (tmp_path / "template", "messages: have an image or a video where the model's chat template takes none"),
    ):
        with local("text", folder) as pipeline, pytest.raises(RequestError, match=f"^{message}"):
            ask(pipeline, *CHATS[0]).last()
