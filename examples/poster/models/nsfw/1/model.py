"""An ordinary Triton model, in the place of an image classifier. It is no safety filter: it only refuses red."""

import numpy as np
import triton_python_backend_utils as pb

MAX_RED_SHARE = 0.02


class TritonPythonModel:
    def execute(self, requests):
        return [self._classify(request) for request in requests]

    def _classify(self, request):
        image = pb.get_input_tensor_by_name(request, "IMAGE").as_numpy()
        red, green, blue = np.moveaxis(image, -1, 0)
        is_red = (red > 160) & (green < 90) & (blue < 90)
        score = np.array([is_red.mean()], np.float32)
        return pb.InferenceResponse([pb.Tensor("SCORE", score), pb.Tensor("PASSED", score <= MAX_RED_SHARE)])
