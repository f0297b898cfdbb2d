"""Checkpoints in fp8, against transformers, which widens them on a CPU."""

import re

import pytest
from safetensors.torch import load_file

from omni_backend.errors import StartError
from omni_backend.ops.fp8 import FP8
from tests.support.fp8 import FORMATS, QWEN, edit_config, save_fp8
from tests.support.local import greedy, local, tokens
from tests.support.text import PROMPTS, words


@pytest.mark.parametrize("name", FORMATS)
def test_greedy_tokens_equal_transformers(tmp_path, small_vocabulary, name):
    reference = save_fp8(tmp_path, name, small_vocabulary)
    assert any(weight.dtype is FP8 for weight in load_file(tmp_path / "model.safetensors").values())
    prompts = [PROMPTS[4], PROMPTS[5], words(40)]
    for kernels in ("auto", "torch"):
        with local("text", tmp_path, f"kernels={kernels}") as pipeline:
            asked = [greedy(pipeline, prompt, 24) for prompt in prompts]
            assert list(map(tokens, asked)) == [reference.greedy(prompt, 24) for prompt in prompts]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "awq"}, "is in torch.float8_e4m3fn, and has no fp8 scale"),
        (QWEN | {"fmt": "e5m2"}, "not 'e5m2'"),
        (QWEN | {"weight_block_size": [32, 32]}, "have the shape [4, 4], which fits no fp8 format"),
        (QWEN | {"weight_block_size": "large"}, "the size of its fp8 blocks is 'large'"),
        (None, "has no fp8 scale or quantization_config"),
    ],
)
def test_what_would_be_misread_is_refused(tmp_path, config, message):
    save_fp8(tmp_path, "block-wise")
    edit_config(tmp_path, quantization_config=config)
    with pytest.raises(StartError, match=re.escape(message)):
        local("text", tmp_path)
