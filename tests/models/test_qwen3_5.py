"""Qwen3.5 equals transformers, however its recurrent state is cached, preempted or handed over."""

import itertools
import json
import shutil
import time

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from omni_backend.errors import RequestError, StartError
from omni_backend.ops.grouped import GroupedMatrix
from omni_backend.sampling.grammar_matcher import GrammarMatcher
from tests.models import test_video_input as video
from tests.models.test_vision_lm import CHATS, IMAGE, ask, drawing, expected, text
from tests.support import forked_ranks
from tests.support.fp8 import as_qwen_does
from tests.support.local import assert_nothing_leaks, cached_tokens, greedy, local, tokens
from tests.support.parity import assert_text_equals_transformers, split_cases
from tests.support.quantized import compress
from tests.support.qwen3_5 import assert_equal, save_text_only, save_with_vision
from tests.support.text import PROMPTS, Reference, tokens_in, words

SMALL_PAGES = ("block_size=4", "max_num_batched_tokens=24")
PAGE_BYTES = 2048  # with those: one layer's keys and values, or one head of the delta rule's state
STATE_PAGES = 3 * 8 + 3 * 4  # in three layers, a page for each value head and for each key head's convolution


@pytest.fixture(scope="module")
def dense(tmp_path_factory, small_vocabulary):
    return save_text_only(tmp_path_factory.mktemp("qwen3_5"), small_vocabulary)


@pytest.fixture(scope="module")
def reference(dense):
    return Reference(dense)


def serve(kind, folder, *settings):
    pipeline = local(kind, folder, *SMALL_PAGES, "kv_cache_memory_bytes=4MiB", "max_model_len=160", *settings)
    for stage in pipeline.stages.values():  # a state that was not written must not be read
        stage.parts.worker.cache.tensor[:] = torch.nan
    return pipeline


@pytest.mark.parametrize(("kind", "settings"), split_cases(["tensor=2"], ["pipeline=2", "sequence=2", "tensor=4"]))
def test_the_dense_model_equals_transformers(dense, monkeypatch, kind, settings):
    forked_ranks.install(monkeypatch)
    assert_text_equals_transformers(dense, kind, settings)


@pytest.mark.parametrize(("kind", "settings"), split_cases([], ["expert=2", "tensor=2 expert=2"]))
def test_the_model_with_experts_equals_transformers(tmp_path, small_vocabulary, monkeypatch, kind, settings):
    forked_ranks.install(monkeypatch)
    assert_text_equals_transformers(save_text_only(tmp_path, small_vocabulary, experts=True), kind, settings)


@pytest.mark.parametrize(("experts", "kind"), [(False, "text"), (True, "text-split")])
def test_chats_about_images_equal_transformers(tmp_path, small_vocabulary, experts, kind):
    folder = save_with_vision(tmp_path, small_vocabulary, experts)
    wanted = list(expected(folder, CHATS, 8))
    assert wanted[0] != wanted[1]
    with serve(kind, folder, "max_num_batched_tokens=11") as pipeline:
        for _ in ("cold", "cached"):
            asked = [ask(pipeline, *each, max_tokens=8) for each in CHATS]
            assert list(map(tokens, asked)) == wanted
        assert cached_tokens(ask(pipeline, *CHATS[0], max_tokens=1).last(), next(iter(pipeline.stages))) >= 16
        assert_nothing_leaks(pipeline)


def test_a_second_question_about_an_image_starts_from_a_snapshot(tmp_path, small_vocabulary):
    folder = save_with_vision(tmp_path, small_vocabulary)
    image = drawing("red", 256, 256)  # of 64 tokens
    chats = [([{"role": "user", "content": [IMAGE, text(prompt)]}], [image]) for prompt in (PROMPTS[5], PROMPTS[9])]
    with serve("text", folder) as pipeline:
        responses = [ask(pipeline, *chat, max_tokens=8).last() for chat in chats]
    assert [tokens_in(json.loads(each["logprobs"][0])) for each in responses] == list(expected(folder, chats, 8))
    assert cached_tokens(responses[1], "ar") > 64


def test_a_checkpoint_in_fp8_equals_transformers(tmp_path, small_vocabulary):
    """As in the published ones, the delta net's two small projections are not quantized."""
    fp8_reference = as_qwen_does(save_text_only(tmp_path, small_vocabulary), ("_proj", "in_proj_qkv", "in_proj_z"))
    with serve("text", tmp_path) as pipeline:
        assert_equal(pipeline, fp8_reference, [words(30), PROMPTS[0]], 12)


def test_a_checkpoint_in_4_bits_equals_its_dequantized_twin(dense, tmp_path):
    """The projections that are reordered by head, or split into queries and gates, stay in 4 bits."""
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "symmetric": False}
    folder = tmp_path / "quantized"
    dequantized = compress(dense, folder, {"Linear": weights}, ignore=["lm_head", "re:.*in_proj_[ab]$"])
    twin = shutil.copytree(dense, tmp_path / "twin")
    save_file(load_file(dense / "model.safetensors") | dequantized, twin / "model.safetensors", {"format": "pt"})
    with serve("text", folder, "kernels=torch") as pipeline:
        assert_equal(pipeline, Reference(twin), [words(30), PROMPTS[0]], 12)
        layers = pipeline.stages["ar"].parts.worker.runner.spec.model_runner.model.layers
        assert isinstance(layers[0].self_attn.in_proj_qkvz.matrix, GroupedMatrix)
        assert isinstance(layers[2].self_attn.qkv_proj.matrix, GroupedMatrix)


def test_a_chat_about_a_video_equals_transformers(tmp_path, small_vocabulary):
    processor = transformers.AutoProcessor.from_pretrained(save_with_vision(tmp_path, small_vocabulary))
    processor.video_processor = transformers.Qwen3VLVideoProcessor(size=video.SMALL_VIDEOS)
    processor.save_pretrained(tmp_path)
    chats = video.CHATS[:2]
    wanted = [answer for _, answer in video.expected_answers(tmp_path, chats)]
    assert wanted[0] != wanted[1]
    with serve("text", tmp_path, "max_model_len=512") as pipeline:
        assert [tokens(video.ask(pipeline, *chat)) for chat in chats] == wanted


def test_on_a_cpu_every_step_is_replayed_from_one_graph(tmp_path, small_vocabulary):
    folder = save_text_only(tmp_path, small_vocabulary, experts=True)
    with serve("text", folder, "enable_prefix_caching=false") as pipeline:
        assert_equal(pipeline, Reference(folder), [words(30)], 5)
        assert pipeline.stages["ar"].parts.worker.runner.spec.model_runner.replays == 2 + 4  # chunks and decodes


def test_a_chats_next_turn_and_the_third_prompt_with_one_prefix_start_from_a_snapshot(dense, reference):
    def hit_of(prompt):
        last = greedy(pipeline, prompt, 6).last()
        assert tokens_in(json.loads(last["logprobs"][0])) == reference.greedy(prompt, 6)
        return cached_tokens(last, "ar")

    with serve("text", dense) as pipeline:
        assert hit_of(words(42)) == 0
        assert hit_of(words(42) + PROMPTS[5]) == 40
        assert hit_of(words(25) + PROMPTS[1]) == 0  # the keys and values are cached, and the state is not
        assert hit_of(words(25) + PROMPTS[2]) == 24
        assert hit_of(words(42)) == 40
        assert_nothing_leaks(pipeline)


@pytest.mark.parametrize("caching", ["true", "false"])
def test_preempted_requests_resume_to_the_same_tokens(dense, reference, caching):
    pool = f"kv_cache_memory_bytes={(4 * STATE_PAGES + 20) * PAGE_BYTES}"
    with serve("text", dense, pool, f"enable_prefix_caching={caching}") as pipeline:
        assert_equal(pipeline, reference, [words(3), words(18), PROMPTS[4]], 50)
        assert pipeline.stages["ar"].totals["omni_preemptions_total"] > 0
        assert_nothing_leaks(pipeline)


def test_a_pool_without_room_for_the_states_is_refused_with_the_size_that_would_do(dense):
    needed = (3 * STATE_PAGES + 160 // 4) * PAGE_BYTES
    with pytest.raises(StartError, match=f"raise it to {needed}, or lower max_model_len to 156"):
        serve("text", dense, f"kv_cache_memory_bytes={needed - PAGE_BYTES}")


@pytest.mark.parametrize("connector", ["nixl", "inline"])
def test_a_handoff_moves_one_state_and_the_pages_that_the_consumer_lacks(dense, reference, connector):
    with serve("text-split", dense, f"kv_transfer_config.kv_connector={connector}") as pipeline:
        totals = pipeline.stages["decode"].totals
        assert_equal(pipeline, reference, [words(41)], 8)
        assert totals["omni_kv_transfer_bytes_total"] == (10 + STATE_PAGES) * PAGE_BYTES
        assert_equal(pipeline, reference, [words(41)], 8)
        assert totals["omni_kv_transfer_bytes_total"] == (10 + 2 * STATE_PAGES) * PAGE_BYTES
        for length in (1, 2, 24, 25, 26):
            for _ in ("cold", "cached"):
                assert_equal(pipeline, reference, [words(length)], 8, cache_salt=str(length))
        assert_nothing_leaks(pipeline)


@pytest.mark.parametrize(
    "ranks",
    [
        "decode.pipeline",
        *(
            pytest.param(each, marks=pytest.mark.long)
            for each in ("prefill.pipeline", "prefill.tensor", "decode.sequence")
        ),
    ],
)
def test_a_handoff_to_or_from_several_ranks_equals_transformers(dense, reference, monkeypatch, ranks):
    forked_ranks.install(monkeypatch)
    with serve("text-split", dense, f"stages.{ranks}_parallel_size=2") as pipeline:
        for _ in ("cold", "cached"):
            assert_equal(pipeline, reference, [words(41), PROMPTS[0], PROMPTS[4]], 12)
        assert_nothing_leaks(pipeline)


def test_ranks_that_cannot_split_the_recurrent_heads_are_refused(tmp_path, small_vocabulary):
    folder = save_text_only(tmp_path, small_vocabulary, linear_num_key_heads=1)
    with pytest.raises(StartError, match="1 heads in its recurrent layers, so it can be 1"):
        serve("text", folder, "tensor_parallel_size=2")


@pytest.mark.parametrize("asynchronous", [False, True], ids=["in turn", "launched behind each other"])
def test_a_step_that_fails_after_it_has_written_its_states_is_run_again(dense, reference, asynchronous):
    with serve("text", dense) as pipeline:
        worker = pipeline.stages["ar"].parts.worker
        worker._stream.asynchronous = asynchronous
        launch = worker.runner.launch
        faults = []

        def failing(batch, cache, pending):
            outputs = launch(batch, cache, pending)
            if any(task.params.max_tokens == 9 and len(task.written) >= 4 for _, task in batch):
                faults.append(len(batch))
                raise ZeroDivisionError
            return outputs

        worker.runner.launch = failing
        neighbours = [greedy(pipeline, prompt, 60) for prompt in PROMPTS[:2]]
        with pytest.raises(RequestError, match="ZeroDivisionError"):
            greedy(pipeline, PROMPTS[2], 9).last()
        assert list(map(tokens, neighbours)) == [reference.greedy(prompt, 60) for prompt in PROMPTS[:2]]
        assert max(faults) == 3
        assert_nothing_leaks(pipeline)


def test_a_step_whose_grammar_mask_is_late_is_repeated_from_the_same_state(dense, monkeypatch):
    options = {"structured_outputs": {"regex": "[a-z ]{60,80}"}, "max_tokens": 20, "logprobs": 0}
    compute = GrammarMatcher._compute
    delays = itertools.cycle([0, 0, 0.06, 0, 0])

    def delayed(guide, *arguments):
        time.sleep(next(delays))
        return compute(guide, *arguments)

    def answers():
        asked = [pipeline.submit(words(17 + seed), seed=seed, **options) for seed in range(3)]
        return list(map(tokens, asked))

    with serve("text", dense) as pipeline:
        stage = pipeline.stages["ar"]
        wanted = answers()
        monkeypatch.setattr(GrammarMatcher, "_compute", delayed)
        scheduler = stage.engine.core.scheduler
        suspend = scheduler.suspend
        discarded = []
        scheduler.suspend = lambda request: (discarded.append(request.in_flight), suspend(request))
        for stage.parts.worker._stream.asynchronous in (False, True):
            discarded.clear()
            assert answers() == wanted
            assert 2 in discarded
        assert_nothing_leaks(pipeline)


def test_an_adapter_that_was_trained_without_the_image_encoder_equals_peft(tmp_path, small_vocabulary):
    folder = save_with_vision(tmp_path / "model", small_vocabulary, experts=True)
    adapted = Reference(folder)
    assert isinstance(adapted.model, transformers.Qwen3_5MoeForCausalLM)
    plain = adapted.greedy(words(30), 8)
    targets = r".*(self_attn|linear_attn|shared_expert)\.\w*proj\w*|.*shared_expert_gate"
    config = LoraConfig(r=2, lora_alpha=2, target_modules=targets, init_lora_weights=False)
    adapted.model = get_peft_model(adapted.model, config)
    adapted.model.save_pretrained(tmp_path / "adapter")
    wanted = adapted.greedy(words(30), 8, use_cache=True)
    assert wanted != plain
    with serve("text", folder, f"lora_modules.own={tmp_path / 'adapter'}") as pipeline:
        asked = [greedy(pipeline, words(30), 8, lora=lora) for lora in ("own", None)]
        assert list(map(tokens, asked)) == [wanted, plain]
