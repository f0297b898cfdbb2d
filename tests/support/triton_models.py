"""Small models for Triton's Python backend, written as another team would write them."""

HEAD = """\
import io, json, os, pathlib, time
import numpy as np
import triton_python_backend_utils as pb

def tensor(request, name):
    return pb.get_input_tensor_by_name(request, name).as_numpy()

def response(**arrays):
    return pb.InferenceResponse([pb.Tensor(name, array) for name, array in arrays.items()])

def error(message, *code):
    return pb.InferenceResponse(error=pb.TritonError(message, *code))

class TritonPythonModel:
"""

# It obeys some texts: "wait PATH" returns once that file exists, and "die PATH" ends the process unless it does.
SHOUT = (
    """
    max_batch_size: 8
    input { name: "TEXT" data_type: TYPE_STRING dims: 1 }
    output { name: "LOUD" data_type: TYPE_STRING dims: 1 }
    output { name: "BATCH" data_type: TYPE_INT32 dims: 1 }
    dynamic_batching { }
    """,
    """
    def execute(self, requests):
        return [self.answer(tensor(request, "TEXT")[0, 0].decode(), len(requests)) for request in requests]

    def answer(self, text, batch):
        word, _, path = text.partition(" ")
        if word == "invalid":
            return error("this text is not allowed", pb.TritonError.INVALID_ARG)
        if word == "raise":
            raise KeyError("a secret")
        if word == "wait":
            pathlib.Path(path + ".started").touch()
            while not os.path.exists(path):
                time.sleep(0.01)
        if word == "die" and not os.path.exists(path):
            pathlib.Path(path).touch()
            os._exit(1)
        return response(LOUD=np.array([[text.upper().encode()]], object), BATCH=np.array([[batch]], np.int32))
    """,
)

# Its config on disk is incomplete, and it has sequence batching.
GUARD = (
    "sequence_batching { }",
    """
    @staticmethod
    def auto_complete_config(config):
        config.add_input({"name": "TEXT", "data_type": "TYPE_STRING", "dims": [1]})
        config.add_output({"name": "PASSED", "data_type": "TYPE_BOOL", "dims": [1]})
        return config

    def execute(self, requests):
        text = tensor(requests[0], "TEXT")[0]
        if text == b"BROKEN":
            return [error("a secret")]
        if text == b"SILENT":
            return [response()]
        return [response(PASSED=np.array([text != b"RUDE"]))]
    """,
)

MIRROR = (
    """
    max_batch_size: 4
    input { name: "PIXELS" data_type: TYPE_UINT8 dims: [-1, -1, 3] }
    output { name: "MIRRORED" data_type: TYPE_UINT8 dims: [-1, -1, 3] }
    """,
    """
    def execute(self, requests):
        return [response(MIRRORED=np.ascontiguousarray(tensor(each, "PIXELS")[:, :, ::-1])) for each in requests]
    """,
)

INVERT = (
    """
    input { name: "FILE" data_type: TYPE_STRING dims: 1 }
    output { name: "INVERTED" data_type: TYPE_STRING dims: 1 }
    """,
    """
    def execute(self, requests):
        from PIL import Image, ImageOps

        file = io.BytesIO()
        ImageOps.invert(Image.open(io.BytesIO(tensor(requests[0], "FILE")[0]), formats=["PNG"])).save(file, "BMP")
        return [response(INVERTED=np.array([file.getvalue()], object))]
    """,
)

# It stands in for an ONNX classifier. Its logits are the means of the blue and the red channel, in the left half.
VIT = (
    """
    max_batch_size: 8
    input { name: "pixel_values" data_type: TYPE_FP32 format: FORMAT_NCHW dims: [3, 224, 224] }
    output { name: "logits" data_type: TYPE_FP32 dims: 2 }
    """,
    """
    def execute(self, requests):
        means = [tensor(each, "pixel_values")[..., :112].mean((2, 3), np.float64) for each in requests]
        return [response(logits=np.ascontiguousarray(each[:, [2, 0]], np.float32)) for each in means]
    """,
)

ECHO = (
    """
    input { name: "FILE" data_type: TYPE_STRING dims: 1 }
    output { name: "SAME" data_type: TYPE_STRING dims: 1 }
    """,
    """
    def execute(self, requests):
        return [response(SAME=tensor(each, "FILE")) for each in requests]
    """,
)

NEGATIVE = """
platform: "ensemble"
input { name: "IMAGE" data_type: TYPE_STRING dims: 1 }
output { name: "NEGATIVE" data_type: TYPE_STRING dims: 1 }
ensemble_scheduling {
  step {
    model_name: "invert"
    model_version: -1
    input_map { key: "FILE" value: "IMAGE" }
    output_map { key: "INVERTED" value: "NEGATIVE" }
  }
}
"""


def write_model(repository, name, config, methods=None):
    """Writes a Python model, or without `methods` only a config."""
    folder = repository / name
    (folder / "1").mkdir(parents=True)
    if methods:
        config = f'backend: "python"\ninstance_group {{ kind: KIND_CPU }}\n{config}'
        (folder / "1/model.py").write_text(HEAD + methods)
    (folder / "config.pbtxt").write_text(config)
    return repository
