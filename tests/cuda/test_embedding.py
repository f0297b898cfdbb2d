"""Embedding models and cross-encoders on the GPU, against sentence-transformers on the CPU."""

import numpy as np
import pytest
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling

from omni_backend.models.embedding.modules import POOLING_FLAGS
from tests.cuda.on_gpu import cudnn_attention_plans, on_gpu, watch_waits
from tests.support.embedding import TEXTS, WIDTH, embed, save_cross_encoder, save_embedder

FEW_TEXTS = TEXTS[4:10]


@pytest.mark.parametrize(
    ("model_type", "setting"),
    [("bert", "cpu_offload=true"), ("mpnet", "kernels=auto"), ("roberta", "model_impl=transformers")],
)
def test_an_encoder_equals_the_library(tmp_path, vocabulary, model_type, setting):
    modes = list(POOLING_FLAGS.values())
    after = [Pooling(WIDTH, modes), Dense(len(modes) * WIDTH, 32), Normalize()]
    reference = save_embedder(tmp_path, model_type, vocabulary, after)
    with on_gpu("embedding", tmp_path, setting) as pipeline:
        found = embed(pipeline, FEW_TEXTS).embeddings
    np.testing.assert_allclose(found, reference.encode(FEW_TEXTS), atol=1e-4)


def test_a_cross_encoder_equals_the_library(tmp_path, vocabulary):
    reference = save_cross_encoder(tmp_path, "bert", vocabulary)
    with on_gpu("embedding", tmp_path) as pipeline:
        found = embed(pipeline, FEW_TEXTS, "Why?").scores
    np.testing.assert_allclose(found, reference.predict([("Why?", text) for text in FEW_TEXTS]), atol=1e-4)


@pytest.mark.simulated
@pytest.mark.parametrize(("model_type", "setting"), [("qwen3", "kernels=auto"), ("roberta", "quantization=fp8")])
def test_in_bfloat16_a_step_waits_once_and_builds_no_cudnn_plan(tmp_path, vocabulary, monkeypatch, model_type, setting):
    reference = save_embedder(tmp_path, model_type, vocabulary)
    with on_gpu("embedding", tmp_path, "dtype=auto", setting) as pipeline:
        assert pipeline.stages["encoder"].parts.worker.placement.dtype_name == "bfloat16"
        plans_at_start = cudnn_attention_plans()
        waits = watch_waits(monkeypatch)
        found = embed(pipeline, FEW_TEXTS, normalize=True).embeddings
    assert (found * reference.encode(FEW_TEXTS, normalize_embeddings=True)).sum(1).min() > 0.97
    assert [len(step) for step in waits] == [1]
    assert cudnn_attention_plans() == plans_at_start
