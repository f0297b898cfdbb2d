"""Embedding models and cross-encoders, against sentence-transformers on small random checkpoints."""

import json
import shutil

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling

from omni_backend.errors import RequestError, StartError
from omni_backend.models.embedding.modules import POOLING_FLAGS
from omni_backend.models.embedding.transformer import Encoder
from omni_backend.models.registry import kind_of_model, open_pipeline
from tests.support.embedding import (
    MAX_LENGTH,
    TEXTS,
    WIDTH,
    change_json,
    embed,
    save_cross_encoder,
    save_embedder,
    save_transformer,
    submit,
)
from tests.support.local import assert_nothing_leaks, local, result
from tests.support.server import eventually
from tests.support.text import save_random_model, words

PROMPTS = {"query": "Find this: ", "document": "A passage: ", "topic": "Topic of "}


def assert_equal(found, expected):
    np.testing.assert_allclose(found, expected, atol=5e-5, rtol=1e-4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, small_vocabulary):
    folder = tmp_path_factory.mktemp("embedder")
    after = [Pooling(WIDTH, "mean"), Normalize()]
    save_embedder(folder, "bert", small_vocabulary, after, prompts=PROMPTS, default_prompt_name="topic")
    return folder


@pytest.fixture(scope="module")
def reference(folder):
    return SentenceTransformer(str(folder), device="cpu")


@pytest.fixture(scope="module")
def pipeline(folder):
    with local("embedding", folder, "max_num_batched_tokens=128") as pipeline:
        yield pipeline
        assert_nothing_leaks(pipeline)


@pytest.mark.parametrize(
    ("model_type", "kernels", "config"),
    [
        ("bert", "torch", {}),
        ("bert", "native", {"hidden_act": "gelu_new"}),
        ("camembert", "native", {}),
        ("distilbert", "native", {}),
        ("mpnet", "native", {}),
        ("roberta", "native", {}),
        ("xlm-roberta", "native", {}),
        ("llama", "torch", {}),
        ("mistral", "native", {"sliding_window": 8}),
        ("qwen2", "native", {}),
        ("qwen3", "native", {}),
    ],
)
def test_an_architectures_embeddings_equal_the_librarys(tmp_path, small_vocabulary, model_type, kernels, config):
    reference = save_embedder(tmp_path, model_type, small_vocabulary, config=config)
    assert kind_of_model(str(tmp_path)) == "embedding"
    with local("embedding", tmp_path, f"kernels={kernels}") as pipeline:
        assert_equal(embed(pipeline, TEXTS).embeddings, reference.encode(TEXTS))
        assert_equal(embed(pipeline, TEXTS[3:5]).embeddings, reference.encode(TEXTS[3:5]))
        replays = pipeline.stages["encoder"].parts.worker.runner.spec.model_runner.replays
    has_only_native_ops = kernels == "native" and model_type != "mpnet" and "hidden_act" not in config
    assert (replays > 0) == has_only_native_ops


@pytest.mark.parametrize("model_type", ["bert", "distilbert", "mpnet", "xlm-roberta"])
def test_a_cross_encoders_scores_equal_the_librarys(tmp_path, small_vocabulary, model_type):
    reference = save_cross_encoder(tmp_path, model_type, small_vocabulary)
    assert kind_of_model(str(tmp_path)) == "embedding"
    documents = [*TEXTS, "", words(22), words(23), words(30)]
    with local("embedding", tmp_path) as pipeline:
        for query in ("Why?", words(23), words(30), words(100)):  # either text of a pair may be cut, or both
            expected = reference.predict([(query, document) for document in documents])
            assert_equal(embed(pipeline, documents, query).scores, expected)
        logits = reference.predict([("Why?", TEXTS[0])], activation_fn=torch.nn.Identity())
        assert_equal(embed(pipeline, TEXTS[:1], "Why?", use_activation=False).scores, logits)
        with pytest.raises(RequestError, match="model: is a cross-encoder"):
            embed(pipeline, TEXTS)


def test_a_cross_encoder_that_the_library_has_saved_keeps_its_activation_and_prompt(tmp_path, small_vocabulary):
    save_cross_encoder(tmp_path / "base", "bert", small_vocabulary)
    options = {"activation_fn": torch.nn.Tanh(), "prompts": PROMPTS, "default_prompt_name": "query", "max_length": 30}
    reference = CrossEncoder(str(tmp_path / "base"), device="cpu", **options)
    reference.save(str(tmp_path / "saved"), create_model_card=False)
    with local("embedding", tmp_path / "saved") as pipeline:
        assert_equal(embed(pipeline, TEXTS, "Why?").scores, reference.predict([("Why?", text) for text in TEXTS]))


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_mode_equals_the_librarys(tmp_path, small_vocabulary, include_prompt):
    pooling = Pooling(WIDTH, list(POOLING_FLAGS.values())[::-1], include_prompt=include_prompt)
    reference = save_embedder(tmp_path, "bert", small_vocabulary, [pooling], prompts=PROMPTS)
    with local("embedding", tmp_path) as pipeline:
        prompted = submit(pipeline, TEXTS, prompt_name="query")
        assert_equal(embed(pipeline, TEXTS).embeddings, reference.encode(TEXTS))
        assert_equal(result(prompted).embeddings, reference.encode(TEXTS, prompt_name="query"))


def test_dense_layers_and_a_saved_truncate_dim_are_applied(tmp_path, small_vocabulary):
    after = [
        Pooling(WIDTH, "cls"),
        Dense(WIDTH, 40),
        Normalize(),
        Dense(40, 40, bias=False, activation_function=None, use_residual=True),
        Dense(40, 24, activation_function=torch.nn.GELU(), use_residual=True),
        Normalize(),
    ]
    reference = save_embedder(tmp_path, "bert", small_vocabulary, after, truncate_dim=20)
    with local("embedding", tmp_path) as pipeline:
        found = embed(pipeline, TEXTS).embeddings
    assert found.shape == (len(TEXTS), 20)
    assert_equal(found, reference.encode(TEXTS))


def test_the_files_of_older_releases_are_read(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 20, "do_lower_case": True}))
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True, "pooling_mode_max_tokens": False}
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps({"word_embedding_dimension": WIDTH} | flags))
    with local("embedding", tmp_path) as pipeline:
        assert_equal(embed(pipeline, TEXTS).embeddings, SentenceTransformer(str(tmp_path), device="cpu").encode(TEXTS))


def test_an_encoder_without_modules_gets_mean_pooling(tmp_path, small_vocabulary):
    save_transformer(tmp_path, "roberta", small_vocabulary)
    with local("embedding", tmp_path) as pipeline:
        assert_equal(embed(pipeline, TEXTS).embeddings, SentenceTransformer(str(tmp_path), device="cpu").encode(TEXTS))


def test_requests_share_a_pass_without_padding(folder, reference, monkeypatch):
    passes = []
    run = Encoder.hidden_states
    monkeypatch.setattr(Encoder, "hidden_states", lambda *args: passes.append(len(args[1])) or run(*args))
    with local("embedding", folder, f"max_num_seqs={len(TEXTS)}", "admission_wait_ms=30000") as pipeline:
        answers = [result(responses) for responses in [submit(pipeline, [text]) for text in TEXTS]]
    assert_equal(np.vstack([answer.embeddings for answer in answers]), reference.encode(TEXTS))
    tokens = int(reference.preprocess(TEXTS, prompt=PROMPTS["topic"])["attention_mask"].sum())
    assert passes == [tokens]
    assert sum(answer.num_input_tokens for answer in answers) == tokens


def test_a_short_request_overtakes_a_long_one_which_can_be_cancelled(pipeline, reference):
    many = submit(pipeline, [words(40)] * 2048)
    scheduler = pipeline.stages["encoder"].engine.core.scheduler
    eventually(lambda: any(request.started for request in list(scheduler.requests.values())))
    assert_equal(embed(pipeline, TEXTS).embeddings, reference.encode(TEXTS))
    many.leaving = True
    with pytest.raises(RequestError, match="cancelled"):
        many.last()


def test_the_parameters_equal_the_librarys_arguments(pipeline, reference):
    assert_equal(embed(pipeline, TEXTS, prompt_name="query").embeddings, reference.encode_query(TEXTS))
    shortened = reference.encode(TEXTS, truncate_dim=10, normalize_embeddings=True)
    assert_equal(embed(pipeline, TEXTS, dimensions=10).embeddings, shortened)
    unnormalized = SentenceTransformer(modules=list(reference)[:2], device="cpu").encode(TEXTS, prompt=PROMPTS["topic"])
    assert_equal(embed(pipeline, TEXTS, normalize=False).embeddings, unnormalized)
    cut = reference.encode(TEXTS, processing_kwargs={"text": {"max_length": 12}})
    assert_equal(embed(pipeline, TEXTS, truncate_prompt_tokens=12).embeddings, cut)
    ids = reference.tokenizer(TEXTS[:3]).input_ids
    assert_equal(embed(pipeline, [], prompt_token_ids=ids).embeddings, reference.encode(TEXTS[:3], prompt=""))


def test_an_embedding_model_reranks_by_cosine(pipeline, reference):
    expected = reference.similarity(reference.encode_query("Why?"), reference.encode_document(TEXTS))[0]
    assert_equal(embed(pipeline, TEXTS, "Why?").scores, expected)


def test_truncation_is_reported_unless_it_was_asked_for(pipeline):
    (warning,) = embed(pipeline, ["A", words(200)]).stats["warnings"]
    assert warning.startswith("text_input: 1 of 2 items were truncated; item 1 has")
    assert "warnings" not in embed(pipeline, ["A", words(200)], truncate_prompt_tokens=-1).stats


def test_max_model_len_replaces_the_checkpoints_length(folder):
    longer = SentenceTransformer(str(folder), device="cpu")
    longer.max_seq_length = 100
    with local("embedding", folder, "max_model_len=100") as pipeline:
        assert_equal(embed(pipeline, TEXTS).embeddings, longer.encode(TEXTS))


@pytest.mark.parametrize("setting", ["dtype=bfloat16", "quantization=int8"])
def test_a_lower_precision_stays_near(folder, reference, setting):
    with local("embedding", folder, setting) as pipeline:
        cosines = (embed(pipeline, TEXTS).embeddings * reference.encode(TEXTS)).sum(1)
    assert 0.99 < cosines.min() < 1 - 1e-6


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        ([], {}, "text_input: is required"),
        (["a"] * 2049, {}, "text_input: there are 2049 texts"),
        (["a" * (1 << 20)] * 9, {}, "text_input: the texts have 9437184 bytes in all"),
        ([words(200)], {"truncation": "disabled"}, f"item 0 has .* max_model_len is {MAX_LENGTH}"),
        (["a"], {"dimensions": WIDTH + 1}, "dimensions: is 65"),
        (["a"], {"dimensions": 8, "query": "b"}, "dimensions: cannot go with a query"),
        (["a"], {"use_activation": False}, "use_activation: needs a query"),
        (["a"], {"n": 2}, "n: a text has one embedding"),
        (["a"], {"prompt_name": "other"}, "prompt_name: this model has .*topic"),
        (["a"], {"truncate_prompt_tokens": 2}, "must leave room"),
        (["a"], {"truncate_prompt_tokens": MAX_LENGTH + 1}, "truncate_prompt_tokens: is 49"),
        (["a"], {"prompt_token_ids": [[5]]}, "prompt_token_ids: cannot go with text_input"),
        ([], {"prompt_token_ids": [[5], [99999]]}, "item 1 has the token id 99999"),
        ([], {"prompt_token_ids": [[]]}, "item 0 has no tokens"),
        ([], {"prompt_token_ids": [5]}, "lists of token ids"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused(pipeline, texts, options, message):
    with pytest.raises(RequestError, match=message):
        embed(pipeline, texts, **options)


@pytest.mark.parametrize(
    ("file", "fields", "message"),
    [
        ("config.json", {"model_type": "unheard"}, "its architecture is 'unheard', which transformers does not have"),
        ("config.json", {"model_type": "bart"}, "its architecture is 'bart', which has several parts"),
        ("config.json", {"auto_map": {"AutoModelForSequenceClassification": "own.Model"}}, "its own code"),
        ("config.json", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("config.json", {"auto_map": {"AutoModel": "own.Model"}}, "its own code"),
        ("config.json", {"is_decoder": True}, "is_decoder"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "it is a 'SparseEncoder'"),
        ("sentence_bert_config.json", {"query_length": 32}, "sets 'query_length'"),
        ("sentence_bert_config.json", {"modality_config": {"message": {}}}, "chat template"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling mode 'median'"),
    ],
)
def test_a_checkpoint_that_would_differ_is_refused(folder, tmp_path, file, fields, message):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    change_json(tmp_path / file, **fields)
    with pytest.raises(StartError, match=message):
        local("embedding", tmp_path)


def test_other_modules_heads_and_settings_are_refused(folder, tmp_path, small_vocabulary):
    shutil.copytree(folder, tmp_path / "lstm")
    modules = tmp_path / "lstm/modules.json"
    modules.write_text(modules.read_text().replace('.Normalize"', '.LSTM"'))
    with pytest.raises(StartError, match="its modules are Transformer, Pooling, LSTM"):
        local("embedding", tmp_path / "lstm")
    save_cross_encoder(tmp_path / "labels", "bert", small_vocabulary, num_labels=3)
    with pytest.raises(StartError, match="3 labels"):
        local("embedding", tmp_path / "labels")
    with pytest.raises(StartError, match="the embedding pipeline cannot serve the architecture 'llama'"):
        local("embedding", save_random_model(tmp_path / "llama", "llama", small_vocabulary))
    with pytest.raises(StartError, match="max_model_len: 129 is more than the 128"):
        local("embedding", folder, "max_model_len=129")
    with pytest.raises(StartError, match="max_num_batched_tokens: .* raise it to 48"):
        local("embedding", folder, "max_num_batched_tokens=47")
    with pytest.raises(StartError, match="tensor_parallel_size: has no effect"):
        open_pipeline("embedding", str(folder), ["tensor_parallel_size=2"])
