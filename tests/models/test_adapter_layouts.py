"""Adapters in each trainer's layout, against weights into which alpha / rank * up @ down was merged."""

import diffusers
import pytest
import torch
from diffusers.loaders import single_file_utils

from omni_backend.loading.diffusion_adapters import match_layers, read_layers
from omni_backend.loading.trainer_names import trainer_names
from omni_backend.models.diffusers_backend.adapters import match_any_names
from tests.families import dit, trainers, whole
from tests.families.trainers import Layer, Trained, kohya, random_layers, with_alpha, without_alpha, write
from tests.support.local import local, picture
from tests.support.pictures import largest_error


def first_case(name):
    return next(iter(dit.CASES[name].values()))


def deltas_of(loras, model):
    names = {module: name for name, module in model.named_modules()}
    return {names[module]: update.lora.up @ update.lora.down.flatten(1) for module, update in loras.items()}


def deltas_read(path, model, part="transformer", max_rank=trainers.RANK):
    return deltas_of(match_layers(read_layers(path, [part]), {part: model}, max_rank), model)


@pytest.mark.parametrize("name", trainers.MODELS)
def test_each_trainer_s_layout_equals_the_merged_weights(dit_folder, tmp_path, name):
    folder = dit_folder(name)
    trained = Trained(name, folder)
    paths = {layout: trained.save(layout, tmp_path / layout) for layout in trainers.LAYOUTS}
    for path in paths.values():  # an image might not show an error in one small layer
        torch.testing.assert_close(deltas_read(path, trained.merged.transformer), trained.deltas)

    case = first_case(name)
    expected = dit.draw(trained.merged, case)
    assert dit.largest_error(expected, dit.expected(folder, case)) > 10
    settings = [f"lora_modules.{layout}={path}" for layout, path in paths.items()]
    with local(dit.kind_of(name), folder, *settings) as pipeline:
        asked = {layout: case.submit(pipeline, lora=layout) for layout in paths}
        errors = {layout: dit.largest_error(dit.drawn(responses), expected) for layout, responses in asked.items()}
    assert max(errors.values()) <= 2, errors


def test_the_diffusers_backend_reads_the_same_layouts(tmp_path):
    folder = tmp_path / "model"
    pipeline = dit.BUILDERS["flux"]()
    pipeline.register_modules(scheduler=whole._flow_scheduler())  # with which FLUX.1 is not served by its family
    pipeline.save_pretrained(folder)
    trained = Trained("flux", folder)
    case = first_case("flux")
    expected = dit.draw(trained.merged, case)
    layouts = ("kohya", "diffsynth", "onetrainer_legacy")
    settings = [f"lora_modules.{layout}={trained.save(layout, tmp_path / layout)}" for layout in layouts]
    with local("image", folder, *settings) as served:
        assert type(served.stages["diffusion"].parts.worker.runner).__name__ == "DiffusersRunner"
        for layout in layouts:
            assert dit.largest_error(dit.drawn(case.submit(served, lora=layout)), expected) <= 2
        assert dit.largest_error(dit.drawn(case.submit(served)), expected) > 10


def test_both_text_encoders_of_flux_are_adapted_in_each_layout(dit_folder, tmp_path):
    folder = dit_folder("flux")
    case = first_case("flux")
    merged = dit.load(folder)
    clip = random_layers(trainers.linear_sizes(merged.text_encoder), spread=1)
    t5 = random_layers(trainers.linear_sizes(merged.text_encoder_2), spread=1)
    images = [dit.expected(folder, case)]
    for model, layers in ((merged.text_encoder, clip), (merged.text_encoder_2, t5)):
        trainers.merge(model, {name: layer.delta for name, layer in layers.items()})
        images.append(dit.draw(merged, case))
        assert dit.largest_error(images[-1], images[-2]) > 4
    comfyui = with_alpha(clip, "text_encoders.clip_l.transformer.text_model.")
    comfyui |= with_alpha(t5, "text_encoders.t5xxl.transformer.")
    own = without_alpha(clip, "text_encoder.text_model.", "lora_linear_layer.down", "lora_linear_layer.up")
    own |= without_alpha(t5, "text_encoder_2.")
    files = {
        "kohya": kohya(clip, "lora_te1_text_model_") | kohya(t5, "lora_te3_"),
        "onetrainer": kohya(clip, "lora_te1_") | kohya(t5, "lora_te2_"),
        "comfyui": comfyui,
        "diffusers": own,
    }
    settings = [f"lora_modules.{name}={write(tmp_path / name, tensors)}" for name, tensors in files.items()]
    with local("image", folder, *dit.TWO, *settings) as pipeline:
        for name in files:
            assert dit.largest_error(dit.drawn(case.submit(pipeline, lora=name)), images[-1]) <= 2
        assert dit.largest_error(dit.drawn(case.submit(pipeline)), images[0]) <= 2


def test_xlabs_layout_equals_diffusers_reading_of_it(dit_folder, tmp_path):
    sizes = {"single_blocks.1.processor.qkv_lora": (96, 32), "single_blocks.1.processor.proj_lora": (32, 160)}
    for number in (1, 2):
        sizes[f"double_blocks.0.processor.qkv_lora{number}"] = (96, 32)
        sizes[f"double_blocks.0.processor.proj_lora{number}"] = (32, 32)
    tensors = without_alpha(random_layers(sizes), "", "down", "up")
    found = deltas_read(write(tmp_path / "a", tensors), dit.stock(dit_folder("flux")).transformer)
    theirs = diffusers.FluxPipeline.lora_state_dict(tensors)
    assert len(theirs) == 2 * len(found) == 24
    for name, delta in found.items():
        key = f"transformer.{name}"
        torch.testing.assert_close(delta, theirs[f"{key}.lora_B.weight"] @ theirs[f"{key}.lora_A.weight"])


def test_separate_adapters_that_were_fused_with_zeros_keep_their_own_rank(dit_folder, tmp_path):
    layers = random_layers({f"transformer_blocks.0.attn.to_{letter}": (32, 32) for letter in "qkv"})
    down = torch.cat([layer.down for layer in layers.values()])
    up = torch.block_diag(*(layer.up * layer.alpha for layer in layers.values()))
    path = write(tmp_path / "a", kohya({"double_blocks.0.img_attn.qkv": Layer(down, up, alpha=3.0)}))
    found = deltas_read(path, dit.stock(dit_folder("flux")).transformer, max_rank=trainers.RANK)
    torch.testing.assert_close(found, {name: layer.delta for name, layer in layers.items()})


def test_an_adapter_of_sdxl_by_stability_s_names_equals_the_merged_weights(tmp_path):
    """It has convolutions with and without a stride, and the projection that only the second text encoder has."""
    folder = whole.save(tmp_path / "model", "sdxl")
    merged = diffusers.DiffusionPipeline.from_pretrained(folder)
    unet_names = {
        "input_blocks.0.0": "conv_in",
        "input_blocks.1.0.in_layers.2": "down_blocks.0.resnets.0.conv1",
        "input_blocks.1.1.proj_in": "down_blocks.0.attentions.0.proj_in",
        "input_blocks.2.0.op": "down_blocks.0.downsamplers.0.conv",
        "middle_block.1.transformer_blocks.0.attn2.to_v": "mid_block.attentions.0.transformer_blocks.0.attn2.to_v",
        "output_blocks.1.1.conv": "up_blocks.0.upsamplers.0.conv",
        "output_blocks.3.0.emb_layers.1": "up_blocks.1.resnets.1.time_emb_proj",
        "label_emb.0.0": "add_embedding.linear_1",
    }
    tensors = {}
    for model, prefix, names in (
        (merged.unet, "lora_unet_", unet_names),
        (merged.text_encoder_2, "lora_te2_", {"text_projection": "text_projection"}),
    ):
        shapes = {saved: model.get_submodule(own).weight.shape for saved, own in names.items()}
        layers = random_layers({saved: (shape[0], shape[1:].numel()) for saved, shape in shapes.items()}, spread=1)
        trainers.merge(model, {names[saved]: layer.delta for saved, layer in layers.items()})
        for saved, layer in layers.items():
            kernel = shapes[saved][2:]
            down = layer.down.view(trainers.RANK, *shapes[saved][1:])
            up = layer.up.view(*layer.up.shape, *(1 for _ in kernel))
            tensors |= kohya({saved: Layer(down, up, layer.alpha)}, prefix)
    options = {"height": 32, "width": 32, "num_inference_steps": 2}
    expected = merged("a cat", generator=torch.Generator().manual_seed(1), **options).images[0]
    with local("image", folder, f"lora_modules.own={write(tmp_path / 'a', tensors)}") as pipeline:
        assert largest_error(picture(pipeline.submit("a cat", seed=1, lora="own", **options)), expected) <= 2
        assert largest_error(picture(pipeline.submit("a cat", seed=1, **options)), expected) > 10


def _sdxl_shaped_unet():
    return diffusers.UNet2DConditionModel(
        block_out_channels=(8, 16, 24),
        norm_num_groups=4,
        attention_head_dim=2,
        cross_attention_dim=8,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        addition_embed_type="text_time",
        addition_time_embed_dim=2,
        projection_class_embeddings_input_dim=8,
    )


def _convert_unet(checkpoint, model):
    biases = {key.replace(".weight", ".bias"): torch.zeros(1) for key in checkpoint}
    prefixed = {f"model.diffusion_model.{key}": tensor for key, tensor in (checkpoint | biases).items()}
    return single_file_utils.convert_ldm_unet_checkpoint(prefixed, model.config)


def _sd3_with_dual_attention():
    sizes = {"attention_head_dim": 8, "num_attention_heads": 2, "joint_attention_dim": 8, "caption_projection_dim": 16}
    return diffusers.SD3Transformer2DModel(4, 2, 16, 2, pooled_projection_dim=8, dual_attention_layers=(0,), **sizes)


def _convert_sd3(checkpoint, model):
    checkpoint = trainers.OnlyMatrices(checkpoint | {"context_embedder.weight": torch.zeros(16)})
    return single_file_utils.convert_sd3_transformer_checkpoint_to_diffusers(checkpoint)


@pytest.mark.parametrize(
    ("build", "convert", "part"),
    [(_sdxl_shaped_unet, _convert_unet, "unet"), (_sd3_with_dual_attention, _convert_sd3, "transformer")],
)
def test_stability_s_names_lead_where_diffusers_converts_a_checkpoint_to(tmp_path, build, convert, part):
    model = build()
    weights = {name.removesuffix(".weight"): x for name, x in model.named_parameters() if x.ndim in (2, 4)}
    sizes = {}
    for saved, own in trainer_names(model).items():
        if all(name in weights for name in own):
            sizes[saved] = (sum(len(weights[name]) for name in own), weights[own[0]][0].numel())
    layers = random_layers(sizes)
    converted = convert({f"{name}.weight": layer.delta for name, layer in layers.items()}, model)
    expected = {key.removesuffix(".weight"): x for key, x in converted.items() if x is not None and x.ndim == 2}
    assert weights.keys() - expected.keys() <= {"context_embedder"}  # whose name is the same in both
    torch.testing.assert_close(deltas_read(write(tmp_path / "a", kohya(layers)), model, part), expected)


def test_the_attention_processors_of_early_diffusers_are_read(tmp_path):
    attention = "mid_block.attentions.0.transformer_blocks.0.attn1"
    layers = random_layers({f"{attention}.to_q": (16, 16), f"{attention}.to_out.0": (16, 16)})
    saved = trainers.renamed(layers, {"to_q": "processor.to_q_lora", "to_out.0": "processor.to_out_lora"})
    path = write(tmp_path / "a", without_alpha(saved, "unet.", "down", "up"))
    found = deltas_read(path, whole._unet(cross_attention_dim=32), "unet")
    torch.testing.assert_close(found, {name: layer.delta for name, layer in layers.items()})


def test_diffusers_names_the_layers_of_another_model_and_the_alphas_are_kept(tmp_path):
    with torch.device("meta"):
        model = diffusers.Lumina2Transformer2DModel(num_layers=1, num_refiner_layers=0)
    names = {"attention.out": "attn.to_out.0", "adaLN_modulation.1": "norm1.linear"}
    names |= {f"feed_forward.w{number}": f"feed_forward.linear_{number}" for number in (1, 2, 3)}
    sizes = {f"layers.0.{saved}": model.layers[0].get_submodule(own).weight.shape for saved, own in names.items()}
    layers = random_layers(sizes | {"layers.0.attention.qkv": (3840, 2304)})
    path = write(tmp_path / "a", with_alpha(layers, "diffusion_model.", "lora_A", "lora_B"))
    loras = match_any_names(diffusers.Lumina2Pipeline, read_layers(path, ["transformer"]), {"transformer": model})
    assert len(loras) == 8
    fused = layers["layers.0.attention.qkv"]
    torch.testing.assert_close(loras[model.layers[0].attn.to_v].lora.up, fused.up[-768:] * fused.alpha / trainers.RANK)
