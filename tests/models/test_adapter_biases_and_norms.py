"""Adapters that also change biases and norms, against the libraries' models with those changes merged in."""

import json

import pytest
import torch
from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers
from safetensors.torch import load_file, save_file

from omni_backend.errors import StartError
from omni_backend.layers.linear import Linear
from tests.families import dit
from tests.models.test_lora import adapted
from tests.support.local import greedy, local, tokens
from tests.support.text import Reference, save_random_model, words

WAN_BLOCK_LAYERS = [f"{kind}_attn.{name}" for kind in ("self", "cross") for name in "qkvo"] + ["ffn.0", "ffn.2"]
WAN_BLOCK_NORMS = [f"{kind}_attn.norm_{name}" for kind in ("self", "cross") for name in "qk"] + ["norm3"]
WAN_OUTER_LAYERS = ["text_embedding.0", "time_embedding.2", "time_projection.1", "head.head"]


def wan_speed_adapter(transformer):
    """Returns the tensors of an adapter as LightX2V saves them, and what it adds to each of diffusers' parameters."""
    generator = torch.Generator().manual_seed(0)
    parameters = dict(transformer.named_parameters())
    tensors = {}
    changes = {}

    def random(*shape):
        return 0.2 * torch.randn(shape, generator=generator)

    def diffusers_name(name):
        (converted,) = convert_wan_transformer_to_diffusers({name: torch.empty(0)})
        return converted

    def change(layer, parameter, suffix):
        name = diffusers_name(f"{layer}.{parameter}")
        changes[name] = random(*parameters[name].shape)
        tensors[f"diffusion_model.{layer}.{suffix}"] = changes[name]

    blocks = [f"blocks.{index}" for index in range(len(transformer.blocks))]
    for layer in WAN_OUTER_LAYERS + [f"{block}.{name}" for block in blocks for name in WAN_BLOCK_LAYERS]:
        name = diffusers_name(f"{layer}.weight")
        outputs, inputs = parameters[name].shape
        down = random(2, inputs)
        up = random(outputs, 2)
        tensors[f"diffusion_model.{layer}.lora_down.weight"] = down
        tensors[f"diffusion_model.{layer}.lora_up.weight"] = up
        changes[name] = up @ down
        change(layer, "bias", "diff_b")
    for block in blocks:
        for norm in WAN_BLOCK_NORMS:
            change(f"{block}.{norm}", "weight", "diff")
        change(f"{block}.norm3", "bias", "diff_b")
    change("patch_embedding", "weight", "diff")
    change("patch_embedding", "bias", "diff_b")
    return tensors, changes


def merged_pipeline(folder, changes, scale):
    stock = dit.load(folder)
    for name, change in changes.items():
        stock.transformer.get_parameter(name).data += scale * change
    return stock


@pytest.mark.parametrize("settings", [[], pytest.param(["tensor_parallel_size=2"], marks=pytest.mark.long)], ids=str)
def test_wan_s_speed_adapter_gives_the_merged_model_s_video_in_a_mixed_batch(dit_folder, tmp_path, settings):
    folder = dit_folder("wan")
    case = dit.CASES["wan"]["plain"]
    tensors, changes = wan_speed_adapter(dit.load(folder).transformer)
    save_file(tensors, tmp_path / "speed.safetensors")
    expected = {scale: dit.draw(merged_pipeline(folder, changes, scale), case) for scale in (0, 0.5, 1)}
    only_matrices = {name: change for name, change in changes.items() if change.ndim == 2}
    assert dit.largest_error(expected[1], dit.draw(merged_pipeline(folder, only_matrices, 1), case)) > 6

    adapters = [f"lora_modules.fixed={tmp_path / 'speed.safetensors'}", f"lora_folder={tmp_path}", "max_loras=1"]
    with local("video", folder, *adapters, *settings, "admission_wait_ms=500", "max_num_seqs=3") as pipeline:
        case.submit(pipeline, lora="loaded", load_lora="speed.safetensors").last()
        asked = {
            1: case.submit(pipeline, lora="fixed"),
            0: case.submit(pipeline),
            0.5: case.submit(pipeline, lora="loaded", lora_scale=0.5),
        }
        for scale, responses in asked.items():
            assert dit.largest_error(dit.drawn(responses), expected[scale]) <= 2, scale


def test_a_language_model_takes_peft_s_lora_bias_and_changes_to_its_norms(tmp_path, small_vocabulary):
    folder = save_random_model(tmp_path / "base", "qwen3", small_vocabulary, attention_bias=True)
    prompt = words(20)

    def greedy_tokens(model):
        reference = Reference(folder)  # a new one, since it remembers its answers
        reference.model = model
        return reference.greedy(prompt, 12)

    model = Reference(folder).model
    expected = {None: greedy_tokens(model)}
    options = {"r": 2, "lora_alpha": 3, "lora_bias": True, "target_modules": ["k_proj", "o_proj"]}
    model = adapted(model, tmp_path / "own", **options)
    with_biases = greedy_tokens(model)
    tensors = load_file(tmp_path / "own/adapter_model.safetensors")
    assert any(name.endswith("lora_B.bias") for name in tensors)
    for name, weight in model.named_parameters():
        if name.endswith(("layernorm.weight", "k_norm.weight")):
            change = 0.5 * torch.randn_like(weight)
            tensors[name.removesuffix("weight") + "diff"] = change
            weight.data += change
    save_file(tensors, tmp_path / "own/adapter_model.safetensors")
    expected["own"] = greedy_tokens(model)
    assert expected[None] != with_biases != expected["own"]

    with local("text", folder, f"lora_modules.own={tmp_path / 'own'}", "admission_wait_ms=500") as pipeline:
        asked = {name: greedy(pipeline, prompt, 12, lora=name) for name in expected}
        assert {name: tokens(responses) for name, responses in asked.items()} == expected


def test_a_bias_for_a_norm_that_has_none_is_refused(tmp_path, small_vocabulary):
    folder = save_random_model(tmp_path / "base", "llama", small_vocabulary)
    (tmp_path / "own").mkdir()
    (tmp_path / "own/adapter_config.json").write_text(json.dumps({"peft_type": "LORA"}))
    change = torch.ones(Reference(folder).model.config.hidden_size)
    save_file({"model.layers.0.input_layernorm.diff_b": change}, tmp_path / "own/adapter_model.safetensors")
    with pytest.raises(StartError, match="it changes the bias of .*input_layernorm', which has none"):
        local("text", folder, f"lora_modules.own={tmp_path / 'own'}")


def test_an_adapter_is_held_once(tmp_path, small_vocabulary):
    folder = save_random_model(tmp_path / "base", "llama", small_vocabulary)
    adapted(Reference(folder).model, tmp_path / "own", r=7, target_modules=["o_proj", "down_proj"])
    saved = load_file(tmp_path / "own/adapter_model.safetensors")
    with local("text", folder, f"lora_modules.own={tmp_path / 'own'}") as pipeline:
        model = pipeline.stages["ar"].parts.worker.runner.spec.model_runner.model
        slots = [layer.adapters._weights for layer in model.modules() if isinstance(layer, Linear) and layer.adapters]
        assert sum(each.down.numel() + each.up.numel() for each in slots) == sum(x.numel() for x in saved.values())
        assert not pipeline.stages["ar"].parts.worker.runner.spec.adapters._unwritten
