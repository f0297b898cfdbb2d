"""The diffusers backend on the GPU's path, against the stock pipelines on the CPU."""

import numpy as np
import pytest
import torch
from PIL import Image

from omni_backend.models.diffusers_backend.linear import DenoiserLinear
from tests.cuda.on_gpu import on_gpu
from tests.families import dit, whole
from tests.support.diffusers_stage import Running
from tests.support.local import local

REQUESTS = [("a cat", {"seed": 1, "num_inference_steps": 2}), ("a good dog", {"seed": 2, "num_inference_steps": 3})]
OFFLOAD = "cpu_offload=true"
SAMPLE = [("flux", OFFLOAD), ("cogvideox", "")]
MATRIX = [(name, "") for name in ("ltx2", "hunyuan-video", "modular-sdxl", "modular-flux", "modular-wan")]
MATRIX += [("qwen", "")]
MATRIX += [(name, OFFLOAD) for name in ("sdxl", "ltx2", "modular-sdxl")]


@pytest.mark.parametrize(("name", "setting"), SAMPLE + [pytest.param(*case, marks=pytest.mark.long) for case in MATRIX])
def test_requests_that_share_steps_equal_the_stock_pipeline(tmp_path, name, setting):
    with on_gpu(whole.kind_of(name), whole.save(tmp_path, name), *setting.split()) as pipeline:
        served = Running(tmp_path, pipeline)
        assert served.runner._abilities.layouts and served.runner._abilities.previews
        for responses, (prompt, options) in zip(served.together(*REQUESTS), REQUESTS, strict=True):
            served.check(responses, prompt, **options)
        # Offloaded weights are views of the offloader's buffers, which are one tensor.
        modules = served.model.named_modules()
        weights = [each.weight for name, each in modules if "transformer_blocks" in name and name.endswith("to_q")]
        storages = {weight.untyped_storage()._cdata for weight in weights}
        assert len(storages) == (1 if setting == OFFLOAD else len(weights))


@pytest.mark.long
def test_ltx_video_from_an_image_gets_a_generator_on_the_gpu(tmp_path):
    image = Image.new("RGB", (64, 32), "red")
    with on_gpu("video", whole.save(tmp_path, "ltx-image")) as pipeline:
        served = Running(tmp_path, pipeline)
        assert served.runner._abilities.interleaves
        assert dit.drawn(served.submit("a cat", images=[image])).shape == (9, 32, 64, 3)


@pytest.mark.parametrize("setting", ["", pytest.param(OFFLOAD, marks=pytest.mark.long)])
def test_fp8_is_near_bfloat16(tmp_path, setting):
    def draw(*settings):
        with on_gpu("image", tmp_path, "dtype=bfloat16", *settings) as pipeline:
            served = Running(tmp_path, pipeline)
            layers = [module.layer for module in served.model.modules() if isinstance(module, DenoiserLinear)]
            return dit.drawn(served.submit("a cat")), {layer.matrix.values.dtype for layer in layers}

    whole.save(tmp_path, "flux")
    expected, _ = draw()
    found, dtypes = draw("quantization=fp8", *setting.split())
    assert dtypes == {torch.float8_e4m3fn}
    assert 0 < np.abs(found - expected).mean() < expected.std() / 5


@pytest.mark.long
def test_int4_equals_the_cpu_s(tmp_path):
    def draw(pipeline):
        return dit.drawn(Running(tmp_path, pipeline).submit("a cat", num_inference_steps=1, width=32))

    with local("image", whole.save(tmp_path, "pixart"), "quantization=int4") as pipeline:
        expected = draw(pipeline)
    with on_gpu("image", tmp_path, "quantization=int4") as pipeline:
        assert dit.largest_error(draw(pipeline), expected) <= 1
