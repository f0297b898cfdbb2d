"""The transformers backend on the GPU, against transformers on the CPU."""

import logging

import pytest
import torch

from omni_backend.layers.linear import Linear
from tests.cuda.on_gpu import on_gpu, replays
from tests.support.architectures import load_reference
from tests.support.local import chat, tokens
from tests.support.sweep import (
    NEW_TOKENS,
    OPTIONS,
    assert_follows,
    compare_images,
    in_base64,
    noise_image,
    save_causal,
    save_image_text,
)

SETTINGS = ("model_impl=transformers", "max_num_seqs=2", "max_model_len=256", "kv_cache_memory_bytes=4000000")


def assert_equals_transformers(pipeline, reference):
    prompts = [torch.arange(5, 14)[None], torch.arange(40, 43)[None]]
    no_text = {"text_input": []}
    asked = [pipeline.submit("", tensors=no_text, prompt_token_ids=each[0].tolist(), **OPTIONS) for each in prompts]
    for prompt, responses in zip(prompts, asked, strict=True):
        assert_follows(reference, responses.last(), prompt)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("gpt2", {}),  # it has learned positions, and the library's attention module
        ("glm4_moe", {"num_hidden_layers": 2}),  # it has fused attention, and the library's router
        pytest.param("granite", {}, marks=pytest.mark.long),
        pytest.param("gemma2", {}, marks=pytest.mark.long),
        pytest.param("deepseek_v3", {"num_hidden_layers": 2}, marks=pytest.mark.long),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_decodes_are_replayed_from_graphs(tmp_path, small_vocabulary, model_type, options):
    save_causal(tmp_path, model_type, small_vocabulary, **{"num_hidden_layers": 2} | options)
    with on_gpu("text", tmp_path, *SETTINGS) as pipeline:
        assert_equals_transformers(pipeline, load_reference(tmp_path))
        assert replays(pipeline, "ar") >= NEW_TOKENS - 1


def test_a_module_that_reads_values_on_the_host_runs_eagerly(tmp_path, small_vocabulary, caplog):
    save_causal(tmp_path, "jetmoe", small_vocabulary, num_hidden_layers=1, kv_channels=16)
    with caplog.at_level(logging.INFO), on_gpu("text", tmp_path, *SETTINGS) as pipeline:
        assert_equals_transformers(pipeline, load_reference(tmp_path))
        assert replays(pipeline, "ar") == 0
    assert "steps run without graphs" in caplog.text


@pytest.mark.long
def test_images(tmp_path, small_vocabulary):
    processor = save_image_text(tmp_path, "llava", small_vocabulary)
    with on_gpu("text", tmp_path, *SETTINGS) as pipeline:
        compare_images(pipeline, load_reference(tmp_path), processor)


@pytest.mark.long
def test_two_ranks(tmp_path, small_vocabulary):
    save_causal(tmp_path, "ministral3", small_vocabulary, num_hidden_layers=2)
    with on_gpu("text", tmp_path, *SETTINGS, "devices=0,1", "tensor_parallel_size=2") as pipeline:
        assert_equals_transformers(pipeline, load_reference(tmp_path))
        assert replays(pipeline, "ar") >= NEW_TOKENS - 1


@pytest.mark.long
def test_fp8_with_images(tmp_path, small_vocabulary):
    save_image_text(tmp_path, "qwen2_5_vl", small_vocabulary)
    settings = ("max_num_seqs=2", "max_model_len=128", "max_num_batched_tokens=128", "dtype=auto", "quantization=fp8")
    with on_gpu("text", tmp_path, *settings, "kv_cache_memory_bytes=4000000") as pipeline:
        assert (
            len(tokens(chat(pipeline, "What is this?", [in_base64(noise_image(0, 64, 64))], **OPTIONS))) == NEW_TOKENS
        )
        model = pipeline.stages["ar"].parts.worker.runner.spec.model_runner.model
        dtypes = {layer.matrix.values.dtype for layer in model.decoder.modules() if isinstance(layer, Linear)}
        assert dtypes == {torch.float8_e4m3fn}
