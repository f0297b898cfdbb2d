"""The transformers backend's features and refusals. `test_transformers_sweep.py` has its architectures."""

import json
import logging
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.llama import modeling_llama

from omni_backend.errors import RequestError, StartError
from omni_backend.layers.linear import Linear
from omni_backend.layers.moe import FusedMoE
from omni_backend.models.registry import find_family, kind_of_model, open_pipeline
from omni_backend.models.transformers_backend.check import check_text
from omni_backend.models.transformers_backend.fusion import FusedAttention
from omni_backend.models.transformers_backend.model import TransformersModel
from omni_backend.ops.grouped import GroupedMatrix
from omni_backend.worker.load_runner import load_on_meta
from tests.models.test_lora import adapted
from tests.support import forked_ranks
from tests.support.architectures import load_reference
from tests.support.fp8 import edit_config
from tests.support.local import assert_nothing_leaks, chat, greedy, local, tokens
from tests.support.quantized import compress, save_dequantized
from tests.support.sweep import (
    IMAGE_SETTINGS,
    NEW_TOKENS,
    OPTIONS,
    SETTINGS,
    TEXT_SETTINGS,
    assert_follows,
    compare_images,
    compare_text,
    in_base64,
    noise_image,
    save_causal,
    save_image_text,
)


@pytest.fixture(autouse=True)
def quick_ranks(monkeypatch):
    forked_ranks.install(monkeypatch)


@pytest.fixture
def save(tmp_path, small_vocabulary):
    return lambda model_type, **options: save_causal(tmp_path / model_type, model_type, small_vocabulary, **options)


def model_runner_of(pipeline):
    return next(iter(pipeline.stages.values())).parts.worker.runner.spec.model_runner


def layers_of(pipeline, kind):
    return [layer for layer in model_runner_of(pipeline).model.modules() if isinstance(layer, kind)]


def assert_equals_transformers(folder, *settings, kind="text"):
    with local(kind, folder, *TEXT_SETTINGS, *settings) as pipeline:
        compare_text(pipeline, load_reference(folder))
        assert_nothing_leaks(pipeline)


def test_model_impl_chooses_between_our_model_and_the_librarys(save):
    def package(folder, model_impl):
        pipeline = open_pipeline("text", str(folder), [f"model_impl={model_impl}"])
        return find_family(pipeline, "ar")[1].split(".")[2]

    llama = save("llama")
    granite = save("granite")
    assert [package(llama, each) for each in ("auto", "native", "vllm")] == ["causal_lm"] * 3
    assert package(llama, "transformers") == package(granite, "auto") == "transformers_backend"
    assert kind_of_model(str(granite)) == "text"
    with pytest.raises(StartError, match="cannot serve the architecture 'granite'; it has no native model"):
        package(granite, "native")


@pytest.mark.parametrize(
    ("model_type", "kind", "setting"),
    [
        ("smollm3", "text-split", "kernels=torch"),
        ("gemma4_text", "text-split", "kernels=native"),  # its layers' heads differ, and some share their keys
        ("granite", "text", "tensor_parallel_size=2"),  # its attention is fused
        ("ministral3", "text", "tensor_parallel_size=2"),  # its attention is the library's, on each rank's heads
        ("olmo2", "text", "tensor_parallel_size=2"),  # every rank computes all heads, for a norm across them
        ("glm4_moe", "text", "expert_parallel_size=2"),
        pytest.param("deepseek_v3", "text", "tensor_parallel_size=2", marks=pytest.mark.long),
        pytest.param("granite_swa", "text", "tensor_parallel_size=2", marks=pytest.mark.long),
    ],
)
def test_stages_and_ranks(save, model_type, kind, setting):
    assert_equals_transformers(save(model_type), setting, kind=kind)


@pytest.mark.parametrize(("model_type", "has_graphs"), [("smollm3", True), ("qwen3", True), ("gpt2", False)])
def test_a_cpu_replays_graphs_of_a_model_that_is_fused_whole(save, caplog, model_type, has_graphs):
    folder = save(model_type)
    with caplog.at_level(logging.INFO), local("text", folder, *TEXT_SETTINGS, "kernels=native") as pipeline:
        compare_text(pipeline, load_reference(folder))
        assert (model_runner_of(pipeline).replays > 0) == has_graphs
    assert ("steps run without graphs" not in caplog.text) == has_graphs


@pytest.mark.parametrize(
    ("model_type", "setting"),
    [
        ("gpt2", "kernels=native"),
        ("smollm3", "kernels=native"),
        ("ministral3", "tensor_parallel_size=2"),
        ("falcon", "kernels=torch"),  # its linear layers have a class of their own
    ],
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_an_adapter_equals_pefts(save, tmp_path, model_type, setting):
    folder = save(model_type)
    base = load_reference(folder)
    tuned = adapted(base, tmp_path / "adapter", r=4, lora_alpha=2, target_modules="all-linear")
    with local("text", folder, *TEXT_SETTINGS, setting, f"lora_modules.tuned={tmp_path / 'adapter'}") as pipeline:
        compare_text(pipeline, tuned, lora="tuned")
        compare_text(pipeline, base)


def test_int8_gives_the_tokens_of_our_own_model(save):
    folder = save("mixtral")
    answers = []
    for model_impl in ("native", "transformers"):
        with local("text", folder, "quantization=int8", f"model_impl={model_impl}") as pipeline:
            answers.append(tokens(greedy(pipeline, "Once upon a time", 12)))
            assert {layer.down.values.dtype for layer in layers_of(pipeline, FusedMoE)} == {torch.int8}
            assert {layer.matrix.values.dtype for layer in layers_of(pipeline, Linear)} == {torch.int8}
    assert answers[0] == answers[1]


@pytest.mark.parametrize("model_type", ["ministral3", "qwen2_moe"])
def test_a_quantized_checkpoint_stays_quantized(save, tmp_path, model_type):
    folder = tmp_path / "quantized"
    scheme = {"Linear": {"num_bits": 4, "strategy": "group", "group_size": 32}}
    dequantized = compress(save(model_type), folder, scheme, ignore=["lm_head", "re:.*gate$"])
    reference = load_reference(save_dequantized(folder, dequantized, tmp_path / "plain"))
    with local("text", folder, *TEXT_SETTINGS, "kernels=torch") as pipeline:
        compare_text(pipeline, reference)
        matrices = [layer.matrix for layer in layers_of(pipeline, Linear) if layer.outputs in (64, 128, 192)]
        matrices += [layer.down for layer in layers_of(pipeline, FusedMoE)]
    assert matrices and all(isinstance(matrix, GroupedMatrix) for matrix in matrices)


@pytest.mark.parametrize(
    ("model_type", "layer"),
    [("sarvam_moe", "model.layers.0.attention.query_key_value"), ("gpt2", "transformer.h.0.attn.c_attn")],
)
@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn], ids=str)
def test_a_weight_in_8_bits_that_must_be_split_or_transposed_is_refused(save, model_type, layer, dtype):
    folder = save(model_type)
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    weights[f"{layer}.weight"] = (100 * weights[f"{layer}.weight"]).to(dtype)
    weights[f"{layer}.weight_scale"] = torch.tensor(0.01)
    save_file(weights, folder / "model.safetensors")
    scheme = {"num_bits": 8, "type": "int" if dtype is torch.int8 else "float", "strategy": "tensor"}
    quantization = {
        "quant_method": "compressed-tensors",
        "format": f"{scheme['type']}-quantized",
        "config_groups": {"group_0": {"targets": [layer], "weights": scheme}},
    }
    edit_config(folder, quantization_config=quantization)
    with pytest.raises(StartError, match=f"{layer}.weight is quantized, and transformers' module needs it in another"):
        local("text", folder)


DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
YARN = DYNAMIC | {"rope_type": "yarn", "original_max_position_embeddings": 24}
LONGROPE = YARN | {"rope_type": "longrope", "short_factor": [1.1] * 8, "long_factor": [4.0] * 8}


@pytest.mark.parametrize(
    ("model_type", "options", "length"),
    [
        ("opt", {}, 48),  # its learned positions have an offset
        ("whisper", {"max_target_positions": 40}, 40),
        ("gpt_neox", {"rope_parameters": DYNAMIC}, 48),
        ("granite", {"rope_parameters": YARN}, 96),
        ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 24}, 24),
    ],
)
def test_the_longest_sequence_and_its_neighbour_equal_transformers(save, model_type, options, length):
    folder = save(model_type, **({} if model_type == "whisper" else {"max_position_embeddings": 48}), **options)
    prompts = [torch.arange(3, 3 + count)[None] for count in (length - NEW_TOKENS, 7, length + 1)]
    with local("text", folder, *SETTINGS) as pipeline:

        def submit(prompt):
            return pipeline.submit("", tensors={"text_input": []}, prompt_token_ids=prompt[0].tolist(), **OPTIONS)

        for prompt, responses in [(prompt, submit(prompt)) for prompt in prompts[:2]]:
            assert_follows(load_reference(folder), responses.last(), prompt)
        with pytest.raises(RequestError, match="max_model_len"):
            submit(prompts[2]).last()


# Ergo keeps its embeddings and its residual stream in float32.
@pytest.mark.parametrize("model_type", ["gpt2", "gemma2", "glm4_moe", "ergo"])
def test_bfloat16_stays_near_float32(save, model_type):
    folder = save(model_type)
    logprobs = []
    for dtype in ("float32", "bfloat16"):
        with local("text", folder, f"dtype={dtype}") as pipeline:
            entries = json.loads(
                greedy(pipeline, "Once upon a time", 1, prompt_logprobs=0).last()["prompt_logprobs"][0]
            )
        logprobs.append(torch.tensor([score["logprob"] for entry in entries[1:] for score in entry.values()]))
    assert 0 < (logprobs[0] - logprobs[1]).abs().median() < 0.1


@pytest.mark.parametrize("model_type", ["gpt2", "glm4_moe"])
def test_dummy_weights_and_the_memory_plan_have_the_real_sizes(save, model_type):
    folder = save(model_type)
    with local("text", folder, "kernels=torch") as pipeline:
        real_bytes = model_runner_of(pipeline).model.weight_bytes
    weights_file = folder / "model.safetensors"
    saved_bytes = sum(tensor.nbytes for tensor in load_file(weights_file).values())
    assert saved_bytes <= real_bytes < 1.02 * saved_bytes  # a tied head is held once

    weights_file.unlink()
    with local("text", folder, "kernels=torch", "load_format=dummy") as pipeline:
        assert len(tokens(greedy(pipeline, "Once upon a time", 3, ignore_eos=True))) == 3
        assert model_runner_of(pipeline).model.weight_bytes == real_bytes
    config = open_pipeline("text", str(folder), ["dtype=float32", "devices=cpu"])
    _, module, checkpoint = find_family(config, "ar")
    assert load_on_meta(module, checkpoint, config, "ar").spec.weight_bytes == real_bytes


def test_a_missing_weight_is_an_error(save):
    folder = save("granite")
    weights = load_file(folder / "model.safetensors")
    del weights["model.layers.1.mlp.up_proj.weight"]
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(StartError, match=r"lacks 1 of its weights, such as model\.layers\.1\.mlp\.up_proj\.weight"):
        local("text", folder)


@pytest.mark.parametrize(
    ("model_type", "setting", "message"),
    [
        ("mamba", "", "cannot serve 'mamba': it has recurrent or convolutional layers"),
        ("bloom", "", "do not call transformers' attention interface"),
        ("doge", "", "a mask or a bias of its own"),
        ("llama4_text", "", "its attention is limited to chunks"),
        ("roberta", "", "differ from transformers' by .* on a whole prompt"),
        ("bart", "", "differ from transformers' by .* on packed and chunked prompts"),
        ("moshi", "", "in decoding, so its KV cache has rules of its own"),  # only its cache has the sliding window
        ("gpt2", "tensor_parallel_size=2", "its config has no tp_plan"),
        ("granite", "pipeline_parallel_size=2", "pipeline_parallel_size: the transformers backend has only tensor"),
    ],
)
def test_what_cannot_be_served_is_refused_before_any_weight_is_read(save, model_type, setting, message):
    folder = save(model_type)
    (folder / "model.safetensors").unlink()
    with pytest.raises(StartError, match=message):
        local("text", folder, "model_impl=transformers", *setting.split())


def test_a_model_whose_mask_is_causal_but_whose_attention_is_not_is_refused(save):
    folder = save("gemma", use_bidirectional_attention=True)
    library = AutoModelForCausalLM.from_pretrained(folder)
    first, second = (library(torch.tensor([[5, last]])).logits[0, 0] for last in (6, 7))
    assert not torch.allclose(first, second, atol=0.01)
    with pytest.raises(StartError, match="its tokens attend both ways"):
        local("text", folder, "model_impl=transformers")


def test_an_architecture_that_transformers_lacks_is_refused(save):
    folder = save("granite")
    edit_config(folder, model_type="parrot", auto_map={"AutoModelForCausalLM": "modeling.Parrot"})
    with pytest.raises(StartError, match="does not have it, and a checkpoint's own code is never run"):
        local("text", folder)


def test_the_check_goes_beyond_a_long_window(save, monkeypatch):
    """The planted model damps its queries from the end of its window on, and counts tokens instead of positions."""
    rotate = modeling_llama.apply_rotary_pos_emb
    forward = modeling_llama.LlamaAttention.forward

    def planted_forward(self, *args, **kwargs):
        def planted_rotate(q, k, cos, sin):
            is_beyond = torch.arange(q.shape[2]) >= self.config.sliding_window
            return rotate(q * (1 - 0.5 * is_beyond[:, None]), k, cos, sin)

        monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", planted_rotate)
        return forward(self, *args, **kwargs)

    folder = save("llama", sliding_window=4096)
    monkeypatch.setattr(modeling_llama.LlamaAttention, "forward", planted_forward)
    with pytest.raises(StartError, match="on packed and chunked prompts"):
        local("text", folder, "model_impl=transformers")


def test_fusion_leaves_a_module_whose_ops_only_look_like_llamas(save, monkeypatch):
    def rotate_backwards(x):
        low, high = x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]
        return torch.cat((high, -low), dim=-1)

    folder = save("llama")
    for is_planted in (False, True):
        if is_planted:
            monkeypatch.setattr(modeling_llama, "rotate_half", rotate_backwards)
        with local("text", folder, *TEXT_SETTINGS) as pipeline:
            assert isinstance(model_runner_of(pipeline).model, TransformersModel)
            assert bool(layers_of(pipeline, FusedAttention)) != is_planted
            compare_text(pipeline, load_reference(folder))


def test_fusion_keeps_a_clamp_that_the_check_would_not_reach(save):
    with local("text", save("olmo", clip_qkv=1000.0), *TEXT_SETTINGS) as pipeline:
        assert not layers_of(pipeline, FusedAttention)


def test_the_check_accepts_a_deep_model_that_amplifies_rounding():
    """With random weights of the usual size, two right passes of these 24 layers differ by more than the tolerance."""
    assert check_text(AutoConfig.for_model("granite_swa"), is_split=False).fuses


@pytest.mark.parametrize(
    ("model_type", "kind", "setting"),
    [
        ("qwen2_5_vl", "text-split", "kernels=native"),  # M-RoPE
        ("gemma3", "text-split", "kernels=torch"),  # an image's tokens attend both ways
        ("mistral3", "text", "tensor_parallel_size=2"),
    ],
)
def test_images_with_stages_and_ranks(tmp_path, small_vocabulary, model_type, kind, setting):
    processor = save_image_text(tmp_path, model_type, small_vocabulary)
    with local(kind, tmp_path, *IMAGE_SETTINGS, setting) as pipeline:
        compare_images(pipeline, load_reference(tmp_path), processor)
        assert_nothing_leaks(pipeline)


def test_a_model_whose_images_are_refused_can_serve_text(tmp_path, small_vocabulary):
    """Qwen3-VL adds image features after its first blocks, which only our own model of it does."""
    save_image_text(tmp_path, "qwen3_vl", small_vocabulary)
    with pytest.raises(StartError, match="with images, .*; set language_model_only"):
        local("text", tmp_path, "model_impl=transformers")
    with local("text", tmp_path, "model_impl=transformers", "language_model_only=true") as pipeline:
        compare_text(pipeline, load_reference(tmp_path))
        assert tokens(chat(pipeline, "Hello", max_tokens=1, logprobs=0))
        with pytest.raises(RequestError, match="image: this model reads only text"):
            chat(pipeline, "What is this?", [in_base64(noise_image(0, 64, 64))]).last()


def test_our_own_model_warns_that_language_model_only_has_no_effect(save, caplog):
    with local("text", save("llama"), "language_model_only=true"):
        assert "language_model_only has no effect on stage ar" in caplog.text


def test_a_chat_of_two_images_is_refused_where_the_processor_would_treat_them_differently(tmp_path, small_vocabulary):
    save_image_text(tmp_path, "llava_onevision", small_vocabulary)
    with local("text", tmp_path) as pipeline, pytest.raises(RequestError, match="takes only one in a chat"):
        chat(pipeline, "Which?", [in_base64(noise_image(0, 64, 64))] * 2).last()


def test_an_image_text_checkpoint_in_fp8_with_the_older_names(tmp_path, small_vocabulary):
    """Ministral 3 is published so: its language model's linear layers have one scale each."""
    folder = tmp_path / "fp8"
    folder.mkdir()
    processor = save_image_text(folder, "mistral3", small_vocabulary)
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    names = [name for name in weights if name.startswith("language_model.model.") and name.endswith("_proj.weight")]
    assert len(names) == 28
    quantized = dict(weights)
    for name in names:
        scale = weights[name].abs().max() / 448
        quantized[name] = (weights[name] / scale).to(torch.float8_e4m3fn)
        quantized[f"{name}_scale_inv"] = scale
        quantized[name.replace(".weight", ".activation_scale")] = torch.tensor(1.0)
        weights[name] = quantized[name].float() * scale
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    reference = load_reference(shutil.copytree(folder, tmp_path / "plain"))
    save_file(quantized, folder / "model.safetensors", {"format": "pt"})
    edit_config(folder, quantization_config={"quant_method": "fp8", "activation_scheme": "static"})
    with local("text", folder, *IMAGE_SETTINGS) as pipeline:
        compare_images(pipeline, reference, processor)
