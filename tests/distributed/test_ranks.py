"""Stages that are split over real processes, against transformers and diffusers."""

import base64
import os
import signal

import psutil
import pytest
import torch
from safetensors.torch import save_file

from omni_backend.config.parallel import ParallelConfig
from omni_backend.errors import StartError
from omni_backend.layers.sharding import check_parallel
from omni_backend.loading.weights import SafetensorsWeights
from omni_backend.models.registry import open_pipeline
from omni_backend.worker.build import build_stage
from tests.support.kernels import sizes as model_sizes
from tests.support.local import assert_nothing_leaks, cached_tokens, greedy, local, picture, tokens
from tests.support.pictures import largest_error, noise_png
from tests.support.server import eventually
from tests.support.text import PROMPTS, Reference, save_random_model, words

long = pytest.mark.long


def split(stage, sizes):
    """Turns "tensor=2 cfg=2" into a stage's settings."""
    return [f"stages.{stage}." + each.replace("=", "_parallel_size=") for each in sizes.split()]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It has biases, norms over heads, a sliding window, and an MLP and a depth that do not halve evenly."""
    options = {"attention_bias": True, "use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
    sizes = {"num_hidden_layers": 3, "intermediate_size": 97, "head_dim": 16}
    return save_random_model(tmp_path_factory.mktemp("qwen3"), "qwen3", **options, **sizes)


@pytest.mark.parametrize(
    ("kind", "stage", "sizes"),
    [
        ("text-split", "prefill", "tensor=2"),
        ("text-split", "decode", "tensor=2"),
        pytest.param("text", "ar", "tensor=2", marks=long),
        pytest.param("text", "ar", "sequence=2", marks=long),
        pytest.param("text", "ar", "pipeline=2", marks=long),
        pytest.param("text-split", "prefill", "pipeline=3", marks=long),
        pytest.param("text-split", "prefill", "tensor=4", marks=long),  # two ranks have each head of keys
        pytest.param("text-split", "decode", "tensor=2 sequence=2", marks=long),
    ],
)
def test_greedy_tokens_equal_transformers(folder, kind, stage, sizes):
    reference = Reference(folder)
    prompts = [*PROMPTS[3:6], PROMPTS[12], words(17)]
    with local(kind, folder, "max_num_batched_tokens=25", *split(stage, sizes)) as pipeline:
        for _ in ("cold", "cached"):
            asked = [greedy(pipeline, prompt, 12) for prompt in prompts]
            assert list(map(tokens, asked)) == [reference.greedy(prompt, 12) for prompt in prompts]
        assert pipeline.stages[stage].totals["omni_prefix_cache_hit_tokens_total"] > 64
        assert_nothing_leaks(pipeline)
        rank_workers = [psutil.Process(each.pid) for each in pipeline.stages[stage].parts.rank_workers._processes]
    assert not any(follower.is_running() for follower in rank_workers)


@pytest.mark.parametrize(
    ("stage", "sizes"),
    [
        ("diffusion", "tensor=2 cfg=2"),
        pytest.param("diffusion", "sequence=2 pipeline=2", marks=long),
        *(pytest.param("diffusion", f"{kind}=2", marks=long) for kind in ("tensor", "cfg", "sequence", "pipeline")),
        *(pytest.param("ar", f"{kind}=2", marks=long) for kind in ("tensor", "sequence", "pipeline")),
    ],
)
def test_pictures_equal_diffusers(omnigen_folder, stock_omnigen, stage, sizes):
    size = {"height": 48, "width": 32, "num_inference_steps": 3}
    source = noise_png(32, 48, 0)
    edit = "<img><|image_1|></img> in blue"
    one = words(40)
    with local("image", omnigen_folder, *split(stage, sizes)) as pipeline:
        edited = pipeline.submit(edit, [base64.b64encode(source)], seed=2, **size)
        plain = pipeline.submit(one, seed=1, **size)
        assert largest_error(picture(edited), stock_omnigen(edit, 2, [source], **size)[0]) <= 2
        assert largest_error(picture(plain), stock_omnigen(one, 1, **size)[0]) <= 2
        assert cached_tokens(pipeline.submit(one, seed=3, **size).last(), "diffusion") > 100
        # Both sequences are now `one`. The first one's pages must not be taken for the second's, on other ranks.
        swapped = pipeline.submit(one, seed=1, negative_prompt=one, guidance_scale=3, **size)
        assert largest_error(picture(swapped), stock_omnigen(one, 1, guidance_scale=1, **size)[0]) <= 2
        assert_nothing_leaks(pipeline)


def test_the_producer_holds_its_pages_until_every_rank_has_read_and_a_dead_rank_ends_the_stage(folder):
    with local("text-split", folder, *split("decode", "tensor=2")) as pipeline:
        prefill, decode = pipeline.stages.values()
        (follower,) = decode.parts.rank_workers._processes
        os.kill(follower.pid, signal.SIGSTOP)
        asked = greedy(pipeline, words(40), 4)
        eventually(lambda: [each.ranks_left for each in decode.parts.connector._readings.values()] == [1])
        assert len(prefill.engine.core.holds) == 1
        os.kill(follower.pid, signal.SIGCONT)
        assert tokens(asked) == Reference(folder).greedy(words(40), 4)
        assert_nothing_leaks(pipeline)
        assert decode.parts.worker.cache.layout.heads == 1
        qkv = decode.parts.worker.runner.spec.model_runner.model.layers[0].self_attn.qkv_proj
        assert (qkv.outputs, qkv.inputs) == (64, 64)
        follower.kill()
        assert "it has died (rank 1)" in eventually(lambda: decode.deaths)[0]


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"tensor": 2}, "tensor_parallel_size: cannot be 2; this model has 9 heads, 3 for keys.* it can be 1, 3, 9$"),
        ({"tensor": 3, "sequence": 2}, "sequence_parallel_size: .* beside the other sizes it can be 1, 3$"),
        ({"expert": 3}, "expert_parallel_size: .* 0 experts, so it can be 1$"),
        ({"pipeline": 31}, "pipeline_parallel_size: .* 30 layers, so it can be 1 to 30$"),
        ({"cfg": 3}, "cfg_parallel_size: .* at most 2 sequences, so it can be 1, 2$"),
    ],
)
def test_a_split_that_does_not_fit_is_refused_with_the_sizes_that_do(sizes, message):
    with pytest.raises(StartError, match=message):
        check_parallel(model_sizes(30, 576, 1536, 9, 3, 64), ParallelConfig(**sizes), seqs=2)


@pytest.mark.parametrize(
    ("stage", "message"), [("ar", "it can be 1, 3, 9"), ("diffusion", "diffusion of this model cannot be split")]
)
def test_such_a_stage_does_not_start_and_leaves_no_process(stage, message):
    before = psutil.Process().children()
    with pytest.raises(StartError, match=message):
        build_stage(open_pipeline("image", None, split(stage, "tensor=2")), stage)
    assert psutil.Process().children() == before


def test_a_rank_reads_only_its_own_cut_of_a_checkpoint(tmp_path):
    rows = 1 << 14  # of 4 KiB each
    save_file({"weight": torch.ones(rows, 2048, dtype=torch.bfloat16)}, tmp_path / "model.safetensors")
    whole = SafetensorsWeights(tmp_path).tensor("weight")
    assert whole[: rows // 8].float().sum() == rows // 8 * 2048
    (mapped,) = {each.rss for each in psutil.Process().memory_maps() if each.path.startswith(str(tmp_path))}
    assert whole.nbytes / 8 <= mapped < whole.nbytes / 4
