"""Our linear layers in a denoiser of diffusers, and the VAE's tiles."""

import diffusers
import pytest
import torch
from torchao.quantization import Int8WeightOnlyConfig, quantize_

from omni_backend.models.diffusers_backend.linear import DenoiserLinear
from tests.families import dit, whole
from tests.support.diffusers_stage import SMALL, Running
from tests.support.local import local, picture
from tests.support.pictures import largest_error


def ours(model):
    return {name for name, module in model.named_modules() if isinstance(module, DenoiserLinear)}


@pytest.mark.parametrize(("kernels", "replaced"), [("native", True), ("torch", False)])
def test_the_setting_kernels_chooses_whose_linear_layers_run(folder_of, kernels, replaced):
    with local("image", folder_of("sdxl"), f"kernels={kernels}") as pipeline:
        served = Running(folder_of("sdxl"), pipeline)
        assert bool(ours(served.model)) is replaced
        served.check(served.submit("a cat"), "a cat")


@pytest.mark.parametrize("name", ["sdxl", "flux"])
def test_int8_equals_the_stock_pipeline_with_torchao_s_int8_in_its_blocks(folder_of, running, name):
    stock = diffusers.DiffusionPipeline.from_pretrained(folder_of(name))
    model = stock.components.get("unet") or stock.transformer

    def is_in_a_block(module, path):
        return isinstance(module, torch.nn.Linear) and "block" in path

    quantize_(model, Int8WeightOnlyConfig(version=2, set_inductor_config=False), is_in_a_block)
    expected = stock("a cat", generator=torch.Generator().manual_seed(0), **SMALL).images[0]
    with local("image", folder_of(name), "quantization=int8") as pipeline:
        served = Running(folder_of(name), pipeline)
        assert largest_error(picture(served.submit("a cat")), expected) <= 2
        assert ours(served.model) == {path for path, module in model.named_modules() if is_in_a_block(module, path)}
        assert {served.model.get_submodule(path).layer.matrix.values.itemsize for path in ours(served.model)} == {1}
        assert served.runner.spec.weight_bytes < running(name).runner.spec.weight_bytes


def test_a_vae_that_runs_out_of_memory_decodes_that_output_in_tiles(running):
    served = running("sdxl")
    stock_vae = whole._stock(served.folder).vae
    vae = served.parts["vae"]
    size = {"height": 64, "width": 64}

    def refuse_large_latents(module, inputs):
        if inputs[0].shape[-1] > vae.tile_latent_min_size:
            raise torch.OutOfMemoryError

    with vae.decoder.register_forward_pre_hook(refuse_large_latents):
        found = dit.drawn(served.submit("a cat", **size))
    stock_vae.enable_tiling()
    tiled = served.expected_frames("a cat", **size)
    stock_vae.disable_tiling()
    assert dit.largest_error(found, tiled) <= 2 < dit.largest_error(found, served.expected_frames("a cat", **size))
    served.check(served.submit("a cat", **size), "a cat", **size)
