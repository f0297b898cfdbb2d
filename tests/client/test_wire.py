"""Further inputs and outputs, as they travel over gRPC and in an HTTP stream."""

import base64
import json

import numpy as np
import pytest
from tritonclient.grpc import InferResult, service_pb2
from tritonclient.utils import deserialize_bytes_tensor, serialize_byte_tensor

from omni_client import _wire
from omni_client._sync import _message

TYPES = {"rewritten": "text", "small": "image", "facts": "json", "score": "tensor"}


def response(n):
    scores = np.arange(2 * n, dtype=np.float32).reshape(n, 2)
    stats = {"outputs": TYPES, "tensors": {"score": {"datatype": "FP32", "shape": [n, 2]}}}
    texts = {"rewritten": "größer", "small": base64.b64encode(b"\x89PNG").decode(), "facts": "[1, 2]"}
    return {name: [text] * n for name, text in texts.items()} | {"stats": [json.dumps(stats)]}, scores


def over_grpc(n):
    texts, scores = response(n)
    message = service_pb2.ModelInferResponse()
    for name, values in texts.items():
        message.outputs.add(name=name, datatype="BYTES", shape=[len(values)])
        array = np.array([value.encode() for value in values], object)
        message.raw_output_contents.append(serialize_byte_tensor(array).item())
    message.outputs.add(name="score", datatype="FP32", shape=scores.shape)
    message.raw_output_contents.append(scores.tobytes())
    return _wire.from_tensors(InferResult(message))


def in_http_stream(n):
    texts, scores = response(n)
    fields = {name: values[0] if len(values) == 1 else values for name, values in texts.items()}
    return _wire.from_line(b"data: " + json.dumps(fields | {"score": scores.ravel().tolist()}).encode(), 200)


@pytest.mark.parametrize("receive", [over_grpc, in_http_stream])
def test_further_outputs_are_single_values_for_one_output_and_lists_for_more(receive):
    one = receive(1).outputs
    score = one.pop("score")
    assert one == {"rewritten": "größer", "small": b"\x89PNG", "facts": [1, 2]}
    assert (score.dtype, score.tolist()) == (np.float32, [0, 1])

    two = receive(2)
    assert two.outputs["facts"] == two.output_lists["facts"] == [[1, 2], [1, 2]]
    assert [each.tolist() for each in two.outputs["score"]] == [[0, 1], [2, 3]]
    assert two.scores == []  # which are a reranker's


def test_a_transcript_that_comes_as_a_further_output_is_also_the_results_transcript():
    line = json.dumps({"transcript": "A fox.", "stats": json.dumps({"outputs": {"transcript": "text"}})})
    result = _wire.from_line(line.encode(), 200)
    assert result.transcript == result.outputs["transcript"] == "A fox."


def request(**parameters):
    return _wire.build("poster", "a fox", (), parameters, has_text_output=False, timeout=1)


def test_further_inputs_become_tensors_and_stages_and_outputs_stay_parameters(tmp_path):
    (tmp_path / "logo").write_bytes(b"file")
    box = np.arange(6, dtype=np.int16).reshape(2, 3).T
    inputs = {"style": "größer", "logos": [b"\xff", tmp_path / "logo"], "facts": {"a": 1}, "box": box}
    parameters = {"stages": {"rewrite": {"max_tokens": 3}}, "outputs": ["score"]}
    message = _message(request(inputs=inputs, **parameters))
    sent = {each.name: (each, raw) for each, raw in zip(message.inputs, message.raw_input_contents, strict=True)}
    texts = {name: list(deserialize_bytes_tensor(raw)) for name, (each, raw) in sent.items() if name != "box"}
    assert json.loads(*texts["sampling_parameters"]) == parameters
    assert texts["style"] == ["größer".encode()]
    assert texts["logos"] == [base64.b64encode(b"\xff"), base64.b64encode(b"file")]
    assert json.loads(*texts["facts"]) == {"a": 1}
    tensor, raw = sent["box"]
    assert tensor.datatype == "INT16"
    assert (np.frombuffer(raw, np.int16).reshape(tensor.shape) == box).all()


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"count": 3}, "inputs.count: must be a text, a file, a dict or a numpy array, not int"),
        ({"text_input": "a"}, "inputs.text_input: the call's other arguments already give"),
        ({"box": np.zeros((2, 2))}, "inputs.box: an HTTP stream cannot carry"),
        ({"box": np.zeros(2, complex)}, "inputs.box: Triton has no datatype"),
    ],
)
def test_a_further_input_that_cannot_travel_is_refused(inputs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        assert request(inputs=inputs).json
