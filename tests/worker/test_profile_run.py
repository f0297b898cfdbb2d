"""A stage that has measured its peak keeps within its budget. A count of its tensors stands for a GPU's memory."""

import base64
import logging
from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode

from omni_backend.bench import local as local_module
from omni_backend.engine import load, sizing
from omni_backend.ops import registry
from omni_backend.ops.kernels import norm
from omni_backend.runners.tiles import decode_in_tiles
from omni_backend.worker.footprint import PROCESS_BYTES
from omni_backend.worker.memory_plan import Allotment
from tests.families import bagel
from tests.models.test_qwen3_omni import Ask
from tests.support.families import Family, submit
from tests.support.gpus import TensorMeter
from tests.support.local import greedy, local, picture, tokens
from tests.support.pictures import largest_error, noise_png
from tests.support.text import Reference, save_random_model, words


@contextmanager
def as_on_a_gpu(kind, model, *settings, budget=1 << 30, checked=True):
    """On leaving, checks that no stage has held more than its pool leaves of the budget."""
    meters, build, place = [], local_module.build_stage, load.choose_placement

    def metered(pipeline, stage, replica, allotments):
        meters.append(meter := TensorMeter())
        with meter.watching():
            parts = build(pipeline, stage, replica, [Allotment(0, 0, PROCESS_BYTES, budget)])
        for name in ("launch", "collect", "render"):
            action = getattr(parts.worker, name)
            setattr(parts.worker, name, lambda *given, action=action: watched(meter, action, *given))
        return parts

    def watched(meter, action, *given):
        with nullcontext() if _get_current_dispatch_mode() else meter.watching():  # `collect` calls `launch`
            return action(*given)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(load, "choose_placement", lambda pipeline, stage, gpu: place(pipeline, stage, None))
        monkeypatch.setattr(sizing, "MemoryMeter", lambda device: meters[-1])
        monkeypatch.setattr(local_module, "build_stage", metered)
        with local(kind, model, "kernels=torch", *settings) as pipeline:
            yield pipeline
    for (name, stage), meter in zip(pipeline.stages.items(), meters, strict=True):
        if checked and (pool := stage.parts.worker.cache.memory.nbytes):
            assert (budget - pool) / 8 < meter.peak() <= budget - pool, name


def test_text_with_a_full_batch_of_the_longest_prompts(tmp_path):
    with as_on_a_gpu(
        "text", save_random_model(tmp_path, "llama"), "max_num_seqs=24", "max_num_batched_tokens=256"
    ) as pipeline:
        for responses in [
            pipeline.submit(words(400 + n), max_tokens=30, top_p=0.9, ignore_eos=True) for n in range(30)
        ]:
            responses.last()


def test_omnigen_with_the_largest_input_and_output_images(omnigen_folder):
    budgets = [
        "stages.ar.max_num_batched_tokens=256",
        "stages.diffusion.max_num_batched_tokens=2100",
        "max_model_len=512",
    ]
    edit = ("<img><|image_1|></img> in blue", [base64.b64encode(noise_png(256, 256, 0))])
    with as_on_a_gpu("image", omnigen_folder, *budgets) as pipeline:
        asked = [pipeline.submit(*edit, height=416, width=416, num_inference_steps=2)]
        for height, width in [(512, 512), (2048, 128), (64, 64), (512, 512)]:
            asked.append(pipeline.submit(words(400), height=height, width=width, num_inference_steps=2, n=2))
        for responses in asked:
            responses.last()


@pytest.mark.parametrize(("name", "side"), [("hunyuan_image3", 32), ("cosmos3", 704), ("sensenova", 704)])
def test_the_other_image_families(tmp_path, name, side):
    family = Family(name, tmp_path)
    with as_on_a_gpu(
        "image", tmp_path, "max_model_len=1536", "max_num_batched_tokens=512", "max_num_seqs=8"
    ) as pipeline:
        largest = {"height": side, "width": side, "guidance_scale": 1, "num_inference_steps": 2}
        asked = [pipeline.submit("a cat", **largest) for _ in range(2)]
        for responses in asked + [submit(pipeline, case) for case in family.cases.values()]:
            responses.last()


def test_bagel_with_the_largest_images_in_both_branches(tmp_path):
    bagel.save(tmp_path, side=8)
    images = [base64.b64encode(noise_png(128, 128, seed)) for seed in range(2)]
    with as_on_a_gpu(
        "image", tmp_path, "max_model_len=1024", "max_num_batched_tokens=512", "max_num_seqs=8"
    ) as pipeline:
        for responses in [pipeline.submit("join them", images, seed=n, num_inference_steps=2) for n in range(4)]:
            responses.last()


def test_qwen3_omni_with_the_largest_image(qwen_folder):
    with as_on_a_gpu(
        "speech", qwen_folder, "max_model_len=2048", "max_num_batched_tokens=128", "max_num_seqs=4"
    ) as pipeline:
        for responses in [Ask("both", frames=3, picture=(n, 512, 512), seconds=100).submit(pipeline) for n in range(2)]:
            responses.last()


def test_a_vae_decodes_in_tiles_only_what_it_has_no_room_for(omnigen_folder, stock_omnigen, monkeypatch):
    monkeypatch.setattr("omni_backend.runners.diffusion.DiffusionRunner.workspace_bytes", 0)
    settings = [
        "stages.ar.max_num_batched_tokens=64",
        "stages.diffusion.max_num_batched_tokens=3300",
        "max_model_len=256",
    ]
    with as_on_a_gpu("image", omnigen_folder, *settings, budget=130 << 20) as pipeline:
        side = 8 * pipeline.stages["diffusion"].parts.worker.runner.tile_side
        assert 256 <= side < 640
        whole, tiled = (
            picture(pipeline.submit("a", seed=1, height=x, width=x, num_inference_steps=1)) for x in (256, 640)
        )
    assert largest_error(whole, stock_omnigen("a", 1, height=256, width=256, num_inference_steps=1)[0]) <= 2
    assert tiled.size == (640, 640)


@pytest.mark.parametrize(("height", "width"), [(32, 32), (33, 90), (7, 200), (100, 100)])
def test_tiles_cover_the_image_and_hide_their_edges(height, width):
    def decode(latents):
        assert max(latents.shape[:2]) <= 32
        return latents.permute(2, 0, 1).repeat_interleave(8, 1).repeat_interleave(8, 2)

    def with_border(latents):
        """As a convolution's padding darkens it."""
        return torch.nn.functional.avg_pool2d(decode(latents), 3, 1, 1)

    latents = torch.rand(height, width, 3, generator=torch.Generator().manual_seed(0))
    expected = latents.permute(2, 0, 1).repeat_interleave(8, 1).repeat_interleave(8, 2)
    torch.testing.assert_close(decode_in_tiles(decode, latents, (0, 1), 32), expected)
    assert decode_in_tiles(with_border, torch.ones_like(latents), (0, 1), 32)[:, 1:-1, 1:-1].min() > 0.98


def differs(*arguments):
    total, normed = norm.add_rms_norm(*arguments)
    return total, normed * 1.001


def raises(*arguments):
    raise RuntimeError("out of registers")


@pytest.mark.parametrize(
    ("broken", "cause"),
    [(None, ""), ("differs", "its relative error is 1.0e-03"), ("raises", "RuntimeError: out of registers")],
)
def test_a_kernel_that_fails_its_check_is_left_out_with_a_warning(tmp_path, monkeypatch, caplog, broken, cause):
    if broken:
        monkeypatch.setitem(registry.KERNELS, "add_rms_norm", f"{__name__}:{broken}")
    monkeypatch.setattr(sizing, "profile_run", lambda *_: (1 << 30) - (60 << 20))
    reference = Reference(save_random_model(tmp_path, "llama", num_attention_heads=2, num_key_value_heads=1))
    with caplog.at_level(logging.WARNING), as_on_a_gpu("text", tmp_path, "kernels=triton", checked=False) as pipeline:
        assert tokens(greedy(pipeline, "A", 4)) == reference.greedy("A", 4)
    ops = ["add_rms_norm", "add_modulate", "rope_store", "gated_activation", "experts", "scaled_linear", "sample"]
    ops += ["triton_attention", "cpu_attention"]
    assert pipeline.stages["ar"].parts.fallbacks == {op: bool(broken) and op == "add_rms_norm" for op in ops}
    assert ("the kernel add_rms_norm is left out" in caplog.text) == bool(broken) and cause in caplog.text
