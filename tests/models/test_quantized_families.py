"""Image-text models and embedding models in 4 bits, against their libraries on the dequantized weights."""

import pytest
from sentence_transformers import SentenceTransformer

from omni_backend.ops.grouped import GroupedMatrix
from tests.models.test_embedding import assert_equal
from tests.models.test_vision_lm import CHATS, ask, expected, save_random_qwen3_vl
from tests.support.embedding import TEXTS, embed, save_embedder
from tests.support.gemma3 import save_random_gemma3
from tests.support.local import local, tokens
from tests.support.quantized import compress, save_dequantized
from tests.support.sweep import IMAGE_SETTINGS, compare_images, load_reference, save_image_text

W4 = {"num_bits": 4, "strategy": "group", "group_size": 8}


def quantize(original, tmp_path):
    """Quantizes the blocks, also those of a vision encoder. Returns that checkpoint, and its dequantized twin."""
    folder = tmp_path / "quantized"
    dequantized = compress(original, folder, {"Linear": W4}, ignore=[r"re:(?!.*\.\d+\.)"])
    return folder, save_dequantized(folder, dequantized, tmp_path / "plain")


def count_quantized(pipeline, stage):
    model = pipeline.stages[stage].parts.worker.runner.spec.model_runner.model
    return sum(isinstance(module, GroupedMatrix) for module in model.modules())


@pytest.mark.parametrize("save", [save_random_qwen3_vl, save_random_gemma3])
def test_an_image_text_model_of_our_own(tmp_path, small_vocabulary, save):
    folder, plain = quantize(save(tmp_path / "original", small_vocabulary), tmp_path)
    chats = CHATS[:2]
    with local("text", folder) as pipeline:
        assert [tokens(ask(pipeline, *chat, max_tokens=8)) for chat in chats] == list(expected(plain, chats, 8))
        assert count_quantized(pipeline, "ar") >= 8


def test_an_image_text_model_in_the_transformers_backend(tmp_path, small_vocabulary):
    (tmp_path / "original").mkdir()
    processor = save_image_text(tmp_path / "original", "qwen2_5_vl", small_vocabulary)
    folder, plain = quantize(tmp_path / "original", tmp_path)
    with local("text", folder, *IMAGE_SETTINGS) as pipeline:
        compare_images(pipeline, load_reference(plain), processor)
        assert count_quantized(pipeline, "ar") >= 8


@pytest.mark.parametrize("model_type", ["bert", "qwen3"])
def test_an_embedding_model(tmp_path, small_vocabulary, model_type):
    save_embedder(tmp_path / "original", model_type, small_vocabulary)
    folder, plain = quantize(tmp_path / "original", tmp_path)
    with local("embedding", folder) as pipeline:
        assert_equal(embed(pipeline, TEXTS).embeddings, SentenceTransformer(str(plain), device="cpu").encode(TEXTS))
        assert count_quantized(pipeline, "encoder") >= 8
