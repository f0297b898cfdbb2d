"""Checkpoints with integer weights, against the weights that their own libraries dequantize them to."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from omni_backend.errors import StartError
from omni_backend.layers.linear import Linear
from omni_backend.layers.moe import FusedMoE
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.quantized import read_formats
from omni_backend.loading.quantized.base import SavedLayer
from omni_backend.loading.quantized.config import find_quantization_config
from omni_backend.loading.weights import open_weights
from omni_backend.models.registry import find_family, open_pipeline
from omni_backend.ops.grouped import GroupedMatrix
from omni_backend.worker.load_runner import load_on_meta
from tests.models.test_causal_lm import QWEN3_MOE
from tests.models.test_lora import OPTIONS, adapted
from tests.support import forked_ranks
from tests.support.fp8 import edit_config
from tests.support.gpt_oss import save_random_mxfp4_gpt_oss
from tests.support.kernels import PLAIN
from tests.support.local import greedy, local, result, tokens
from tests.support.quantized import WRITTEN_NAMES, compress, copy_written, make_exact_in_int4, save_dequantized
from tests.support.text import Reference, save_random_model, words

NUMBERS = " ".join(str(3 + index * index % 43) for index in range(32))
W4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
W8 = {"num_bits": 8, "strategy": "channel"}
ASYMMETRIC = {"symmetric": False}
MOE = QWEN3_MOE | {"moe_intermediate_size": 64}
# The model type and its options, and the arguments of `compress`.
COMPRESSED = {
    "W4A16": ("qwen2", {}, {"Linear": W4 | {"actorder": "weight"}}),
    "asymmetric": ("phi3", {}, {"Linear": W4 | ASYMMETRIC}),
    "W8A16": ("llama", {}, {"Linear": W4 | ASYMMETRIC | {"num_bits": 8}}),
    "W8A8": ("llama", {}, {"Linear": W8}, "int-quantized"),
    "W4A8": ("llama", {}, {"Linear": W4 | ASYMMETRIC}, "int-quantized"),
    "by tensor": ("llama", {}, {"Linear": W8 | ASYMMETRIC | {"strategy": "tensor"}}, "int-quantized"),
    "two schemes and the head": ("llama", {}, {"Linear": W4, "re:.*down_proj": W8}, "pack-quantized", []),
    "experts": ("qwen3_moe", MOE, {"Linear": W4 | ASYMMETRIC}, "pack-quantized", ["lm_head", "re:.*mlp.gate$"]),
}


@pytest.fixture(autouse=True)
def quick_ranks(monkeypatch):
    forked_ranks.install(monkeypatch)


def model_of(pipeline):
    return pipeline.stages["ar"].parts.worker.runner.spec.model_runner.model


def block_matrices(model):
    layers = list(model.layers.modules())
    linears = [layer.matrix for layer in layers if isinstance(layer, Linear)]
    return linears + [each for layer in layers if isinstance(layer, FusedMoE) for each in (layer.gate_up, layer.down)]


def assert_reads(folder, dequantized):
    weights = open_weights(Checkpoint(folder), PLAIN, accepts_quantized=True)
    assert len(dequantized) >= 7
    for name, theirs in dequantized.items():
        saved = weights.linear(name.removesuffix(".weight"), *theirs.shape)
        assert saved.grouped is not None
        assert torch.equal(saved.dequantized().weight.to(theirs.dtype), theirs), name


def assert_serves(pipeline, reference, prompt, tolerance, **options):
    assert tokens(greedy(pipeline, prompt, 8, **options)) == reference.greedy(prompt, 8)
    entries = result(greedy(pipeline, prompt, 1, prompt_logprobs=0, **options)).prompt_logprobs
    found = torch.tensor([score["logprob"] for entry in entries[1:] for score in entry.values()])
    prompt_ids = torch.tensor(reference.tokenizer.encode(prompt))
    with torch.no_grad():
        logprobs = reference.model(prompt_ids[None, :-1]).logits[0].log_softmax(1)
    torch.testing.assert_close(found, logprobs.gather(1, prompt_ids[1:, None])[:, 0], atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", WRITTEN_NAMES)
def test_a_checkpoint_that_its_library_wrote(tmp_path, name):
    folder = tmp_path / "quantized"
    dequantized = copy_written(name, folder)
    assert_reads(folder, dequantized)
    reference = Reference(save_dequantized(folder, dequantized, tmp_path / "plain"))
    ways = ["kernels=native", "kernels=torch"]
    if name in ("awq", "gptq_desc_act"):
        ways.append("tensor_parallel_size=2")  # which cuts a group of down_proj in two
    for setting in ways:
        with local("text", folder, setting) as pipeline:
            # The library has rounded the reference's weights to float16.
            assert_serves(pipeline, reference, NUMBERS, tolerance=0.02)
            are_grouped = [isinstance(matrix, GroupedMatrix) for matrix in block_matrices(model_of(pipeline))]
            # Where q, k and v have different orders, they cannot be one quantized matrix.
            assert are_grouped == ([False, True] * 2 if name == "compressed_tensors_actorder" else [True] * 4)


@pytest.mark.parametrize("name", COMPRESSED)
def test_compressed_tensors(tmp_path, small_vocabulary, name):
    model_type, options, *arguments = COMPRESSED[name]
    folder = tmp_path / "quantized"
    original = save_random_model(tmp_path / "original", model_type, small_vocabulary, **options)
    dequantized = compress(original, folder, *arguments)
    assert_reads(folder, dequantized)
    reference = Reference(save_dequantized(folder, dequantized, tmp_path / "plain"))
    ways = ["kernels=native", "kernels=torch"]
    if name == "experts":
        ways += ["tensor_parallel_size=2", "expert_parallel_size=2"]
    if name == "asymmetric":
        ways.append("pipeline_parallel_size=2")
    for setting in ways:
        with local("text", folder, setting) as pipeline:
            assert_serves(pipeline, reference, words(30), tolerance=1e-3)
            assert all(isinstance(matrix, GroupedMatrix) for matrix in block_matrices(model_of(pipeline)))


@pytest.mark.parametrize("model_type", ["granite", "olmoe"])
def test_compressed_tensors_through_the_transformers_backend(tmp_path, small_vocabulary, model_type):
    folder = tmp_path / "quantized"
    options = {"num_experts": 4, "num_experts_per_tok": 2} if model_type == "olmoe" else {}
    original = save_random_model(tmp_path / "original", model_type, small_vocabulary, **options)
    dequantized = compress(original, folder, {"Linear": W4 | ASYMMETRIC}, ignore=["lm_head", "re:.*mlp.gate$"])
    reference = Reference(save_dequantized(folder, dequantized, tmp_path / "plain"))
    with local("text", folder) as pipeline:
        assert_serves(pipeline, reference, words(30), tolerance=1e-3)
        assert sum(isinstance(module, GroupedMatrix) for module in model_of(pipeline).modules()) >= 8


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("model_impl", ["native", "transformers"])
def test_int4_leaves_the_head_8_bits(tmp_path, small_vocabulary, model_impl, tied):
    save_random_model(tmp_path, "llama", small_vocabulary, tie_word_embeddings=tied)
    make_exact_in_int4(tmp_path)
    reference = Reference(tmp_path)
    with local("text", tmp_path, "quantization=int4", f"model_impl={model_impl}", "kernels=torch") as pipeline:
        assert_serves(pipeline, reference, words(30), tolerance=1e-3)
        matrices = [layer.matrix for layer in model_of(pipeline).modules() if isinstance(layer, Linear)]
    is_head = [matrix.outputs == len(reference.tokenizer) for matrix in matrices]
    assert sum(is_head) == 1
    assert [matrix.codes.bits for matrix in matrices] == [8 if each else 4 for each in is_head]


def test_an_ignored_layer_and_an_adapter(tmp_path, small_vocabulary):
    folder = tmp_path / "quantized"
    original = save_random_model(tmp_path / "original", "qwen2", small_vocabulary)
    dequantized = compress(original, folder, {"Linear": W4}, ignore=["lm_head", "model.layers.1.self_attn.k_proj"])
    reference = Reference(save_dequantized(folder, dequantized, tmp_path / "plain"))
    reference.model = adapted(reference.model, tmp_path / "adapter", **OPTIONS["wide"])
    with local("text", folder, f"lora_modules.own={tmp_path / 'adapter'}") as pipeline:
        assert_serves(pipeline, reference, words(30), tolerance=1e-3, lora="own")


def test_a_checkpoint_that_has_both_fp8_and_integers(tmp_path, small_vocabulary):
    folder = tmp_path / "quantized"
    original = save_random_model(tmp_path / "original", "llama", small_vocabulary)
    dequantized = compress(original, folder, {"re:.*mlp.*_proj": W4, "re:.*attn.*_proj": W8 | {"type": "float"}}, None)
    reference = Reference(save_dequantized(folder, dequantized, tmp_path / "plain"))
    with local("text", folder) as pipeline:
        assert_serves(pipeline, reference, words(30), tolerance=1e-3)


def test_experts_that_each_have_an_activation_order(tmp_path, small_vocabulary):
    folder = tmp_path / "quantized"
    original = save_random_model(tmp_path / "original", "qwen3_moe", small_vocabulary, **MOE)
    dequantized = compress(original, folder, {"re:.*experts.*_proj": W4})
    saved = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    for name, weight in dequantized.items():
        layer = name.removesuffix(".weight")
        if ".experts.0." in layer:  # an expert that saw no token in calibration keeps the inputs' own order
            continue
        same_for_gate_and_up = sum(layer.replace("gate_proj", "up_proj").encode())
        groups = torch.randperm(64, generator=torch.Generator().manual_seed(same_for_gate_and_up)) // 32
        saved[f"{layer}.weight_g_idx"] = groups.int()
        scales = saved[f"{layer}.weight_scale"]
        dequantized[name] = (weight / scales.repeat_interleave(32, dim=1)).round() * scales[:, groups]
    save_file(saved, folder / "model.safetensors", {"format": "pt"})
    reference = Reference(save_dequantized(folder, dequantized, tmp_path / "plain"))
    for setting in ("kernels=native", "tensor_parallel_size=2"):
        with local("text", folder, setting) as pipeline:
            assert_serves(pipeline, reference, words(30), tolerance=1e-3)
            assert model_of(pipeline).layers[0].mlp.gate_up.order is not None


def test_gptqs_dynamic_gives_some_layers_other_bits(tmp_path):
    dequantized = copy_written("gptq", tmp_path)
    saved = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    in_8_bits = copy_written("gptq_8_bits", tmp_path / "other")
    dequantized |= {name: weight for name, weight in in_8_bits.items() if "mlp" in name}
    saved |= {name: x for name, x in load_file(tmp_path / "other/model.safetensors").items() if "mlp" in name}
    save_file(saved, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    edit_config(tmp_path, quantization_config=config | {"dynamic": {r"+:.*\.mlp\.": {"bits": 8, "group_size": -1}}})
    assert_reads(tmp_path, dequantized)


def take_quantization_config(folder):
    config = json.loads((folder / "config.json").read_text())
    taken = config.pop("quantization_config")
    (folder / "config.json").write_text(json.dumps(config))
    return taken


OWN_FILES = {
    "gptq_desc_act": ("quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": True, "damp_percent": 0.01}),
    "awq": ("quant_config.json", {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}),
}


@pytest.mark.parametrize("name", OWN_FILES)
def test_an_older_checkpoint_with_a_file_for_its_settings_and_biases_of_zero(tmp_path, name):
    folder = tmp_path / "quantized"
    dequantized = copy_written(name, folder)
    reference = Reference(save_dequantized(folder, dequantized, tmp_path / "plain"))
    take_quantization_config(folder)
    file, settings = OWN_FILES[name]
    (folder / file).write_text(json.dumps(settings))
    saved = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    biases = {key.replace(".weight", ".bias"): torch.zeros(len(x)).half() for key, x in dequantized.items()}
    save_file(biases | saved, folder / "model.safetensors", {"format": "pt"})
    with local("text", folder, "kernels=torch") as pipeline:
        assert_serves(pipeline, reference, NUMBERS, tolerance=0.02)


def test_such_a_file_beside_plain_weights_has_no_effect(tmp_path):
    (tmp_path / "quantize_config.json").write_text(json.dumps({"bits": 4}))
    for tensor, is_quantized in (("up_proj.qweight", True), ("up_proj.weight", False)):
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {tensor: "1.safetensors"}}))
        assert bool(find_quantization_config(tmp_path)) == is_quantized


@pytest.mark.parametrize("key", ["text_config", "compression_config"])
def test_the_other_places_of_the_settings_in_the_config(tmp_path, key):
    dequantized = copy_written("compressed_tensors_actorder", tmp_path)
    settings = take_quantization_config(tmp_path)
    edit_config(tmp_path, **{key: {"quantization_config": settings} if key == "text_config" else settings})
    assert_reads(tmp_path, dequantized)


def test_a_quantized_head_is_read_although_the_config_ties_it(tmp_path, small_vocabulary):
    folder = tmp_path / "quantized"
    original = save_random_model(tmp_path / "original", "llama", small_vocabulary, tie_word_embeddings=False)
    dequantized = compress(original, folder, {"Linear": W4}, ignore=[])
    reference = Reference(save_dequantized(folder, dequantized, tmp_path / "plain"))
    edit_config(folder, tie_word_embeddings=True)
    with local("text", folder, "kernels=torch") as pipeline:
        assert_serves(pipeline, reference, words(30), tolerance=1e-3)


def test_a_library_module_gets_its_quantized_layers_dequantized(tmp_path):
    dequantized = copy_written("awq", tmp_path)
    weights = open_weights(Checkpoint(tmp_path), PLAIN, accepts_quantized=True)
    module = weights.module(
        lambda: torch.nn.ModuleDict({"up_proj": torch.nn.Linear(64, 96, bias=False)}), "model.layers.0.mlp."
    )
    assert torch.equal(module.up_proj.weight.half(), dequantized["model.layers.0.mlp.up_proj.weight"])


@pytest.mark.parametrize("name", ["awq", "gptq", "gptq_8_bits", "mxfp4", "int4"])
def test_the_size_that_the_configs_give_is_the_loaded_one(tmp_path, small_vocabulary, name):
    settings = ["kernels=torch"]
    if name == "mxfp4":
        save_random_mxfp4_gpt_oss(tmp_path, small_vocabulary)
    elif name == "int4":
        save_random_model(tmp_path, "qwen3_moe", small_vocabulary, **MOE)
        settings.append("quantization=int4")
    else:
        copy_written(name, tmp_path)
    config = open_pipeline("text", str(tmp_path), ["dtype=float32", "devices=cpu", *settings])
    _, family, checkpoint = find_family(config, "ar")
    estimate = load_on_meta(family, checkpoint, config, "ar").spec.model_runner.model
    with local("text", tmp_path, *settings) as pipeline:
        model = model_of(pipeline)
        assert estimate.block_sizes == model.block_sizes
        quantized = [matrix for matrix in block_matrices(model) if isinstance(matrix, GroupedMatrix)]
        assert len(quantized) >= 4
        for matrix in quantized:
            weights = matrix.values.shape[:-1].numel() * matrix.inputs
            assert 8 * sum(tensor.nbytes for tensor in matrix.buffers()) / weights < matrix.codes.bits + 1


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": {"type": "int"} | W4 | weights}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"group_0": group}}


GPTQ = {"quant_method": "gptq", "bits": 4}
LAYERS = ["self_attn.q_proj", "mlp.gate", "mlp.gate_proj", "mlp.experts.1.up_proj"]


@pytest.mark.parametrize(
    ("config", "quantized"),
    [
        (GPTQ | {"modules_in_block_to_quantize": [["self_attn.q_proj"], ["mlp.gate_proj"]]}, LAYERS[::2]),
        (GPTQ | {"dynamic": {"lm_head": {}, "-:.*attn.*": {}, "-:.*gate": True}}, LAYERS[3:]),
        (compressed() | {"ignore": ["model.layers.0.self_attn.q_proj", "mlp.gate", "proj"]}, LAYERS[2:]),
        (compressed() | {"ignore": ["re:.*mlp.gate", "re:self_attn", "layers.1.self_attn.q_proj"]}, LAYERS[::3]),
    ],
    ids=["a list of GPTQ's", "dynamic", "names", "patterns"],
)
def test_the_config_tells_the_memory_plan_which_layers_are_quantized(config, quantized):
    _, integers = read_formats(config)
    layers = {name: SavedLayer(f"model.layers.0.{name}", 64, 64, optional=None) for name in LAYERS}
    assert [name for name, layer in layers.items() if integers.expected(layer)] == quantized


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "its quant_method is 'bitsandbytes'"),
        ("awq", {"version": "gemv"}, "this one is 'gemv'"),
        ("awq", {"bits": 3}, "its bits is 3"),
        ("awq", {"group_size": 0}, "group_size is 0"),
        ("awq", {"group_size": 64}, "q_proj.qzeros has the shape [2, 8], and its config says [1, 8]"),
        ("awq", {"quant_method": "gptq"}, "q_proj.qweight has the shape [64, 8], and its config says [8, 64]"),
        ("gptq", {"bits": 3}, "its bits is 3"),
        ("gptq", {"dynamic": {"+:.*mlp.*": {"bits": 2}}}, "its bits is 2"),
        ("gptq", {"dynamic": {"+:(": {}}}, "quantization_config is malformed"),
        ("gptq", compressed() | {"config_groups": ["W4A16"]}, "quantization_config is malformed"),
        ("gptq", compressed() | {"ignore": ["re:("]}, "quantization_config is malformed"),
        ("gptq", {"checkpoint_format": "marlin"}, "not 'marlin'"),
        ("gptq", {"pack_dtype": "int16"}, "not 'int16'"),
        ("gptq", {"rotation": "hadamard"}, "its rotation 'hadamard'"),
        ("gptq", compressed(num_bits=2), "its num_bits is 2"),
        ("gptq", compressed(type="float", strategy="tensor_group"), "not 4 bits by 'tensor_group'"),
        ("gptq", compressed(strategy="block"), "with the strategy 'block'"),
        ("gptq", compressed() | {"format": "marlin-24"}, "in the format 'marlin-24'"),
        ("gptq", compressed() | {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("gptq", compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "'sparse-24-bitmask'"),
        ("compressed_tensors_actorder", compressed(symmetric=False), "lacks its weight_zero_point"),
    ],
)
def test_what_would_be_misread_is_refused(tmp_path, name, changes, message):
    copy_written(name, tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    edit_config(tmp_path, quantization_config=saved | changes)
    with pytest.raises(StartError, match=re.escape(message)):
        local("text", tmp_path)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("awq", "model.layers.0.mlp.act.scales", "a scaled activation function"),
        ("gptq", "model.layers.0.mlp.up_proj.g_idx", "names a group that has no scale"),
    ],
)
def test_a_tensor_that_would_be_misread_is_refused(tmp_path, name, tensor, message):
    copy_written(name, tmp_path)
    saved = {key: value.clone() for key, value in load_file(tmp_path / "model.safetensors").items()}
    save_file(saved | {tensor: torch.arange(64).int()}, tmp_path / "model.safetensors")
    with pytest.raises(StartError, match=message):
        local("text", tmp_path)
