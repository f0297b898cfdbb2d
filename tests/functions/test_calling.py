"""What a function gets and may return, without a worker process."""

import asyncio
import io
import itertools
import wave
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import av
import numpy as np
import pydantic
import pytest
import torch
from numpy.typing import NDArray
from PIL import Image

from omni_backend import Audio, Message, Video
from omni_backend.config.params import TextParams
from omni_backend.config.query import Query
from omni_backend.config.signature import Type
from omni_backend.config.values import Chat, Files, Json, Tensor, Text
from omni_backend.errors import Code
from omni_backend.functions import calling
from omni_backend.functions.annotations import declaration_of
from omni_backend.messages import Add, Values

PIXELS = np.random.default_rng(0).integers(0, 256, (18, 26, 3), np.uint8)


def add(arguments=None, formats=None, **inputs):
    return Add("id", Query(TextParams(), seed=0), 0.0, inputs=inputs, arguments=arguments or {}, formats=formats or {})


def call(function, *adds, sent=None):
    declaration = declaration_of(function)
    sent = [] if sent is None else sent
    made = calling.FunctionCall("s", function, declaration, adds, lambda index, payload: sent.append(payload))
    return asyncio.run(made.run_async()) if declaration.is_async else made.run(lambda: True)


def returning(annotation, result):
    def function():
        return result

    function.__annotations__["return"] = annotation
    return function


def image_value(file_format="png", count=1, **options):
    file = io.BytesIO()
    Image.fromarray(PIXELS).save(file, file_format, **options)
    return Files(Type.IMAGE, (file.getvalue(),) * count)


def opened(outcome):
    return Image.open(io.BytesIO(outcome.values["image"].files[0]))


def same_image(image: Image.Image) -> Image.Image:
    return image


def test_an_image_comes_upright_and_goes_in_the_format_that_was_asked_for():
    exif = Image.Exif()
    exif[0x0112] = 6  # turned by a quarter
    [turned] = call(same_image, add(image=image_value("webp", lossless=True, exif=exif)))
    assert opened(turned).format == "PNG" and np.array_equal(opened(turned), np.rot90(PIXELS, -1))
    opened(turned).verify()

    clear = returning(Image.Image, Image.new("RGBA", (4, 4)))
    assert opened(*call(clear, add())).getpixel((0, 0)) == (0, 0, 0, 0)
    jpeg = opened(*call(clear, add(formats={"image": "jpeg"})))
    assert (jpeg.format, jpeg.getpixel((0, 0))) == ("JPEG", (255, 255, 255))


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L"])
@pytest.mark.parametrize("size", [(1, 1), (1, 3000), (3, 3), (4, 3), (700, 500)])
def test_a_png_keeps_its_mode_and_pixels_even_if_they_do_not_compress(mode, size):
    noise = np.random.default_rng(0).bytes(size[0] * size[1] * len(mode))
    image = opened(*call(returning(Image.Image, Image.frombytes(mode, size, noise)), add()))
    assert (image.mode, image.size, image.tobytes()) == (mode, size, noise)


def test_a_bad_input_fails_only_its_own_request_of_a_batch():
    def widths(image: list[Image.Image]) -> list[int]:
        return [each.width for each in image]

    values = [Files(Type.IMAGE, (b"junk",)), image_value(), image_value(count=2)]
    junk, good, several = call(widths, *(add(image=value) for value in values))
    assert good.values == {"json": Json("26")}
    assert (junk.code, junk.details.field) == (Code.INVALID_ARG, "image")
    assert several.message == "image: has 2 files, and the stage takes one"


def test_audio_keeps_its_rate_and_samples():
    def reverse(audio: Audio) -> Audio:
        return Audio(audio.samples[::-1], audio.rate)

    samples = np.arange(-300, 300, dtype="<i2") * 50
    files = []
    for piece in (samples[:100], samples[100:]):
        file = io.BytesIO()
        with wave.open(file, "wb") as writer:
            writer.setparams((1, 2, 22_050, 0, "NONE", ""))
            writer.writeframes(piece.tobytes())
        files.append(file.getvalue())
    [outcome] = call(reverse, add(audio=Files(Type.AUDIO, tuple(files))))
    with wave.open(io.BytesIO(outcome.values["audio"].files[0])) as reader:
        assert (reader.getframerate(), reader.readframes(1000)) == (22_050, samples[::-1].tobytes())


def test_a_video_keeps_its_frames_and_rate():
    def reverse(video: Video) -> Video:
        return Video(video.frames[::-1], video.fps)

    frames = np.stack([PIXELS // divisor for divisor in (1, 2, 3)])
    [made] = call(returning(Video, Video(frames, 10)), add(formats={"video": "apng"}))
    [outcome] = call(reverse, add(formats={"video": "apng"}, video=made.values["video"]))
    with av.open(io.BytesIO(outcome.values["video"].files[0])) as container:
        decoded = list(container.decode(video=0))
    assert np.array_equal([frame.to_ndarray(format="rgb24") for frame in decoded], frames[::-1])
    assert decoded[1].time == pytest.approx(0.1)
    [mp4] = call(reverse, add(video=made.values["video"]))
    assert b"ftyp" in mp4.values["video"].files[0][:16]


@dataclass
class Several:
    passed: bool
    doubled: NDArray[np.float32]
    messages: list[Message]
    note: str | None


def several(
    values: NDArray[np.float32],
    tags: Sequence[str],
    messages: list[Message],
    note: str | None,
    mode: Literal["system", "user"] = "user",
) -> Several:
    values *= 2
    return Several(values.sum() > 0, values, [Message(mode, tags[0]), *messages], note)


def test_a_dataclass_gives_several_outputs_and_inputs_are_checked():
    question = Message("user", "why?")
    inputs = {"values": Tensor.of(np.ones(2, np.float32)), "tags": Json('["a"]'), "messages": Chat((question,))}
    [outcome] = call(several, add({"mode": "system"}, **inputs))
    assert outcome.values == {
        "passed": Json("true"),
        "doubled": Tensor.of(np.full(2, 2, np.float32)),
        "messages": Chat((Message("system", "a"), question)),
    }
    wrong = {"tags": Json("[1]"), "values": Tensor.of(np.ones(2)), "mode": None}
    for field, value in wrong.items():
        [error] = call(several, add(**inputs | {field: value}) if value else add({"mode": "x"}, **inputs))
        assert (error.code, error.details.field) == (Code.INVALID_ARG, field)


class Label(pydantic.BaseModel):
    name: str = pydantic.Field(alias="Name", max_length=5)


ONES = Tensor.of(np.ones(2, np.float32))
CONVERTED = {
    "gradient": (torch.Tensor, torch.ones(2, requires_grad=True), ONES),
    "bfloat16": (NDArray[np.float32], torch.ones(2, dtype=torch.bfloat16), ONES),
    "scalar as tensor": (np.ndarray, np.float32(1), Tensor.of(np.array(1, np.float32))),
    "scalar": (np.float32, np.float32(0.5), Json("0.5")),
    "verdict": (bool, torch.tensor(1) > 2, Json("false")),
    "nested": (dict[str, object], {"a": torch.ones(1), "b": np.int64(2)}, Json('{"a":[1.0],"b":2}')),
    "pydantic": (list[Label], [Label(Name="cat")], Json('[{"Name":"cat"}]')),
}


@pytest.mark.parametrize("name", CONVERTED)
def test_a_result_may_have_the_types_of_common_libraries(name):
    annotation, result, expected = CONVERTED[name]
    [outcome] = call(returning(annotation, result), add())
    assert list(outcome.values.values()) == [expected]


def test_an_input_may_be_a_torch_tensor_or_a_pydantic_model():
    def describe(values: torch.Tensor, label: Label) -> str:
        return f"{label.name} {values.dtype} {values.sum()}"

    [outcome] = call(describe, add(values=ONES, label=Json('{"Name": "cat"}')))
    assert outcome.values == {"text": Text("cat torch.float32 2.0")}
    [error] = call(describe, add(values=ONES, label=Json('{"Name": "a secret"}')))
    assert error.code is Code.INVALID_ARG
    assert error.message == "label: Label.Name: String should have at most 5 characters"
    [error] = call(describe, add(values=Tensor("BYTES", (1,), elements=(b"",)), label=Json('{"Name": "cat"}')))
    assert (error.code, error.details.field) == (Code.INVALID_ARG, "values")


def words(text: str) -> Iterator[str]:
    yield from text.split()


async def words_async(text: str) -> AsyncIterator[str]:
    for word in text.split():
        yield word


@pytest.mark.parametrize("function", [words, words_async])
@pytest.mark.parametrize("count", [0, 2])
def test_a_generator_ends_with_an_empty_piece_that_replaces_the_rest_of_an_earlier_attempt(function, count):
    assert call(function, add(text=Text("word " * count))) == [Values({}, piece=count)]


WRONG = {
    "none": (str, None, "output text must be of the type str, not NoneType"),
    "surrogate": (str, "\ud800", "not valid Unicode"),
    "image": (Image.Image, PIXELS, "must be of the type Image, not ndarray"),
    "mode": (Image.Image, Image.fromarray(np.full((2, 2), 200, np.int32)), "has the mode I, whose range is unknown"),
    "bool": (bool, "no", "output passed does not fit"),
    "nothing": (None, False, "must be None, not bool"),
    "dataclass": (Several, {}, "must be of the type Several, not dict"),
    "datatype": (NDArray[np.float32], np.ones(1), "must have the datatype FP32, not FP64"),
    "stereo": (Audio, Audio(np.zeros((2, 9), np.float32), 16_000), "with one axis"),
    "message": (list[Message], [Message("user", None)], "has a wrong Message"),
    "json": (dict, {"a": object()}, "cannot hold"),
    "iterator": (Iterator[str], "text", "must be an iterator, not str"),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_result_is_a_clear_error(name):
    annotation, result, cause = WRONG[name]
    [error] = call(returning(annotation, result), add())
    assert error.code is Code.INTERNAL and error.message.startswith("stage s: ") and cause in error.message


def endless() -> Iterator[str]:
    yield from itertools.repeat("word ")


async def endless_async() -> AsyncIterator[str]:
    while True:
        yield "word "


@pytest.mark.parametrize("function", [endless, endless_async])
@pytest.mark.parametrize("limit", ["MAX_PIECES", "MAX_OUTPUT_BYTES"])
def test_an_endless_generator_is_stopped(function, limit, monkeypatch):
    monkeypatch.setattr(calling, limit, 100)
    sent = []
    [error] = call(function, add(), sent=sent)
    assert "more than" in error.message and 0 < len(sent) <= 100
    assert [(each.piece, each.values) for each in sent[:2]] == [(piece, {"text": Text("word ")}) for piece in (0, 1)]
