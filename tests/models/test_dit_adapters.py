"""Adapters as diffusers, kohya and peft save them, against diffusers' pipelines with the same files."""

import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from omni_backend.errors import RequestError, StartError
from omni_backend.loading.diffusion_adapters import match_layers, read_layers
from omni_backend.runners.adapter_manager import EXTRA_SLOTS
from tests.families import dit
from tests.support.local import local

CASE = dit.CASES["flux"]["plain"]


def kohya(layers, seed=0):
    """From each layer's outputs and inputs. Its alpha is not its rank."""
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for name, (outputs, inputs) in layers.items():
        tensors[f"{name}.lora_down.weight"] = 0.4 * torch.randn(4, inputs, generator=generator)
        tensors[f"{name}.lora_up.weight"] = 0.4 * torch.randn(outputs, 4, generator=generator)
        tensors[f"{name}.alpha"] = torch.tensor(2.0)
    return tensors


FLUX = {
    "lora_unet_double_blocks_0_img_attn_qkv": (96, 32),
    "lora_unet_double_blocks_1_txt_mlp_0": (128, 32),
    "lora_unet_double_blocks_0_img_mod_lin": (192, 32),
    "lora_unet_single_blocks_1_linear2": (32, 160),
}
QKV = "lora_unet_double_blocks_0_img_attn_qkv"
CLIP = {
    f"lora_te1_text_model_encoder_layers_{n}_{name}": (32, 32)
    for n in (0, 1)
    for name in ("self_attn_v_proj", "self_attn_out_proj", "mlp_fc2")
}
KOHYA = {
    "flux": FLUX | CLIP,
    "qwen": {
        "lora_unet_transformer_blocks_0_attn_to_v": (32, 32),
        "lora_unet_transformer_blocks_1_img_mlp_net_2": (32, 128),
    },
    "wan": {
        f"lora_unet_blocks_{n}_{name}": size
        for n in (0, 1)
        for name, size in [
            *((f"{kind}_attn_{x}", (32, 32)) for kind in ("self", "cross") for x in "qkvo"),
            ("ffn_0", (48, 32)),
            ("ffn_2", (32, 48)),
        ]
    },
}


def saved(folder, tensors, name="style.safetensors"):
    save_file(tensors, folder / name)
    return folder / name


@pytest.mark.parametrize("name", KOHYA)
def test_kohya_s_files_give_diffusers_image(dit_folder, tmp_path, name):
    folder = dit_folder(name)
    file = saved(tmp_path, kohya(KOHYA[name]))
    plain = dit.CASES[name]["plain"]
    with local(dit.kind_of(name), folder, f"lora_modules.own={file}") as pipeline:
        # The same prompt each time, which an adapter of the text's encoder must not find in the cache.
        for case in (plain, plain.but(lora="own"), plain.but(lora="own", lora_scale=0.4), plain):
            expected = dit.expected(folder, case, file if "lora" in case.params else None)
            assert dit.largest_error(dit.drawn(case.submit(pipeline)), expected) <= 2
    assert dit.largest_error(expected, dit.expected(folder, plain.but(lora="own"), file)) > 6


def test_peft_s_folder_and_a_transformer_s_own_file_give_that_model_s_image(dit_folder, tmp_path):
    folder = dit_folder("flux")
    stock = dit.load(dit_folder("flux"))
    config = peft.LoraConfig(
        r=2, target_modules=["to_v", "proj_out"], lora_alpha=5, use_rslora=True, init_lora_weights=False
    )
    peft.get_peft_model(dit.load(folder).transformer, config).save_pretrained(tmp_path / "peft")
    stock.transformer.add_adapter(config)
    tensors = load_file(tmp_path / "peft/adapter_model.safetensors")
    peft.set_peft_model_state_dict(
        stock.transformer, {k.removeprefix("base_model.model."): x for k, x in tensors.items()}
    )
    stock.transformer.save_lora_adapter(tmp_path / "own")
    expected = dit.draw(stock, CASE)
    places = {"peft": "peft", "peft_file": "peft/adapter_model.safetensors", "own": "own"}
    settings = [f"lora_modules.{name}={tmp_path / place}" for name, place in places.items()]
    with local("image", folder, *settings) as pipeline:
        for name in places:
            assert dit.largest_error(dit.drawn(CASE.submit(pipeline, lora=name)), expected) <= 2
    assert dit.largest_error(expected, dit.expected(folder, CASE)) > 6


def test_wan_s_second_transformer_has_a_file_of_its_own(dit_folder, tmp_path):
    folder = dit_folder("wan22-image")
    case = dit.CASES["wan22-image"]["edit"]
    stock = dit.load(dit_folder("wan22-image"))
    for second, name in enumerate(("high.safetensors", "transformer_2.safetensors")):
        saved(tmp_path, kohya(KOHYA["wan"], second), name)
        stock.load_lora_weights(tmp_path, weight_name=name, load_into_transformer_2=bool(second))
    with local("video", folder, f"lora_modules.own={tmp_path}") as pipeline:
        assert dit.largest_error(dit.drawn(case.submit(pipeline, lora="own")), dit.draw(stock, case)) <= 2


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (kohya(FLUX) | {f"{QKV}.diff_b": torch.ones(95)}, "is for a model of other sizes"),
        (kohya(FLUX) | {f"{QKV}.diff_b": torch.full((96,), torch.nan)}, "are not finite"),
        (kohya(FLUX) | {f"{QKV}.dora_scale": torch.ones(96)}, "belongs to DoRA"),
        (kohya(FLUX) | {"step": torch.ones(1)}, "'step', which is not part of a plain LoRA"),
        (kohya(FLUX) | {"lora_unet_img_in.alpha": torch.ones(())}, "lacks the down matrix of 'lora_unet_img_in'"),
        (kohya(FLUX) | {f"{QKV}.alpha": torch.ones(2)}, "is not one finite number"),
        (kohya(FLUX) | {f"{QKV}.lora_A.weight": torch.ones(4, 32)}, "two down tensors"),
        (kohya(FLUX | {"transformer.transformer_blocks.0.attn.to_q": (32, 32)}), "changes one layer twice"),
        (kohya({"lora_unet_single_blocks_1_linear2": (64, 160)}), "for a model of other sizes"),
        (kohya({"lora_unet_single_blocks_1_linear2": (32, 128)}), "for a model of other sizes"),
        (kohya({"lora_unet_single_blocks_7_linear2": (32, 160)}), "no linear layer, .* of this model's transformer"),
        (kohya({"lora_te3_encoder_block_9_layer_0_SelfAttention_q": (16, 32)}), "of this model's text_encoder_2"),
        (kohya({"transformer_2.proj_out": (16, 32)}), "it changes 'transformer_2', and only transformer, "),
        ({key: x * torch.nan if x.ndim else x for key, x in kohya(FLUX).items()}, "are not finite"),
        ({"transformer.x_embedder.lora_A.weight": torch.ones(2, 16)}, "lacks the up matrix"),
        ({}, "it has no weights"),
    ],
)
def test_one_that_would_be_partly_ignored_or_is_for_another_model_is_refused(dit_folder, tmp_path, tensors, message):
    models = {name: getattr(dit.stock(dit_folder("flux")), name) for name in ("transformer", "text_encoder_2")}
    with pytest.raises(ValueError, match=message):
        match_layers(read_layers(saved(tmp_path, tensors), models), models)


def test_a_refusal_at_start_names_the_adapter(dit_folder, tmp_path):
    saved(tmp_path, kohya(FLUX) | {f"{QKV}.diff": torch.ones(96, 32)})
    with pytest.raises(StartError, match="^lora_modules.own: it changes the whole weight of .*attn.to_q"):
        local("image", dit_folder("flux"), f"lora_modules.own={tmp_path}")
    saved(tmp_path, kohya(FLUX), "other.safetensors")
    with pytest.raises(StartError, match="^lora_modules.own: it has several files, .*; name one"):
        local("image", dit_folder("flux"), f"lora_modules.own={tmp_path}")


def test_a_file_is_loaded_replaced_and_unloaded_while_serving(dit_folder, dit_adapter, tmp_path):
    folder = dit_folder("flux")
    adapted = CASE.but(lora="own")
    files = [shutil.copy(dit_adapter("flux"), tmp_path / "first.safetensors"), saved(tmp_path, kohya(FLUX))]
    with local("image", folder, f"lora_folder={tmp_path}", "max_loras=1", "max_lora_rank=4") as pipeline:
        for file in files:
            adapted.submit(pipeline, load_lora=file.name).last()
            assert dit.largest_error(dit.drawn(adapted.submit(pipeline)), dit.expected(folder, adapted, file)) <= 2
        wide = {"transformer.x_embedder.lora_A.weight": torch.ones(5, 16)}
        saved(tmp_path, wide | {"transformer.x_embedder.lora_B.weight": torch.ones(32, 5)}, "wide.safetensors")
        for path, message in (
            ("wide.safetensors", "max_lora_rank is 4"),
            (str(dit_adapter("flux")), "inside lora_folder"),
        ):
            with pytest.raises(RequestError, match=message):
                adapted.submit(pipeline, load_lora=path).last()
        adapted.submit(pipeline, unload_lora=True).last()
        with pytest.raises(RequestError, match="there is no adapter 'own'"):
            adapted.submit(pipeline).last()
        assert len(pipeline.stages["diffusion"].parts.worker.runner.spec.adapters._loaded) <= 1 + EXTRA_SLOTS
