"""Video pipelines on the diffusers backend. test_steps.py compares their frames with diffusers'."""

import base64
import io
from contextlib import suppress
from unittest import mock

import av
import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from omni_backend.errors import Code, RequestError, StartError
from omni_backend.media.video import Sound, encode_video
from omni_backend.models.diffusers_backend import kind_of_class, runner
from omni_backend.models.diffusers_backend.classes import USUAL_ARGUMENTS, image_classes, video_classes
from omni_backend.models.diffusers_backend.video_options import FRAMES_ARGUMENTS
from omni_backend.models.registry import kind_of_model
from tests.families import dit, whole
from tests.support.diffusers_stage import SMALL_VIDEO, progress
from tests.support.local import local, result
from tests.support.pictures import noise_png

PHOTO = Image.open(io.BytesIO(noise_png(96, 64, 1)))


def opened(responses):
    return av.open(io.BytesIO(base64.b64decode(responses.last()["video_output"][0])))


def sound_of(container):
    """As [channels, samples], at 48 kHz."""
    frames = list(container.decode(audio=0))
    assert {frame.sample_rate for frame in frames} == {48_000}
    return np.concatenate([frame.to_ndarray() for frame in frames], axis=1)


def test_ltx_2_s_file_has_its_sound(running):
    """A random vocoder's noise does not survive a lossy codec, so the samples are compared before they are encoded."""
    served = running("ltx2")
    requests = [("a cat", {"seed": seed, "output_format": "mp4", "fps": 12}) for seed in (1, 2)]
    with mock.patch.object(runner, "encode_video", wraps=encode_video) as encoding:
        files = [opened(responses) for responses in served.together(*requests)]
    sounds = [call.args[3] for call in encoding.call_args_list]
    for seed, container, sound in zip((1, 2), files, sounds, strict=True):
        stock = whole.stock_output(served.folder, "a cat", seed, **SMALL_VIDEO, frame_rate=12)["audio"][0]
        assert sound.rate == 24_000 and torch.allclose(sound.samples, stock, atol=1e-6)
        assert container.streams.video[0].average_rate == 12
        assert sound_of(container).shape == pytest.approx((2, 2 * stock.shape[1]), rel=0.05)
    assert not torch.allclose(sounds[0].samples, sounds[1].samples, atol=1e-5)


@pytest.mark.parametrize("file_format", ["mp4", "webm"])
def test_a_file_keeps_each_channel_s_tone(file_format):
    def tones(rate):
        return 0.5 * torch.sin(2 * torch.pi * torch.tensor([[440.0], [660.0]]) * torch.arange(rate) / rate)

    file = encode_video(torch.zeros(3, 8, 32, 32), file_format, 8, Sound(tones(24_000), 24_000))
    with av.open(io.BytesIO(file)) as container:
        found = sound_of(container)
    middle = slice(4800, 43_200)
    assert np.abs(found[:, middle] - tones(48_000).numpy()[:, middle]).mean() < 0.02
    assert len(dit.frames_of(file)) == 8


def test_a_format_without_sound_gets_a_warning(running):
    assert result(running("ltx2").submit("a cat")).stats["warnings"] == [
        "output_format: apng has no sound, so this model's sound is left out"
    ]


@pytest.mark.parametrize("name", ["ltx2", "cogvideox-image"])
def test_a_video_from_an_image_equals_the_stock_pipeline_s(running, name):
    served = running(name)
    found = dit.drawn(served.submit("a cat", images=[PHOTO]))
    assert dit.largest_error(found, served.expected_frames("a cat", image=PHOTO)) <= 2
    assert dit.largest_error(found, served.expected_frames("a cat", image=PHOTO.rotate(180))) > 4


def test_the_size_the_length_and_the_rate_are_the_model_s_unless_they_are_given(running):
    served = running("cogvideox")
    with opened(served.pipeline.submit("a cat", num_inference_steps=1)) as container:
        video = container.streams.video[0]
        assert (video.width, video.height, video.frames, video.average_rate) == (48, 32, 9, 8)
    with opened(served.pipeline.submit("a cat", num_inference_steps=1, seconds=2)) as container:
        assert container.streams.video[0].frames == 17
    with opened(running("modular-wan").submit("a cat", output_format="mp4")) as container:
        assert container.streams.video[0].average_rate == 16


def test_a_step_of_several_denoiser_calls_counts_once(running):
    assert progress(running("ltx2").submit("a cat", stream=True)) == [(1, 3), (2, 3)]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("ltx2", {"height": 48}, "height: must be a multiple of 32"),
        ("hunyuan-video", {"width": 40}, "width: must be a multiple of 16"),
        ("modular-wan", {"width": 40}, "width: must be a multiple of 16"),
        ("cogvideox", {"images": [PHOTO]}, "image: this model takes no input images"),
        ("cogvideox-image", {}, "image: this model needs one"),
        ("ltx2", {"images": [PHOTO, PHOTO]}, "image: this model takes one, not 2"),
        ("ltx2", {"width": 4096, "height": 4096}, "num_frames: makes 9 frames, and the limit at this size is 4"),
    ],
    ids=range(7),
)
def test_a_video_that_cannot_be_made_is_refused(running, name, options, message):
    with pytest.raises(RequestError, match=message) as caught:
        running(name).submit("a cat", **options).last()
    assert caught.value.code is Code.INVALID_ARG


@pytest.mark.parametrize("name", ["sdxl", "ltx2", "modular-sdxl", "modular-wan"])
def test_a_checkpoint_chooses_its_kind_and_the_other_kind_refuses_it(folder_of, name):
    kind = whole.kind_of(name)
    assert kind_of_model(str(folder_of(name))) == kind
    with pytest.raises(StartError, match=f"it belongs in the {kind} pipeline"):
        local("image" if kind == "video" else "video", folder_of(name))


def modular_blocks():
    for name in dir(diffusers):
        if name.endswith("ModularPipeline") and (blocks_name := getattr(diffusers, name).default_blocks_name):
            yield name, getattr(diffusers, blocks_name)()


@pytest.mark.long
def test_the_name_of_each_class_that_is_served_tells_its_kind():
    served = {}
    for name in (name for name in dir(diffusers) if name.endswith("Pipeline")):
        for kind, classes in (("image", image_classes), ("video", video_classes)):
            with suppress(StartError):
                classes(getattr(diffusers, name))
                served[name] = kind
    for name, blocks in modular_blocks():
        needs_more = {each.name for each in blocks.inputs if each.required} - USUAL_ARGUMENTS - {"image"}
        if set(blocks.input_names) >= USUAL_ARGUMENTS and not needs_more:
            served[name] = "video" if set(blocks.input_names) & set(FRAMES_ARGUMENTS) else "image"
    assert len(served) > 60
    assert [name for name, kind in served.items() if kind_of_class(name) != kind] == []
