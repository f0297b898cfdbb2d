"""Tests how another Triton model's signature is read from its config.pbtxt."""

import pytest

from omni_backend.config.signature import Signature
from omni_backend.loading.triton_config import signature_of_triton_model

CONFIG = """\
# Klassifiziert Bilder, größte zuerst
name: "nsfw"
backend: "python"
max_batch_size: 8
input [
  { name: "IMAGE", data_type: TYPE_UINT8, dims: [ -1, -1, 3 ] },
  { name: 'LIMIT' data_type: TYPE_FP32 dims: 1 reshape: { shape: [ ] } optional: true }
]
output { name: "onnx::SCORE.1" data_type: TYPE_FP32 dims: [ 2 ] reshape { shape: [ 1, 2 ] } }
output { name: "LABEL" data_type: TYPE_STRING dims: [ 1 ] }
dynamic_batching { }
"""
SIGNATURE = Signature(
    inputs={"IMAGE": "UINT8[-1,-1,3]", "LIMIT": "optional FP32[1]"},
    outputs={"onnx::SCORE.1": "FP32[2]", "LABEL": "BYTES[1]"},
    batched=True,
)
STRING_IDS = "control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_STRING }"
DECOUPLED = CONFIG + "model_transaction_policy { decoupled: True }"


def repository(folder, **configs):
    for name, config in configs.items():
        (folder / name / "1").mkdir(parents=True)
        if config is not None:
            (folder / name / "config.pbtxt").write_bytes(config.encode() if isinstance(config, str) else config)
    return folder


def ensemble(*steps):
    listed = ", ".join(f'{{ model_name: "{step}" model_version: -1 }}' for step in steps)
    return CONFIG.replace("dynamic_batching { }", f"ensemble_scheduling {{ step [ {listed} ] }}")


SAVED = {
    "clean": CONFIG,
    "crlf": CONFIG.replace("\n", "\r\n"),
    "bom": CONFIG.encode("utf-8-sig"),
    "cp1252": CONFIG.encode("cp1252"),
    "tabs": CONFIG.replace("  ", "\t").rstrip(),
    "newer_triton": CONFIG + "a_future_field { size: 3 }",
    "unusable_output": CONFIG + 'output { name: "STATE" data_type: TYPE_BF16 dims: 4 }',
    "unusable_optional_input": CONFIG + 'input { name: "STATE" data_type: TYPE_BF16 dims: 4 optional: true }',
    "ensemble_that_names_itself": ensemble("nsfw", "elsewhere"),
}


@pytest.mark.parametrize("form", SAVED)
def test_the_signature_is_what_a_caller_sees(tmp_path, form):
    repositories = [repository(tmp_path / "a", other=None), repository(tmp_path / "b", nsfw=SAVED[form])]
    assert signature_of_triton_model("nsfw", repositories) == SIGNATURE


def test_a_model_without_a_batch_size_has_no_batch_axis(tmp_path):
    repository(tmp_path, nsfw=CONFIG.replace("max_batch_size: 8", ""))
    assert not signature_of_triton_model("nsfw", [tmp_path]).batched


REFUSED = {
    "misspelt": ({"nsfw2": CONFIG}, "no --model-repository has this model.*nsfw2"),
    "no_config": ({"nsfw": None}, "does not list the model's inputs and outputs.*signature: {inputs"),
    "no_tensors": ({"nsfw": 'backend: "onnxruntime"'}, "does not list the model's inputs and outputs"),
    "syntax": ({"nsfw": CONFIG.replace("size: 8", "size: eight")}, "config.pbtxt is not a model's config: 4:"),
    "bfloat16": ({"nsfw": CONFIG.replace("UINT8", "BF16")}, "the input 'IMAGE' is BF16"),
    "decoupled": ({"nsfw": DECOUPLED}, "nsfw is decoupled"),
    "string_ids": (
        {"nsfw": f"sequence_batching {{ control_input {{ {STRING_IDS} }} }}"},
        "nsfw takes its sequence ids as strings",
    ),
    "decoupled_step": (
        {"nsfw": ensemble("inner"), "inner": ensemble("llm"), "llm": DECOUPLED},
        "llm, a step of the ensemble nsfw, is decoupled",
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_model_that_cannot_be_a_stage_is_refused_with_the_cause(tmp_path, case):
    configs, cause = REFUSED[case]
    with pytest.raises(ValueError, match=cause):
        signature_of_triton_model("nsfw", [repository(tmp_path, **configs)])


def test_wrong_repositories_are_refused_with_the_cause(tmp_path):
    first = repository(tmp_path / "a", nsfw=CONFIG)
    second = repository(tmp_path / "b", nsfw=CONFIG)
    for repositories, cause in (
        ([], "with --model-repository"),
        ([tmp_path / "c"], "cannot read the model repository .*c: No such file"),
        ([first / "nsfw"], "is one model, and a model repository is the folder above it"),
        ([first, second], "two models are named nsfw"),
    ):
        with pytest.raises(ValueError, match=cause):
            signature_of_triton_model("nsfw", repositories)
