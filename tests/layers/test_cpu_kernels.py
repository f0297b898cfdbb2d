"""The native ops and the plain ops in whole models, against transformers and diffusers."""

import shutil

import pytest
import torch
from torchao.quantization import Int8WeightOnlyConfig, quantize_

from omni_backend.attention.metadata import AttentionMetadata
from omni_backend.bench.reference import StockOmniGen
from omni_backend.config.pipeline_file import load_pipeline
from omni_backend.runners.model_input import ModelInput
from omni_backend.scheduler.output import ScheduledSequence, block_table
from omni_backend.worker.build import build_stage
from tests.families import dit
from tests.models.test_causal_lm import ARCHITECTURES
from tests.support.local import greedy, local, picture, tokens
from tests.support.pictures import largest_error
from tests.support.text import PROMPTS, Reference, save_random_model, words


def is_native(pipeline):
    return pipeline.stages["ar"].parts.worker.runner.spec.kernels.name == "native"


@torch.inference_mode()
def last_logits(worker, seqs):
    runner = worker.runner.spec.model_runner
    metadata = AttentionMetadata.causal(seqs)
    embedded = runner.model.embed(torch.tensor([token for seq in seqs for token in seq.tokens]))
    hidden = runner.run(ModelInput(embedded, runner.model.cos_sin(metadata.kv_lens - 1), metadata, worker.cache))
    return runner.model.compute_logits(hidden[metadata.counts.cumsum() - 1])


def block_bytes(worker):
    return sum(worker.runner.spec.model_runner.model.block_sizes)


def assert_equals_transformers(pipeline, reference):
    asked = [greedy(pipeline, prompt, 16) for prompt in PROMPTS[9:13]]
    assert list(map(tokens, asked)) == [reference.greedy(prompt, 16) for prompt in PROMPTS[9:13]]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_with_enforce_eager_greedy_tokens_equal_transformers(tmp_path, small_vocabulary, name):
    model_type, options = ARCHITECTURES[name]
    reference = Reference(save_random_model(tmp_path, model_type, small_vocabulary, **options))
    with local("text", tmp_path, "enforce_eager=true", "max_num_batched_tokens=24") as pipeline:
        assert not is_native(pipeline)
        assert_equals_transformers(pipeline, reference)


def test_with_enforce_eager_omnigen_equals_diffusers(omnigen_folder, stock_omnigen):
    size = {"height": 64, "width": 32, "num_inference_steps": 3}
    with local("image", omnigen_folder, "enforce_eager=true") as pipeline:
        ours = picture(pipeline.submit("a cat", seed=1, **size))
    assert largest_error(ours, stock_omnigen("a cat", seed=1, **size)[0]) <= 2


@pytest.mark.parametrize("options", [{"hidden_act": "gelu"}, {"intermediate_size": 90}], ids=str)
def test_a_case_that_the_kernels_lack_runs_in_the_plain_op_and_without_graphs(tmp_path, options):
    reference = Reference(save_random_model(tmp_path, "llama", **options))
    with local("text", tmp_path) as pipeline:
        assert is_native(pipeline)
        assert_equals_transformers(pipeline, reference)
        assert not pipeline.stages["ar"].parts.worker.runner.spec.model_runner.replays


@pytest.fixture(scope="module")
def odd_model(tmp_path_factory):
    """Three heads share keys, some layers slide, and the vocabulary does not fill a panel."""
    sizes = {"num_attention_heads": 6, "head_dim": 48, "vocab_size": 49157, "attention_bias": True}
    sliding = {"use_sliding_window": True, "sliding_window": 37, "max_window_layers": 1, "initializer_range": 0.1}
    return save_random_model(tmp_path_factory.mktemp("qwen3"), "qwen3", **sizes, **sliding)


@pytest.mark.parametrize("kernels", ["native", "torch"])
@pytest.mark.parametrize(
    ("dtype", "quantization", "tolerance"),
    [("float32", None, 1e-5), ("bfloat16", None, 0.03), ("float32", "int8", 1e-5)],
)
def test_logits_equal_transformers_whatever_lies_in_the_pool(odd_model, kernels, dtype, quantization, tolerance):
    settings = [f"dtype={dtype}", f"quantization={quantization or ''}", f"enforce_eager={kernels == 'torch'}"]
    settings += ["devices=cpu", "block_size=7", "kv_cache_memory_bytes=2MiB", "max_model_len=256", "cpu_threads=3"]
    worker = build_stage(load_pipeline("text", str(odd_model), settings), "ar").worker
    model = Reference(odd_model).model.requires_grad_(False)
    if quantization:
        quantize_(model, Int8WeightOnlyConfig(version=2, set_inductor_config=False))
    assert worker.runner.spec.kernels.name == kernels
    worker.cache.tensor[:] = torch.nan

    torch.manual_seed(0)
    seqs = torch.randint(49157, (4, 200))
    pages_per_seq = 29 * len(worker.cache.layout.windows)
    pages = torch.randperm(len(worker.cache.tensor))[: 4 * pages_per_seq].view(4, pages_per_seq).tolist()
    expected = model(seqs).logits
    done = [0] * 4
    for counts in [(1, 2, 13, 150), (64, 1, 3, 1), (1, 1, 1, 1), (43, 6, 22, 11), (1, 1, 1, 1), (1, 1, 1, 1)]:
        ends = [start + count for start, count in zip(done, counts, strict=True)]
        scheduled_seqs = [
            ScheduledSequence(0, block_table(pages[i]), done[i], tuple(seqs[i, done[i] : ends[i]].tolist()))
            for i in range(4)
        ]
        ours = last_logits(worker, scheduled_seqs)
        theirs = expected[range(4), [end - 1 for end in ends]]
        assert ((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).max() < tolerance
        done = ends
    assert worker.runner.spec.model_runner.replays == (6 if kernels == "native" else 0)


def test_weights_saved_in_bfloat16_give_float32s_logits_from_half_the_memory(odd_model, tmp_path):
    shutil.copytree(odd_model, tmp_path, dirs_exist_ok=True)
    Reference(odd_model).model.bfloat16().save_pretrained(tmp_path)
    settings = ["dtype=float32", "devices=cpu", "kv_cache_memory_bytes=2MiB", "max_model_len=256"]
    wide, narrow = (
        build_stage(load_pipeline("text", str(each), settings), "ar").worker for each in (odd_model, tmp_path)
    )
    assert block_bytes(narrow) < 0.52 * block_bytes(wide)
    with torch.inference_mode():
        for count in (1, 7, 30):
            seq = ScheduledSequence(
                0, block_table(range(2 * len(narrow.cache.layout.windows))), 0, tuple(range(100, 100 + count))
            )
            theirs = Reference(tmp_path).model(torch.tensor([seq.tokens])).logits[0, -1]
            assert (last_logits(narrow, [seq])[0] - theirs).norm() < 1e-5 * theirs.norm()


@pytest.mark.parametrize(("page", "start"), [(1 << 30, 0), (-1, 0), (0, 16)])
def test_the_kernel_is_never_given_a_step_that_reaches_outside_its_pages(odd_model, page, start):
    worker = build_stage(load_pipeline("text", str(odd_model), ["dtype=float32", "devices=cpu"]), "ar").worker
    scheduled_seq = ScheduledSequence(0, block_table([page] * len(worker.cache.layout.windows)), start, (1,))
    with pytest.raises(ValueError, match="outside its pages"):
        last_logits(worker, [scheduled_seq])


def test_omnigen_in_int8_equals_diffusers_with_its_blocks_quantized(omnigen_folder):
    stock, size = StockOmniGen(omnigen_folder), {"height": 64, "width": 32, "num_inference_steps": 3}
    quantize_(stock.pipeline.transformer.layers, Int8WeightOnlyConfig(version=2, set_inductor_config=False))
    with local("image", omnigen_folder, "quantization=int8") as pipeline:
        assert largest_error(picture(pipeline.submit(words(40), seed=1, **size)), stock(words(40), 1, **size)[0]) <= 2


@pytest.mark.parametrize("name", ["flux", "qwen"])
def test_a_diffusion_transformer_replays_from_a_graph_and_equals_diffusers(dit_folder, name):
    case = next(iter(dit.CASES[name].values()))
    with local("image", dit_folder(name)) as pipeline:
        dit.check(dit.drawn(case.submit(pipeline)), case, dit_folder(name))
        assert pipeline.stages["diffusion"].parts.worker.runner.spec.model_runner.replays
