"""Tests the conversions between a pipeline's values and another Triton model's tensors."""

import io
import json
import wave

import numpy as np
import pytest
import soundfile
import yaml
from PIL import Image

from omni_backend.config.chat import Message
from omni_backend.config.graph import graph_of
from omni_backend.config.signature import Type
from omni_backend.config.values import Chat, Files, Tensor, Text
from omni_backend.errors import Code, RequestError, StartError
from omni_backend.functions.triton_tensors import TensorConverter
from omni_backend.messages import Add
from omni_backend.models.registry import open_pipeline

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)


def image_file(pixels=PIXELS, file_format="PNG", **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), file_format, **options)
    return file.getvalue()


def images(*files):
    return Files(Type.IMAGE, files)


def strings(*elements, shape=None):
    return Tensor("BYTES", shape or (len(elements),), elements=elements)


@pytest.fixture
def converter(tmp_path):
    def make(takes="BYTES[1]", source="text", gives="BYTES[1]", output="text_output", batched=False, gate=False):
        signature = {"inputs": {"X": takes}, "outputs": {"Y": gives, "UNUSED": "FP32[1]"}, "batched": batched}
        stage = {"triton_model": "theirs", "signature": signature, "inputs": {"X": f"request.{source}"}, "gate": gate}
        pipeline = {"name": "ours", "stages": {"call": stage}, "outputs": {output: "call.Y"}}
        (tmp_path / "ours.yaml").write_text(yaml.safe_dump(pipeline))
        return TensorConverter(open_pipeline(str(tmp_path / "ours.yaml")), "call")

    return make


def sent(converter, value):
    return converter.inputs(Add("id", None, 0.0, inputs={"X": value}))["X"]


def received(converter, tensor, **formats):
    return converter.values({"Y": tensor}, Add("id", None, 0.0, formats=formats))["Y"]


@pytest.mark.parametrize(
    "takes, batched, shape",
    [("BYTES[1]", False, (1,)), ("BYTES[-1]", True, (1, 1)), ("BYTES[1,-1]", False, (1, 1)), ("BYTES", False, (1,))],
)
def test_a_text_is_one_element_in_the_shape_that_the_config_asks_for(converter, takes, batched, shape):
    assert sent(converter(takes, batched=batched), Text("größe\0")) == strings("größe\0".encode(), shape=shape)


def test_a_clients_image_is_sent_upright_as_pixels_or_as_a_png(converter):
    exif = Image.Exif()
    exif[0x0112] = 8  # a viewer turns it to the left
    file = image_file(file_format="WEBP", lossless=True, exif=exif)
    pixels = sent(converter("UINT8[-1,-1,3]", "image", batched=True), images(file))
    assert np.array_equal(pixels.array, [np.rot90(PIXELS)])
    first, second = sent(converter("BYTES[-1]", "image"), images(file, image_file())).elements
    assert np.array_equal(Image.open(io.BytesIO(first), formats=["PNG"]), np.rot90(PIXELS))
    assert np.array_equal(Image.open(io.BytesIO(second), formats=["PNG"]), PIXELS)


def test_the_pieces_of_a_recording_are_sent_as_one_wav_file(converter):
    samples = np.arange(-800, 800, dtype=np.int16)
    soundfile.write(piece := io.BytesIO(), samples, 8000, format="FLAC")
    (file,) = sent(converter(source="audio"), Files(Type.AUDIO, (piece.getvalue(),) * 2)).elements
    with wave.open(io.BytesIO(file)) as reader:
        assert (reader.getframerate(), reader.readframes(10_000)) == (8000, samples.tobytes() * 2)


def test_a_chat_is_sent_as_json(converter):
    chat = Chat((Message("system", "Be brief."), Message("user", "Hi")))
    (source,) = sent(converter(source="messages"), chat).elements
    assert json.loads(source) == [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]


UNFIT = {
    "size": ("UINT8[224,224,3]", "image", images(image_file()), r"image: is UINT8\[4,6,3\], .* as UINT8\[224,224,3\]"),
    "two_as_pixels": ("UINT8[-1,-1,3]", "image", images(b"", b""), "image: has 2 files"),
    "two_as_files": ("BYTES[1]", "image", images(b"", b""), "image: has 2 files"),
    "cut_short": ("BYTES[1]", "image", images(image_file()[:60]), "image: is corrupt"),
    "two_texts": ("BYTES[2]", "text", Text("a"), r"text: is BYTES\[1\], and the model theirs takes X as BYTES\[2\]"),
    "datatype": ("FP32[2]", "weights", Tensor.of(np.zeros(2)), r"weights: is FP64\[2\]"),
    "chat_with_image": ("BYTES[1]", "messages", Chat((Message("user", "", images=(b"",)),)), "messages: has an image"),
}


@pytest.mark.parametrize("case", UNFIT)
def test_a_value_that_does_not_fit_the_config_refuses_the_request(converter, case):
    takes, source, value, message = UNFIT[case]
    with pytest.raises(RequestError, match=message) as caught:
        sent(converter(takes, source), value)
    assert caught.value.code is Code.INVALID_ARG


def test_only_the_outputs_that_the_graph_takes_are_asked_for(converter):
    assert converter().requested_outputs == ["Y"]


def test_a_gate_fails_if_its_signature_leaves_out_the_models_verdict(converter):
    gate = converter(gate=True)
    assert gate.requested_outputs == []
    assert received(gate, strings(b"fine")) == Text("fine")
    with pytest.raises(RequestError, match="the model theirs gives Passed, which its signature lacks"):
        gate.values({"Y": strings(b"rude"), "Passed": Tensor.of(np.array([False]))}, Add("id", None, 0.0))


def test_an_output_loses_its_batch_axis(converter):
    scores = converter(gives="FP32[-1]", output="embedding", batched=True)
    assert received(scores, Tensor.of(np.float32([[1, 2]]))) == Tensor.of(np.float32([1, 2]))
    pixels = converter(gives="UINT8[-1,-1,3]", output="image_output", batched=True)
    (file,) = received(pixels, Tensor.of(PIXELS[None])).files
    assert np.array_equal(Image.open(io.BytesIO(file)), PIXELS)


def test_a_png_keeps_its_transparency_unless_the_client_asks_for_another_format(converter):
    file = image_file(np.dstack([PIXELS, PIXELS[..., 0]]))
    files = converter(output="image_output")
    assert received(files, strings(file)) == images(file)
    assert Image.open(io.BytesIO(received(files, strings(file), Y="jpeg").files[0])).format == "JPEG"


WRONG = {
    "not_utf8": ({}, strings(b"\xff"), "Y: is not valid text in UTF-8"),
    "two_texts": ({"gives": "BYTES[-1]"}, strings(b"a", b"b"), r"Y: is BYTES\[2\], which is not one text"),
    "no_image": ({"output": "image_output"}, strings(b"text"), "Y: is not a PNG"),
    "no_audio": ({"output": "audio_output"}, strings(b"text"), "is not a sound"),
    "channels_first": (
        {"gives": "UINT8[-1,-1,-1]", "output": "image_output"},
        Tensor.of(PIXELS.transpose(2, 0, 1)),
        r"Y: is UINT8\[3,4,6\], which is not one image",
    ),
    "no_batch_axis": ({"batched": True}, strings(b"a", b"b"), "must start with the batch size"),
    "datatype": ({"gives": "FP32[1]", "output": "embedding"}, Tensor.of(np.zeros(1)), "is declared as FP32"),
}


@pytest.mark.parametrize("case", WRONG)
def test_a_wrong_output_is_the_models_fault(converter, case):
    options, tensor, message = WRONG[case]
    with pytest.raises(RequestError, match=f"the model theirs gave a wrong output: .*{message}") as caught:
        received(converter(**options), tensor)
    assert caught.value.code is Code.INTERNAL


def graph_with(tmp_path, gives, takes, outputs):
    first = {"inputs": {"X": "BYTES[1]"}, "outputs": {"Y": gives}}
    second = {"inputs": {"Y": takes}, "outputs": {"Z": "BYTES[1]"}}
    stages = {
        "first": {"triton_model": "a", "signature": first, "inputs": {"X": "request.text"}},
        "second": {"triton_model": "b", "signature": second},
    }
    (tmp_path / "two.yaml").write_text(yaml.safe_dump({"name": "two", "stages": stages, "outputs": outputs}))
    return graph_of(open_pipeline(str(tmp_path / "two.yaml")))


@pytest.mark.parametrize(
    "gives, takes, outputs, carried",
    [
        ("BYTES[1]", "BYTES[1]", {"text_output": "second.Z"}, Type.TENSOR),
        ("BYTES[1]", "BYTES[1]", {"text_output": "first.Y", "more": "second.Z"}, Type.TEXT),
        ("UINT8[-1,-1,3]", "UINT8[-1,-1,3]", {"text_output": "second.Z"}, Type.TENSOR),
        ("UINT8[-1,-1,3]", "BYTES[1]", {"text_output": "second.Z"}, Type.IMAGE),
        ("BYTES[1]", "UINT8[-1,-1,3]", {"text_output": "second.Z"}, Type.IMAGE),
    ],
)
def test_between_two_models_an_output_has_the_type_that_suits_all_its_takers(tmp_path, gives, takes, outputs, carried):
    assert graph_with(tmp_path, gives, takes, outputs).nodes["first"].outputs["Y"].type is carried


def test_two_models_whose_tensors_cannot_carry_one_type_are_refused(tmp_path):
    with pytest.raises(StartError, match=r"second.Y takes BYTES\[1\], and first.Y is UINT8\[4\]"):
        graph_with(tmp_path, "UINT8[4]", "BYTES[1]", {"text_output": "second.Z"})
