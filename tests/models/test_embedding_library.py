"""Embedding models and cross-encoders that run from transformers' own module, against sentence-transformers."""

import pytest
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling

from omni_backend.errors import StartError
from omni_backend.models.embedding.library import LibraryTransformer
from omni_backend.models.registry import kind_of_model
from tests.models.test_embedding import PROMPTS, assert_equal
from tests.support.embedding import TEXTS, WIDTH, change_json, embed, save_cross_encoder, save_embedder
from tests.support.local import local

# The windows are shorter than the texts.
MODERNBERT = {"local_attention": 8, "bos_token_id": 0, "cls_token_id": 0, "eos_token_id": 2, "sep_token_id": 2}
EMBEDDING_GEMMA = {
    "use_bidirectional_attention": True,
    "sliding_window": 8,
    "layer_types": ["sliding_attention", "full_attention"],
    "num_key_value_heads": 2,
    "head_dim": 16,
}


@pytest.mark.parametrize(
    ("model_type", "config", "takes_padding"),
    [
        ("modernbert", MODERNBERT, True),
        ("gemma3_text", EMBEDDING_GEMMA, True),
        ("qwen3", {"is_causal": False}, True),
        ("t5", {"d_ff": 96, "d_kv": 16}, True),
        ("convbert", {"embedding_size": WIDTH}, False),  # Its convolutions would read the padding.
    ],
)
def test_each_text_gets_the_embedding_that_the_library_gives_it_alone(
    tmp_path, small_vocabulary, monkeypatch, model_type, config, takes_padding
):
    after = [Pooling(WIDTH, ["mean", "lasttoken"], include_prompt=False), Dense(2 * WIDTH, 32), Normalize()]
    reference = save_embedder(tmp_path, model_type, small_vocabulary, after, config, prompts=PROMPTS)
    assert kind_of_model(str(tmp_path)) == "embedding"
    masks = []
    inputs = LibraryTransformer._inputs
    with local("embedding", tmp_path) as pipeline:
        monkeypatch.setattr(LibraryTransformer, "_inputs", lambda *args: masks.append(args[-1]) or inputs(*args))
        assert_equal(
            embed(pipeline, TEXTS, prompt_name="query").embeddings, reference.encode_query(TEXTS, batch_size=1)
        )
    assert any(not mask.all() for mask in masks) == takes_padding


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("modernbert", MODERNBERT | {"classifier_pooling": "mean"}),
        ("electra", {}),
        ("qwen3", {}),
        ("llama", {"pad_token_id": None}),
    ],
)
def test_a_cross_encoders_scores_equal_the_librarys(tmp_path, small_vocabulary, model_type, config):
    reference = save_cross_encoder(tmp_path, model_type, small_vocabulary, **config)
    assert kind_of_model(str(tmp_path)) == "embedding"
    with local("embedding", tmp_path) as pipeline:
        expected = reference.predict([("Why?", text) for text in TEXTS], batch_size=1)
        assert_equal(embed(pipeline, TEXTS, "Why?").scores, expected)


def test_model_impl_chooses_the_module_also_in_place_of_a_checkpoints_own_code(tmp_path, small_vocabulary):
    reference = save_embedder(tmp_path, "roberta", small_vocabulary)
    change_json(tmp_path / "config.json", auto_map={"AutoModel": "own.Model"})
    reference.max_seq_length = 126  # RoBERTa does not use the first 2 of its 128 positions.
    with local("embedding", tmp_path, "model_impl=transformers", "max_model_len=auto") as pipeline:
        assert pipeline.stages["encoder"].parts.worker.runner.spec.model_runner is None
        assert_equal(embed(pipeline, TEXTS).embeddings, reference.encode(TEXTS))


def test_what_the_module_cannot_do_is_refused(tmp_path, small_vocabulary):
    save_cross_encoder(tmp_path, "electra", small_vocabulary, num_labels=2)
    for settings, message in (
        ([], "2 labels"),
        (["quantization=int8"], "quantization: this model runs from transformers' own module"),
        (["model_impl=native"], "model_impl: this electra checkpoint has no native model"),
    ):
        with pytest.raises(StartError, match=message):
            local("embedding", tmp_path, *settings)
