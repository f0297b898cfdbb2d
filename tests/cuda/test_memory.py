"""A stage that has measured its peak keeps within its budget, and a decoder within what is left for it."""

import base64
import gc
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch

from omni_backend import local_pipeline
from omni_backend.config.params import VideoParams
from omni_backend.config.query import Query
from omni_backend.messages import Add
from omni_backend.models.registry import open_pipeline
from omni_backend.ops.device import MemoryMeter
from omni_backend.runners.paged_diffusion import denoiser_spec
from omni_backend.worker.footprint import PROCESS_BYTES
from omni_backend.worker.load import load_rank
from omni_backend.worker.memory_plan import MemoryBudget
from tests.cuda.on_gpu import on_gpu
from tests.families import bagel, cosmos3, dit
from tests.models.test_qwen3_omni import Ask
from tests.support.families import Family, submit
from tests.support.gpt_oss import save_random_gpt_oss
from tests.support.kernels import DEVICE
from tests.support.local import greedy, local, picture, tokens
from tests.support.pictures import largest_error, noise_png
from tests.support.text import Reference, save_random_model, words

pytestmark = pytest.mark.simulated  # a real allocator rounds these small models' tensors up


@contextmanager
def with_budgets(kind, model, *settings, budget=1 << 30):
    """Gives each stage a GPU of its own, and checks on leaving that none has held more than the budget.

    The stages run in plain torch, which takes more memory than the kernels and is quicker than their interpreter.
    """
    build = local_pipeline.build_stage
    held_before = []

    def build_on_next_gpu(pipeline, stage, replica, memory_budgets):
        gpu = len(held_before)
        held_before.append(torch.cuda.memory_reserved(gpu))
        parts = build(pipeline, stage, replica, [MemoryBudget(gpu, 0, PROCESS_BYTES, budget)])
        torch.cuda.reset_peak_memory_stats(gpu)
        return parts

    gc.collect()
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(local_pipeline, "plan_pipelines", lambda pipelines: {})
        monkeypatch.setattr(local_pipeline, "build_stage", build_on_next_gpu)
        with local(kind, model, "devices=0", "kernels=torch", *settings) as pipeline:
            yield pipeline
    for gpu, (name, stage) in enumerate(pipeline.stages.items()):
        if pool := stage.parts.worker.cache.memory.nbytes:
            beside_pool = torch.cuda.max_memory_reserved(gpu) - held_before[gpu] - pool
            assert (budget - pool) / 8 < beside_pool <= budget - pool, name


def test_text_with_a_full_batch_of_the_longest_prompts(tmp_path):
    with with_budgets(
        "text", save_random_model(tmp_path, "llama"), "max_num_seqs=24", "max_num_batched_tokens=256"
    ) as pipeline:
        for responses in [
            pipeline.submit(words(400 + n), max_tokens=30, top_p=0.9, ignore_eos=True) for n in range(30)
        ]:
            responses.last()


def test_an_offloaded_language_model_keeps_its_budget_and_its_tokens(tmp_path, small_vocabulary):
    folder = save_random_gpt_oss(tmp_path, small_vocabulary)
    prompts = [words(40), words(7)]
    with with_budgets("text", folder, "cpu_offload=true", "max_num_seqs=4", "max_num_batched_tokens=32") as pipeline:
        assert pipeline.stages["ar"].parts.worker.runner.spec.model_runner.model.offloader
        asked = [greedy(pipeline, prompt, 6) for prompt in prompts]
        assert [tokens(responses) for responses in asked] == [Reference(folder).greedy(each, 6) for each in prompts]


def test_omnigen_with_the_largest_input_and_output_images(omnigen_folder):
    budgets = [
        "stages.ar.max_num_batched_tokens=256",
        "stages.diffusion.max_num_batched_tokens=2100",
        "max_model_len=512",
    ]
    edit = ("<img><|image_1|></img> in blue", [base64.b64encode(noise_png(256, 256, 0))])
    with with_budgets("image", omnigen_folder, *budgets) as pipeline:
        asked = [pipeline.submit(*edit, height=416, width=416, num_inference_steps=2)]
        for height, width in [(512, 512), (2048, 128), (64, 64), (512, 512)]:
            asked.append(pipeline.submit(words(400), height=height, width=width, num_inference_steps=2, n=2))
        for responses in asked:
            responses.last()


@pytest.mark.long
@pytest.mark.parametrize(("name", "side"), [("hunyuan_image3", 32), ("cosmos3", 704), ("sensenova", 704)])
def test_the_other_image_families(tmp_path, name, side):
    family = Family(name, tmp_path)
    with with_budgets(
        "image", tmp_path, "max_model_len=1536", "max_num_batched_tokens=512", "max_num_seqs=8"
    ) as pipeline:
        largest = {"height": side, "width": side, "guidance_scale": 1, "num_inference_steps": 2}
        asked = [pipeline.submit("a cat", **largest) for _ in range(2)]
        for responses in asked + [submit(pipeline, case) for case in family.cases.values()]:
            responses.last()


def test_cosmos3_with_the_longest_and_the_largest_video(tmp_path):
    cosmos3.save(tmp_path)
    with with_budgets("video", tmp_path, "max_model_len=512", "max_num_batched_tokens=128") as pipeline:
        for side, frames in ((256, 1), (128, 13), (64, 61)):
            pipeline.submit("a cat", height=side, width=side, num_frames=frames, num_inference_steps=2).last()


def test_bagel_with_the_largest_images_in_both_branches(tmp_path):
    bagel.save(tmp_path, side=8)
    images = [base64.b64encode(noise_png(128, 128, seed)) for seed in range(2)]
    with with_budgets(
        "image", tmp_path, "max_model_len=1024", "max_num_batched_tokens=512", "max_num_seqs=8"
    ) as pipeline:
        for responses in [pipeline.submit("join them", images, seed=n, num_inference_steps=2) for n in range(4)]:
            responses.last()


@pytest.mark.long
def test_qwen3_omni_with_the_largest_image(qwen_folder):
    with with_budgets(
        "speech", qwen_folder, "max_model_len=2048", "max_num_batched_tokens=128", "max_num_seqs=4"
    ) as pipeline:
        for responses in [Ask("both", frames=3, picture=(n, 512, 512), seconds=100).submit(pipeline) for n in range(2)]:
            responses.last()


def test_a_vae_decodes_in_tiles_only_what_it_has_no_room_for(omnigen_folder, stock_omnigen, monkeypatch):
    monkeypatch.setattr("omni_backend.models.omnigen.runners.denoiser_spec", partial(denoiser_spec, workspace_bytes=0))
    settings = [
        "stages.ar.max_num_batched_tokens=64",
        "stages.diffusion.max_num_batched_tokens=3300",
        "max_model_len=256",
    ]
    with with_budgets("image", omnigen_folder, *settings, budget=130 << 20) as pipeline:
        side = 8 * pipeline.stages["diffusion"].parts.worker.runner.tile_side
        assert 256 <= side < 640
        whole, tiled = (
            picture(pipeline.submit("a", seed=1, height=x, width=x, num_inference_steps=1)) for x in (256, 640)
        )
    assert largest_error(whole, stock_omnigen("a", 1, height=256, width=256, num_inference_steps=1)[0]) <= 2
    assert tiled.size == (640, 640)


def test_a_video_s_memory_grows_linearly_with_its_frames(dit_folder):
    pipeline = open_pipeline("video", str(dit_folder("wan")), ["devices=0", "dtype=float32", "kernels=torch"])
    runner = load_rank(pipeline, "diffusion", gpu=0).runner
    meter = MemoryMeter(DEVICE)

    def peak(frames):
        params = VideoParams(height=64, width=64, num_frames=frames, num_inference_steps=1)
        _, task = runner.prepare(Add("video", Query(params, 0, "a cat"), 0.0))
        gc.collect()
        resident = meter.reset()
        with torch.inference_mode():
            (prediction,) = runner.forward([(None, task)], None)
            runner.advance(task, prediction).output()
        return meter.peak() - resident

    peak(1)  # the prompt's encoder has run
    short = peak(21)
    long = peak(201)
    print(f"{short} bytes at 21 frames, and {long} at 201")
    assert 2 * short < long < 10 * short


@pytest.mark.parametrize("name", ["qwen", pytest.param("wan", marks=pytest.mark.long)])
def test_with_little_room_a_diffusion_transformer_decodes_in_tiles(dit_folder, monkeypatch, name):
    case = dit.CASES[name]["plain"].but(height=384, width=320, num_inference_steps=1)
    with local(dit.kind_of(name), dit_folder(name)) as pipeline:
        whole = dit.drawn(case.submit(pipeline))
    with on_gpu(dit.kind_of(name), dit_folder(name), "kernels=torch") as pipeline, torch.inference_mode():
        runner = pipeline.stages["diffusion"].parts.worker.runner
        monkeypatch.setattr("omni_backend.runners.dit.stages.LARGEST_SIDE", 1024)
        runner.profile_media(None, 0, MemoryMeter(DEVICE), room=1)
        assert runner.tile_side == 32
        assert 0 < np.abs(dit.drawn(case.submit(pipeline)) - whole).mean() < whole.std() / 5
