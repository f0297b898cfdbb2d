"""What a diffusion transformer's steps launch, and which of them are replayed from graphs."""

from dataclasses import replace

import pytest
import torch

from omni_backend.config.params import ImageParams, VideoParams
from omni_backend.config.query import Query
from omni_backend.messages import Add
from omni_backend.models.registry import open_pipeline
from omni_backend.runners.dit.encoder import Encoder
from omni_backend.worker.load import load_rank
from tests.cuda.on_gpu import on_gpu, replays
from tests.families import dit
from tests.simulated_cuda.kernels import computing_with
from tests.simulated_cuda.quick_start import compute_nothing
from tests.simulated_cuda.state import record

pytestmark = pytest.mark.timeout(300)


def test_small_steps_of_flux_are_replayed_from_a_graph(dit_folder):
    folder = dit_folder("flux")
    small = dit.CASES["flux"]["plain"]
    other_prompt = replace(small, prompt="a zebra").but(seed=7)
    large = dit.CASES["flux"]["guided"].but(num_inference_steps=2)  # its two texts alone have 1,024 tokens
    replays_so_far = []
    with on_gpu("image", folder, "dtype=float32") as pipeline:
        for case in (small, other_prompt, large):
            dit.check(dit.drawn(case.submit(pipeline)), case, folder)
            replays_so_far.append(replays(pipeline, "diffusion"))
    # Of three steps, the first runs eagerly. The second request has the same layout, and so has a graph at once.
    assert replays_so_far == [2, 5, 5]


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("name", "launches_by_first_block"),
    [("flux", {0: 17, 2: 10}), ("klein", {0: 14, 2: 8}), ("qwen", {0: 17}), ("z-image", {2: 15}), ("wan", {0: 36})],
)
def test_a_block_launches_few_kernels(dit_folder, monkeypatch, name, launches_by_first_block):
    monkeypatch.setattr(Encoder, "max_text", 40)  # from 512 tokens on, attention is split over several launches
    settings = ["devices=0", "dtype=bfloat16", "kernels=triton", "enforce_eager=true"]
    pipeline = open_pipeline(dit.kind_of(name), str(dit_folder(name)), settings)
    unguided = {"height": 128, "width": 128, "guidance_scale": 0 if name == "z-image" else 1}
    params = VideoParams(num_frames=1, **unguided) if name == "wan" else ImageParams(**unguided)
    with computing_with(compute_nothing), torch.inference_mode():
        runner = load_rank(pipeline, "diffusion", gpu=0).runner
        model_runner = runner.spec.model_runner
        run = model_runner.run
        steps = []
        model_runner.run = lambda step: steps.append(step) or run(step)
        _, task = runner.prepare(Add("request", Query(params, 0, "a cat"), 0.0))
        runner.forward([(None, task)], None)

        def launches(layers):
            record.launches.clear()
            run(replace(steps[-1], layers=layers))
            return list(record.launches)

        for first, expected in launches_by_first_block.items():
            one = launches(range(first, first + 1))
            two = launches(range(first, first + 2))
            assert len(two) - len(one) == expected, two
