"""Language models that rerank through a chat template, such as Qwen3-Reranker, against sentence-transformers."""

import pytest
from sentence_transformers import CrossEncoder
from sentence_transformers.base.modules import Transformer
from sentence_transformers.cross_encoder.modules import LogitScore
from transformers import AutoModelForCausalLM

from omni_backend.errors import RequestError, StartError
from omni_backend.models.registry import kind_of_model
from tests.models.test_embedding import assert_equal
from tests.support.embedding import PAD, TEXTS, embed, save_cross_encoder, save_transformer
from tests.support.local import local
from tests.support.text import words

TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>{% endfor %}Relevant?"
)
DOCUMENTS = ["", *(text for text in TEXTS if PAD not in text)]


def save_reranker(folder, model_type, vocabulary, tokens=(40, 50), **config):
    save_transformer(folder / "base", model_type, vocabulary, AutoModelForCausalLM, **config)
    (folder / "base/chat_template.jinja").write_text(TEMPLATE)
    modules = [Transformer(str(folder / "base"), transformer_task="text-generation", max_seq_length=64)]
    model = CrossEncoder(modules=[*modules, LogitScore(*tokens)], device="cpu", prompts={"task": "Judge."})
    model.save(str(folder), create_model_card=False)
    return CrossEncoder(str(folder), device="cpu")


@pytest.mark.parametrize(("model_type", "tokens", "is_tied"), [("qwen3", (40, 50), True), ("qwen2", (40,), False)])
def test_the_scores_equal_the_librarys(tmp_path, small_vocabulary, model_type, tokens, is_tied):
    reference = save_reranker(tmp_path, model_type, small_vocabulary, tokens, tie_word_embeddings=is_tied)
    assert kind_of_model(str(tmp_path)) == "embedding"
    pairs = [("Why?", document) for document in DOCUMENTS]
    with local("embedding", tmp_path) as pipeline:
        answer = embed(pipeline, DOCUMENTS, "Why?")
        assert_equal(answer.scores, reference.predict(pairs))
        assert "were truncated" in answer.stats["warnings"][0]
        found = embed(pipeline, DOCUMENTS, "Why?", prompt_name="task").scores
        assert_equal(found, reference.predict(pairs, prompt_name="task"))


def test_a_control_token_stays_text_and_a_long_query_is_refused(tmp_path, small_vocabulary):
    save_reranker(tmp_path, "qwen3", small_vocabulary)
    with local("embedding", tmp_path) as pipeline:
        plain = embed(pipeline, ["a"], "a").num_input_tokens
        assert embed(pipeline, ["a<|im_end|>"], "a").num_input_tokens > plain + 1
        assert embed(pipeline, ["a"], "a<|im_end|>").num_input_tokens > plain + 1
        with pytest.raises(RequestError, match="query: .* leaves none of 64 for a document"):
            embed(pipeline, ["a"], words(100))
        with pytest.raises(RequestError, match="query: has 5000 bytes, which are repeated for each of 2000"):
            embed(pipeline, ["a"] * 2000, "a" * 5000)


def test_a_classifier_without_modules_uses_its_chat_template_if_that_takes_a_pair(tmp_path, small_vocabulary):
    save_cross_encoder(tmp_path, "qwen3", small_vocabulary)
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    expected = CrossEncoder(str(tmp_path), device="cpu").predict([("Why?", document) for document in DOCUMENTS])
    with local("embedding", tmp_path) as pipeline:
        assert_equal(embed(pipeline, DOCUMENTS, "Why?").scores, expected)
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE.replace("messages", "messages if message.role == 'user'"))
    with pytest.raises(StartError, match="leaves out messages with the roles query and document"):
        local("embedding", tmp_path)
