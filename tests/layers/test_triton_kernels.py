"""Every family on our GPU kernels, against its reference. Without a GPU they run in the interpreter."""

from dataclasses import replace

import pytest
import torch

from omni_backend.models.registry import open_pipeline
from tests.distributed.test_ranks import split
from tests.models.test_causal_lm import ARCHITECTURES
from tests.models.test_qwen3_omni import ASKS, check
from tests.support.families import PAGED, Family, answer_in, submit
from tests.support.local import assert_nothing_leaks, greedy, local, picture, tokens
from tests.support.pictures import judge, largest_error
from tests.support.text import PROMPTS, Reference, save_random_model, words

long = pytest.mark.long
KERNELS = ["kernels=triton", *["devices=auto"] * torch.cuda.is_available(), "kv_cache_memory_bytes=16MiB"]
# What CI runs of each: with two branches and an input image, with experts and a time token, with a norm in groups.
SMALL = {
    "bagel": ["draw", "edit"],
    "hunyuan_image3": ["images"],
    "sensenova": ["unguided"],
    "cosmos3": ["half patches"],
}


def on_kernels(kind, model, *settings):
    stages = open_pipeline(kind, str(model), settings).stages.values()
    if 0 < torch.cuda.device_count() < max(stage.parallel.ranks for stage in stages):
        pytest.skip("needs a GPU for each rank")
    pipeline = local(kind, model, *KERNELS, *settings)
    for stage in pipeline.stages.values():
        worker = stage.parts.worker
        if worker.cache.pages:
            assert (worker.runner.kernels.name, worker.runner.kernels.fallbacks) == ("triton", {})
            worker.cache.tensor[:] = torch.nan
    return pipeline


def replays(pipeline, stage):
    stack = pipeline.stages[stage].parts.worker.runner.stack
    return getattr(stack, "_own", stack).replays


@pytest.mark.timeout(3000)
@pytest.mark.parametrize(
    "how", ["small", pytest.param("whole", marks=long), pytest.param("without graphs", marks=long)]
)
@pytest.mark.parametrize("name", PAGED)
def test_image_families_cold_and_then_on_a_hit_in_a_mixed_batch(tmp_path, name, how):
    family, whole, eager = Family(name, tmp_path), how == "whole", how == "without graphs"
    cases = list(family.cases) if whole else SMALL[name]
    with on_kernels(
        "image", tmp_path, "max_model_len=2048", "request_timeout=3000", f"enforce_eager={eager}"
    ) as pipeline:
        for case in cases:
            answer_in(submit(pipeline, family.cases[case]).last()).assert_equals(family.expected(case))
        for case, responses in [(case, submit(pipeline, family.cases[case])) for case in cases * whole]:
            answer_in(responses.last()).assert_equals(family.expected(case))
        assert eager or replays(pipeline, "diffusion")
        assert_nothing_leaks(pipeline)


def assert_equals_transformers(pipeline, reference, count):
    prompts = [PROMPTS[4], PROMPTS[5], words(40)]
    asked = [greedy(pipeline, prompt, count) for prompt in prompts]
    assert list(map(tokens, asked)) == [reference.greedy(prompt, count) for prompt in prompts]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_language_models(tmp_path, name):
    model_type, options = ARCHITECTURES[name]
    reference = Reference(save_random_model(tmp_path, model_type, **options))
    with on_kernels("text", tmp_path, "max_num_batched_tokens=24", "max_model_len=64") as pipeline:
        assert_equals_transformers(pipeline, reference, 5)
        assert replays(pipeline, "ar")


@pytest.mark.parametrize(
    "sizes", ["tensor=2", *(pytest.param(each, marks=long) for each in ("sequence=2", "pipeline=2"))]
)
def test_a_decode_step_over_ranks_is_replayed_from_a_graph(tmp_path, sizes):
    reference = Reference(save_random_model(tmp_path, "qwen3", head_dim=16))
    with on_kernels("text", tmp_path, "max_model_len=64", *split("ar", sizes)) as pipeline:
        assert_equals_transformers(pipeline, reference, 5)
        assert replays(pipeline, "ar") >= 3


@long
@pytest.mark.parametrize("sizes", ["tensor=2 cfg=2", "sequence=2 pipeline=2"])
def test_a_denoising_step_over_ranks_is_replayed_from_a_graph(omnigen_folder, stock_omnigen, sizes):
    size = {"height": 48, "width": 32, "num_inference_steps": 3}
    with on_kernels("image", omnigen_folder, "max_model_len=256", *split("diffusion", sizes)) as pipeline:
        assert (
            largest_error(picture(pipeline.submit(words(40), seed=1, **size)), stock_omnigen(words(40), 1, **size)[0])
            <= 2
        )
        assert replays(pipeline, "diffusion") >= 3


@long
@pytest.mark.parametrize(
    ("stage", "sizes"), [("ar", "sequence=2"), ("diffusion", "tensor=2"), ("diffusion", "sequence=2")]
)
def test_two_branches_over_ranks(tmp_path, stage, sizes):
    family = Family("bagel", tmp_path)
    with on_kernels("image", tmp_path, "max_model_len=2048", *split(stage, sizes)) as pipeline:
        answer_in(submit(pipeline, family.cases["edit"]).last()).assert_equals(family.expected("edit"))


@pytest.mark.parametrize(
    "asks", [[replace(ASKS[1], frames=5, max_tokens=5)], pytest.param(ASKS[:4], marks=long)], ids=["small", "whole"]
)
def test_qwen3_omni(qwen_folder, stock_qwen, asks):
    with on_kernels("speech", qwen_folder, "max_model_len=512", "request_timeout=3000") as pipeline:
        for ask, responses in [(ask, ask.submit(pipeline)) for ask in asks]:
            check(responses, ask.stock(stock_qwen))
        assert replays(pipeline, "thinker") and replays(pipeline, "talker")
        assert pipeline.stages["talker"].parts.worker.runner._predictor.replays


def test_the_sketch_network_reads_its_prompt():
    with local("image", None, "stages.diffusion.kernels=triton") as pipeline:
        drawn = picture(pipeline.submit("a blue square at the top", seed=1, num_inference_steps=4))
    assert judge(drawn) == ("blue", "square", "top")
