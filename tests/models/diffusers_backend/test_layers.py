"""Our linear layers in a denoiser of diffusers, and the VAE's tiles."""

import diffusers
import pytest
import torch
from safetensors.torch import save_file
from torchao.quantization import Int8WeightOnlyConfig, quantize_

from omni_backend.bench import published_dit
from omni_backend.layers.quantization.grouped import round_weights
from omni_backend.models.diffusers_backend.linear import DenoiserLinear
from omni_backend.models.registry import open_pipeline
from omni_backend.ops.grouped import Codes
from omni_backend.worker.estimate import footprint_of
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


def test_our_layers_and_adapters_take_an_input_that_is_passed_by_name(folder_of, tmp_path):
    folder = folder_of("animatediff")
    layer = "down_blocks.0.motion_modules.0.proj_out"
    down, up = torch.randn(2, 16, 16, generator=torch.Generator().manual_seed(0))
    save_file({f"unet.{layer}.lora_A.weight": down, f"unet.{layer}.lora_B.weight": up.clone()}, tmp_path / "own")
    with local("video", folder, f"lora_modules.own={tmp_path / 'own'}") as pipeline:
        served = Running(folder, pipeline)
        assert layer in ours(served.model)
        plain, adapted = (dit.drawn(served.submit("a cat", num_frames=2, **lora)) for lora in ({}, {"lora": "own"}))
    assert dit.largest_error(plain, served.expected_frames("a cat", num_frames=2)) <= 2
    whole._stock(folder).unet.get_submodule(layer).weight.data += up @ down
    assert dit.largest_error(adapted, served.expected_frames("a cat", num_frames=2)) <= 2
    assert dit.largest_error(adapted, plain) > 4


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


def test_int4_with_an_adapter_equals_the_stock_pipeline_on_the_rounded_weights(folder_of, tmp_path):
    folder = folder_of("flux")
    adapter = dit.save_adapter(tmp_path / "own.safetensors", folder)
    stock = dit.load(folder)
    for path, layer in stock.transformer.named_modules():
        if isinstance(layer, torch.nn.Linear) and "block" in path:
            layer.weight.data = round_weights(layer.weight.data, Codes.INT4).dequantized(torch.float32)

    def draw():
        return stock("a cat", generator=torch.Generator().manual_seed(0), **SMALL).images[0]

    plain = draw()
    stock.load_lora_weights(tmp_path, weight_name=adapter.name)
    with local("image", folder, "quantization=int4", f"lora_modules.own={adapter}") as pipeline:
        served = Running(folder, pipeline)
        assert (
            largest_error(picture(served.submit("a cat")), plain) <= 2 < largest_error(plain, served.expected("a cat"))
        )
        assert largest_error(picture(served.submit("a cat", lora="own")), draw()) <= 2 < largest_error(plain, draw())


def test_the_memory_plan_sizes_a_quantized_sdxl_from_its_configs(tmp_path):
    def footprint(*settings):
        return footprint_of(open_pipeline("image", str(tmp_path), ["dtype=bfloat16", *settings]), "diffusion")

    published_dit.sdxl(tmp_path)
    plain = footprint()
    assert plain.other_bytes / 1e9 == pytest.approx(6.94, abs=0.01)  # the size of its published weights in 16 bits
    assert plain.can_offload and plain.encoder_bytes > 0.95 * plain.other_bytes
    assert footprint("quantization=int4").other_bytes < 0.6 * plain.other_bytes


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
