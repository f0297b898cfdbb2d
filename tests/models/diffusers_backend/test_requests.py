"""The diffusers backend, against the stock pipelines."""

import copy
import itertools
import json
import re
import shutil

import diffusers
import numpy as np
import peft
import pytest
import torch
from PIL import Image, ImageOps
from safetensors.torch import load_file, save_file

from omni_backend.config.params import ImageParams
from omni_backend.config.query import Query
from omni_backend.errors import Code, RequestError, StartError, collecting_warnings
from omni_backend.models.diffusers_backend.options import Options
from omni_backend.models.registry import open_pipeline
from omni_backend.runners.adapter_manager import EXTRA_SLOTS
from omni_backend.runners.model_cards import ModelCard
from omni_backend.worker.estimate import footprint_of
from omni_backend.worker.load import load_rank
from tests.families import dit, whole
from tests.support.diffusers_stage import SMALL, Running, encoded, progress
from tests.support.local import local, picture, result
from tests.support.pictures import from_base64, largest_error


@pytest.mark.parametrize(("name", "other"), [("flux", {"guidance_scale": 9}), ("sdxl", {"negative_prompt": ""})])
def test_requests_that_share_steps_keep_their_own_options(running, name, other):
    served = running(name)
    requests = [("a cat", {}), ("a cat", other), ("a cat", {"num_inference_steps": 2}), ("", {})]
    for responses, (prompt, options) in zip(served.together(*requests), requests, strict=True):
        served.check(responses, prompt, **options)
    assert largest_error(served.expected("a cat"), served.expected("a cat", **other)) > 4


def test_each_of_n_pictures_has_the_next_seed(running):
    served = running("sdxl")
    files = served.submit("a cat", seed=5, n=2).last()["image_output"]
    for seed, file in zip((5, 6), files, strict=True):
        assert largest_error(from_base64(file), served.expected("a cat", seed)) <= 2


def test_a_side_that_is_left_out_is_the_default(running):
    assert picture(running("sd").pipeline.submit("a cat", height=48, num_inference_steps=2)).size == (32, 48)


@pytest.mark.parametrize(("name", "steps"), [("flux", 3), ("sd", 4)])
def test_progress_counts_the_steps_that_the_scheduler_takes(running, name, steps):
    assert progress(running(name).submit("a cat", stream=True)) == [(step, steps) for step in range(1, steps)]


def test_a_picture_that_the_safety_checker_blanks_is_an_error_for_its_request_only(running):
    served = running("sd")
    checker = served.parts["safety_checker"]

    signs = iter([1, -1])  # the first picture shows a forbidden concept, and the second its opposite

    def resemble(module, inputs, output):
        output[0] = next(signs) * checker.concept_embeds[0]

    checker.concept_embeds_weights.fill_(0.99)
    with checker.visual_projection.register_forward_hook(resemble):
        blanked, passed = served.together(("a cat", {}), ("a dog", {}))
        with pytest.raises(RequestError, match="safety checker blanked the image"):
            blanked.last()
        served.check(passed, "a dog")


@pytest.mark.parametrize(
    ("name", "prompt", "options", "message"),
    [
        ("sd", "a cat", {"true_cfg_scale": 2}, "true_cfg_scale: this model has only guidance_scale"),
        ("sd", "a cat", {"strength": 0.5}, "strength: needs an image"),
        ("flux", "a cat", {"height": 40}, "height: must be a multiple of 16"),
        ("pag", "a cat", {"stream": True, "preview_every": 1}, "preview_every: this model gives no previews"),
        ("flux", "a cat", {"flow_shift": 2}, "flow_shift: this model"),
        ("sd", "a cat", {"width": 36}, "width: must be a multiple of 8"),
        ("sd", "a cat", {"num_inference_steps": 1000}, "num_inference_steps: this model's PNDMScheduler cannot"),
        ("qwen", "a cat", {"guidance_scale": 4, "true_cfg_scale": 2}, "guidance_scale: .* another name for true_cfg"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_the_pipeline_would_ignore_or_round_is_refused(running, name, prompt, options, message):
    with pytest.raises(RequestError, match=message) as caught:
        running(name).submit(prompt, **options).last()
    assert caught.value.code is Code.INVALID_ARG


@pytest.mark.parametrize(
    ("name", "prompt", "options", "message"),
    [
        ("flux", "a" * 511, {}, "text_input: has 513 tokens, and this model reads only 512"),
        ("sd", "a" * 76, {}, "text_input: has 78 tokens, and this model reads only 77"),
        ("sd", "a cat", {"negative_prompt": "a" * 76}, "negative_prompt: has 78 tokens"),
        ("sd", "a cat", {"negative_prompt": "dark", "guidance_scale": 1}, "negative_prompt: has no effect"),
        ("flux", "a cat", {"negative_prompt": "dark"}, "negative_prompt: has no effect with a true_cfg_scale of 1"),
        ("flux", "a cat", {"true_cfg_scale": 2}, "true_cfg_scale: has no effect without a negative_prompt"),
        ("lcm", "a cat", {"negative_prompt": "dark"}, "negative_prompt: has no effect on this model"),
        ("qwen", "a" * 500, {}, "text_input: has ... tokens, and this model reads only 512"),
        ("sdxl", "a" * 76, {}, "text_input: has 78 tokens, and this model reads only 77"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_the_pipeline_cuts_or_leaves_unused_gives_its_image_and_a_warning(running, name, prompt, options, message):
    answer = result(running(name).submit(prompt, **options))
    assert largest_error(answer.images[0], running(name).expected(prompt, **options)) <= 2
    assert re.match(message, answer.stats["warnings"][0])


@pytest.mark.parametrize("name", ["flux", "qwen"])
def test_true_cfg_scale_guides_away_from_the_negative_prompt(running, name):
    served = running(name)
    options = {"true_cfg_scale": 9, "negative_prompt": "dark"}
    served.check(served.submit("a cat", **options), "a cat", **options)
    assert largest_error(served.expected("a cat", **options), served.expected("a cat", negative_prompt="dark")) > 4


def test_flux_takes_a_prompt_that_only_its_t5_reads_to_the_end(running):
    running("flux").check(running("flux").submit("a" * 510), "a" * 510)


def test_flux_without_a_guidance_embedding_warns_of_a_guidance_scale(running):
    pipeline = copy.copy(running("flux").stage.parts.worker.runner._pipeline)
    vars(pipeline)["transformer"] = pipeline.transformer.from_config(pipeline.transformer.config, guidance_embeds=False)
    with collecting_warnings() as warnings:
        Options(pipeline, ModelCard()).of(Query(ImageParams(guidance_scale=3), seed=0))
    assert warnings == ["guidance_scale: has no effect on this model"]


def start(folder, *settings):
    return load_rank(open_pipeline("image", str(folder), ["devices=cpu", *settings]), "diffusion")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"_class_name": "StableDiffusionImg2ImgPipeline"}, "is not a text-to-image pipeline"),
        ({"_class_name": "StableDiffusionControlNetPipeline"}, "is not a text-to-image pipeline"),
        ({"_class_name": "WanPipeline"}, "is not a text-to-image pipeline"),
        ({"_class_name": "StableCascadePriorPipeline"}, "is not a text-to-image pipeline"),
        ({"_class_name": ["own", "OwnPipeline"]}, "only the installed"),
        ({"vae": ["own", "OwnVae"]}, "only the installed"),
        ({"vae": ["diffusers", "DiffusionPipeline"]}, "only the installed"),
        ({"vae": [None, None]}, "names no vae"),
    ],
)
def test_an_index_that_names_anything_else_is_refused(folder_of, tmp_path, changes, message):
    folder = shutil.copytree(folder_of("sd"), tmp_path / "copy")
    index = folder / "model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | changes))
    for place in (folder, folder / "vae"):
        (place / "own.py").write_text("raise SystemExit('it was run')")
    with pytest.raises(StartError, match=message):
        start(folder)


@pytest.mark.parametrize("part", ["vae", "text_encoder"])
def test_missing_weights_and_other_formats_are_refused(folder_of, tmp_path, part):
    folder = shutil.copytree(folder_of("sd"), tmp_path / "copy")
    (file,) = (folder / part).glob("*.safetensors")
    save_file({name: weight.clone() for name, weight in sorted(load_file(file).items())[1:]}, file, {"format": "pt"})
    with pytest.raises(StartError, match="lacks 1 of its weights"):
        start(folder)
    file.rename(file.with_suffix(".bin"))
    with pytest.raises(StartError, match="only safetensors are read"):
        start(folder)


@pytest.mark.parametrize(("part", "dtype"), [("unet", torch.int8), ("text_encoder", torch.float8_e4m3fn)], ids=str)
def test_quantized_weights_are_refused_even_if_no_config_mentions_them(folder_of, tmp_path, part, dtype):
    folder = shutil.copytree(folder_of("sd"), tmp_path / "copy")
    (file,) = (folder / part).glob("*.safetensors")
    tensors = {name: weight.clone() for name, weight in load_file(file).items()}
    name = next(name for name in tensors if name.endswith(("to_q.weight", "fc1.weight")))
    scale = tensors[name].abs().max() / 127
    save_file(tensors | {name: (tensors[name] / scale).to(dtype), f"{name}_scale": scale}, file, {"format": "pt"})
    with pytest.raises(StartError, match=f"is quantized to {dtype}"):
        start(folder)


def test_sana_sprint_takes_any_number_of_steps_and_interleaves(running):
    served = running("sana-sprint")
    assert served.runner._abilities.interleaves
    size = {"height": 1024, "width": 1024}  # it generates only at the sizes that it was trained on
    found = dit.drawn(served.submit("a cat", **size))
    assert dit.largest_error(found, served.expected_frames("a cat", **size, intermediate_timesteps=None)) <= 2


@pytest.mark.parametrize(
    "setting",
    [
        *("quantization=fp8", "cpu_offload=true", "gpu_memory_utilization=0.5"),
        *(f"{kind}_parallel_size=2" for kind in ("tensor", "cfg", "sequence")),
    ],
)
def test_settings_that_it_cannot_honour_are_refused(folder_of, setting):
    with pytest.raises(StartError, match=setting.partition("=")[0]):
        local("image", folder_of("sd"), setting)


def test_a_large_image_draws_unless_the_stage_has_a_limit(running, watch, folder_of):
    """Its first pass is as far as a CPU need go."""
    served = running("sd")
    large = {"height": 2304, "width": 2304}
    shapes = []

    def stop(module, inputs):
        shapes.append(tuple(inputs[0].shape))
        raise RequestError(Code.CANCELLED, "far enough")

    with served.model.register_forward_pre_hook(stop):
        for responses in served.together(("a cat", large), ("a dog", large)):
            with pytest.raises(RequestError, match="far enough"):
                responses.last()
    assert shapes == [(2, 4, 288, 288)] * 2
    with local("image", folder_of("sd"), "max_num_batched_tokens=12") as pipeline:
        limited = Running(folder_of("sd"), pipeline)
        sizes = watch(limited)
        for responses in limited.together(*[("a cat", {})] * 3):
            responses.last()
        assert sizes == [4] * 4 + [2] * 4
        with pytest.raises(RequestError, match="takes 16 tokens, and max_num_batched_tokens is 12"):
            limited.submit("a cat", height=64, width=64).last()


PHOTO = Image.fromarray(np.random.default_rng(0).integers(256, size=(6, 9, 3), dtype=np.uint8)).resize((70, 44))
MASK = Image.new("L", PHOTO.size)
MASK.paste(255, (10, 10, 50, 40))


def edit(served, images=(PHOTO,), mask=None, **options):
    tensors = {"mask": [encoded(mask)]} if mask else {}
    options = {"seed": 0, "num_inference_steps": 5} | options
    return served.pipeline.submit("a cat", list(map(encoded, images)), tensors=tensors, **options)


def edited(served, image=PHOTO, **options):
    return whole.expected(served.folder, "a cat", 0, image=image, **{"num_inference_steps": 5} | options)


@pytest.mark.parametrize(
    ("name", "masked"),
    [(name, masked) for name in ("sd", "sdxl", "sd3") for masked in (False, True)]
    + [("lcm", False), ("inpainting", True)],
)
def test_an_edit_equals_the_stock_pipeline_s_and_counts_its_steps(running, watch, name, masked):
    served = running(name)
    size = {"height": 48, "width": 32}
    own, stock = ({"mask": MASK}, {"mask_image": MASK}) if masked else ({}, {})
    answer = result(edit(served, **own))
    assert largest_error(answer.images[0], edited(served, **stock)) <= 2
    assert answer.stats["warnings"] == ["image[0]: is 70x44, and was scaled to {}x{}".format(*answer.images[0].size)]
    stock |= size if masked or name == "sd3" else {"image": PHOTO.resize((32, 48), Image.Resampling.LANCZOS)}
    passes = watch(served)
    responses = list(edit(served, **own, **size, strength=0.7, stream=True))
    assert largest_error(from_base64(responses[-1]["image_output"][0]), edited(served, **stock, strength=0.7)) <= 2
    assert progress(responses) == [(step, len(passes)) for step in range(1, len(passes))] != []


def test_what_is_transparent_in_a_mask_is_drawn_anew(running):
    holes = PHOTO.copy()
    holes.putalpha(ImageOps.invert(MASK))
    assert largest_error(picture(edit(running("sd"), mask=holes)), edited(running("sd"), mask_image=MASK)) <= 2


def test_kontext_draws_the_size_that_is_asked_for(running, monkeypatch):
    sizes = "diffusers.pipelines.flux.pipeline_flux_kontext.PREFERRED_KONTEXT_RESOLUTIONS"
    monkeypatch.setattr(sizes, [(64, 48)])  # to which it scales a reference; its own are slow on a CPU
    served = running("kontext")
    options = {"height": 32, "width": 48, "num_inference_steps": 1}
    found = picture(edit(served, **options))
    assert found.size == (48, 32) and largest_error(found, edited(served, **options, max_area=32 * 48)) <= 2


def test_flux2_refers_to_several_images_and_takes_the_first_one_s_size(running):
    served = running("flux2")
    images = [PHOTO.resize((100, 70)), ImageOps.invert(PHOTO).resize((64, 64))]
    found = picture(edit(served, images, num_inference_steps=2))
    assert found.size == (96, 64) and largest_error(found, edited(served, images, num_inference_steps=2)) <= 2
    assert largest_error(found, edited(served, images[:1], num_inference_steps=2)) > 4


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("sd", {"strength": 0.1}, "strength: 0.1 leaves none of the 5 steps"),
        ("lcm", {"strength": 0.05}, "strength: 0.05 is too little for 5 steps"),
        ("sd", {"images": [PHOTO, PHOTO]}, "image: this model takes one, not 2"),
        ("sd", {"images": [Image.new("RGB", (4200, 80))]}, "is 4200x80, and a side must be from 8 to 4096"),
        ("sd", {"height": 36}, "height: must be a multiple of 8"),
        ("lcm", {"mask": MASK}, "mask: this model does no inpainting"),
        ("pixart", {}, "image: this model takes no input images"),
        ("flux", {}, "image: this model takes no input images"),  # with this scheduler
        ("kontext", {"strength": 0.5}, "strength: this model does not start from"),
        ("kontext", {"images": [PHOTO, PHOTO]}, "image: this model takes one, not 2"),
        ("flux2", {}, r"image\[0\]: Image too small"),
        ("inpainting", {}, "mask: is required"),
    ],
    ids=range(12),
)
def test_an_edit_that_cannot_be_made_is_refused_before_any_step(running, watch, name, options, message):
    passes = watch(running(name))
    with pytest.raises(RequestError, match=message) as caught:
        edit(running(name), **options).last()
    assert caught.value.code is Code.INVALID_ARG and not passes


def trained(folder, seed, **options):
    """SDXL, with an adapter that peft has put into its UNet and both text encoders."""
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
    torch.manual_seed(seed)
    targets = {"unet": ["to_q", "to_v", "conv1"], "text_encoder": ["out_proj", "fc1"], "text_encoder_2": ["out_proj"]}
    models = {
        part: peft.get_peft_model(
            getattr(pipeline, part),
            peft.LoraConfig(r=2, lora_alpha=6, target_modules=names, init_lora_weights=False, **options),
        )
        for part, names in targets.items()
    }
    return pipeline, models


def halves(model):
    return {key.removeprefix("base_model.model."): x for key, x in peft.get_peft_model_state_dict(model).items()}


def as_kohya(models):
    tensors = {}
    for model, prefix in zip(models.values(), ("unet_", "te1_text_model.", "te2_"), strict=True):
        for key, weight in halves(model).items():
            layer, half = re.fullmatch(r"(.*)\.lora_([AB])\.weight", key).groups()
            layer = f"lora_{prefix}{layer}".replace(".", "_")
            tensors |= {f"{layer}.lora_{'down' if half == 'A' else 'up'}.weight": weight}
            tensors |= {f"{layer}.alpha": torch.tensor(6.0)}
    return tensors


@pytest.fixture(scope="module")
def adapted(folder_of, tmp_path_factory):
    """The server, and for each format the pipeline that was saved in it."""
    root = tmp_path_factory.mktemp("adapters")
    folder = folder_of("sdxl")
    made = {"diffusers": trained(folder, 1), "kohya": trained(folder, 2), "peft": trained(folder, 3, use_rslora=True)}
    pipeline, models = made["diffusers"]
    pipeline.save_lora_weights(
        root / "diffusers",
        **{f"{part}_lora_layers": halves(model) for part, model in models.items()},
        **{f"{part}_lora_adapter_metadata": model.peft_config["default"].to_dict() for part, model in models.items()},
    )
    save_file(as_kohya(made["kohya"][1]), root / "kohya")
    for part, model in made["peft"][1].items():
        model.save_pretrained(root / "peft" / part)
    settings = [f"lora_modules.{name}={root / name}" for name in made] + [f"lora_modules.train={root / 'peft/unet'}"]
    with local("image", folder, *settings, f"lora_folder={root}", "max_loras=1") as served:
        yield Running(folder, served), {name: pipeline for name, (pipeline, _) in made.items()}


def drawn(pipeline, **options):
    return pipeline("a cat", generator=torch.Generator().manual_seed(0), **options).images[0]


def test_each_request_has_its_own_adapter_and_scale(adapted):
    served, stock = adapted
    expected = [({"lora": name}, drawn(pipeline, **SMALL)) for name, pipeline in stock.items()]
    half = drawn(stock["kohya"], **SMALL, cross_attention_kwargs={"scale": 0.5})
    expected += [({"lora": "kohya", "lora_scale": 0.5}, half), ({}, served.expected("a cat"))]
    assert min(largest_error(one[1], other[1]) for one, other in itertools.combinations(expected, 2)) > 4
    expected = [expected[-1], *expected, expected[0]]
    for responses, (_, image) in zip(
        served.together(*(("a cat", each) for each, _ in expected)), expected, strict=True
    ):
        assert largest_error(picture(responses), image) <= 2
    served.check(served.submit("a cat", lora="peft", lora_scale=0), "a cat")


def test_adapters_are_loaded_and_replaced_while_it_serves(adapted):
    served, stock = adapted
    for name in ("kohya", "peft", "diffusers", "kohya"):  # more than it has room for
        served.submit("a cat", lora="loaded", load_lora=name).last()
        assert largest_error(picture(served.submit("a cat", lora="loaded")), drawn(stock[name], **SMALL)) <= 2
    served.check(served.submit("a cat"), "a cat")


def test_the_memory_estimate_has_room_for_loaded_adapters(folder_of, tmp_path):
    pipeline = open_pipeline("image", str(folder_of("sd")), [f"lora_folder={tmp_path}", "max_lora_rank=2"])
    stock = diffusers.DiffusionPipeline.from_pretrained(folder_of("sd"))
    elements = 0
    for model in (stock.unet, stock.text_encoder):
        layers = [name for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d)]
        wrapped = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="|".join(layers)))
        elements += wrapped.get_nb_trainable_parameters()[0]
    footprint = footprint_of(pipeline, "diffusion")
    slots = pipeline.stages["diffusion"].max_loras + EXTRA_SLOTS
    assert footprint.adapter_bytes == slots * elements * footprint.item_bytes


def test_a_folder_of_peft_s_alone_is_the_denoiser_s_and_edits_have_adapters_too(adapted):
    served, stock = adapted
    plain = diffusers.AutoPipelineForImage2Image.from_pretrained(served.folder, unet=stock["peft"].unet)
    expected = drawn(plain, image=PHOTO, num_inference_steps=5, strength=0.8)
    assert largest_error(picture(edit(served, lora="train", strength=0.8)), expected) <= 2
    assert largest_error(expected, edited(served, strength=0.8)) > 4


LAYER = "unet.down_blocks.0.attentions.0.transformer_blocks.0.attn1.to_q"


def lora(layer=LAYER, width=16):
    return {f"{layer}.lora_A.weight": torch.ones(2, width), f"{layer}.lora_B.weight": torch.ones(width, 2)}


@pytest.mark.parametrize(
    ("tensors", "options", "message"),
    [
        (lora() | lora(LAYER.replace("to_q", "to_x")), {}, "no linear layer, .* of this model's unet"),
        (lora() | lora("text_encoder_2.encoder.layers.0.mlp.fc1"), {}, "it changes 'text_encoder_2', and only"),
        (lora("transformer.blocks.0.to_q"), {}, "no linear layer, .* of this model's unet"),
        (lora() | {f"{LAYER}.dora_scale": torch.ones(16)}, {}, "belongs to DoRA"),
        (lora(width=8), {}, "for a model of other sizes"),
        (dict([lora().popitem()]), {}, "lacks the down matrix of 'unet.down_blocks"),
        (lora(), {"unet.init_lora_weights": "pissa"}, "'init_lora_weights' is not supported"),
        (None, {}, "only safetensors are read"),
    ],
    ids=range(8),
)
def test_an_adapter_that_would_not_be_applied_as_it_is_is_refused(folder_of, tmp_path, tensors, options, message):
    if tensors:
        save_file(tensors, tmp_path / "a", {"lora_adapter_metadata": json.dumps(options)})
    else:
        torch.save(lora(), tmp_path / "a")
    with pytest.raises(StartError, match=f"lora_modules.a: .*{message}"):
        start(folder_of("sd"), f"lora_modules.a={tmp_path / 'a'}")


def test_a_class_that_loads_no_adapters_refuses_them(folder_of, tmp_path):
    save_file(lora(), tmp_path / "a.safetensors")
    with pytest.raises(StartError, match="lora_modules: .* takes no adapters"):
        start(folder_of("pixart"), f"lora_modules.a={tmp_path}")
