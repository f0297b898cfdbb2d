"""A request without parameters gives what the model card's call to diffusers gives."""

import base64
import io
import json
import shutil
from dataclasses import replace

import diffusers
import pytest
import torch
from PIL import Image

from omni_backend.config.params import ImageParams
from omni_backend.config.query import Query
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.messages import Add
from omni_backend.runners.model_cards import WAN_NEGATIVE_PROMPT, ModelCard, model_card
from tests.families import dit, whole
from tests.support.local import local, picture, result
from tests.support.pictures import largest_error, phone_photo

SMALL = {"seed": 1, "width": 32, "height": 32}
SMALL_VIDEO = SMALL | {"num_frames": 5, "output_format": "apng"}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def check_default(folder, kind, asked, card, images=()):
    """Compares our answer to `asked` with diffusers' to that and the card's values."""
    case = dit.Case("a cat", asked, images)
    with local(kind, folder) as pipeline:
        answer = result(case.submit(pipeline))
    assert "warnings" not in answer.stats
    dit.check(dit.frames_of(*answer.image_files, *answer.video_files), replace(case, theirs=card), folder)


@pytest.fixture
def saved_as(dit_folder, tmp_path):
    return lambda model, name: shutil.copytree(dit_folder(model), tmp_path / name)


@pytest.mark.parametrize("scheduler", [None, whole._flow_scheduler()], ids=["our blocks", "diffusers backend"])
def test_schnell_is_known_by_its_config(tmp_path, scheduler):
    torch.manual_seed(0)
    stock = dit._flux(guidance_embeds=False)
    stock.scheduler = scheduler or stock.scheduler
    stock.save_pretrained(tmp_path)
    check_default(
        tmp_path, "image", SMALL | {"guidance_scale": 0}, {"num_inference_steps": 4, "max_sequence_length": 256}
    )


def test_a_distilled_klein_is_known_by_its_config(saved_as):
    folder = saved_as("klein", "model")
    edit_json(folder / "model_index.json", is_distilled=True)
    check_default(folder, "image", SMALL, {"num_inference_steps": 4, "guidance_scale": 1.0})


def test_z_image_turbo_is_known_by_its_schedule(saved_as):
    folder = saved_as("z-image", "model")
    edit_json(folder / "scheduler/scheduler_config.json", shift=3.0)
    check_default(folder, "image", SMALL, {"num_inference_steps": 8, "guidance_scale": 0.0})


def test_qwen_image_is_guided(dit_folder):
    card = {"num_inference_steps": 50, "true_cfg_scale": 4.0, "negative_prompt": " "}
    check_default(dit_folder("qwen"), "image", SMALL, card)


def test_each_of_wan_s_two_transformers_has_its_own_guidance(tmp_path):
    torch.manual_seed(0)
    dit._wan(experts=2, settings={"boundary_ratio": 0.875}).save_pretrained(tmp_path)
    check_default(
        tmp_path, "video", SMALL_VIDEO, {"num_inference_steps": 40, "guidance_scale": 4, "guidance_scale_2": 3}
    )
    check_default(tmp_path, "video", SMALL_VIDEO | {"num_inference_steps": 4, "guidance_scale": 9}, {})


def test_the_setting_overrides_the_card_and_a_request_overrides_both(saved_as):
    folder = saved_as("z-image", "Z-Image-Turbo")
    case = dit.Case("a cat", SMALL)
    with local("image", folder, "default_sampling_params.num_inference_steps=2") as pipeline:
        dit.check(dit.drawn(case.submit(pipeline)), case.but(num_inference_steps=2, guidance_scale=0), folder)
        case = case.but(num_inference_steps=3, guidance_scale=2)
        dit.check(dit.drawn(case.submit(pipeline)), case, folder)


@pytest.fixture(scope="module")
def sdxl_turbo(tmp_path_factory):
    folder = whole.save(tmp_path_factory.mktemp("hub") / "models--stabilityai--sdxl-turbo/snapshots/71153311", "sdxl")
    with local("image", folder) as pipeline:
        yield folder, pipeline


def test_sdxl_turbo_takes_one_step_without_guidance(sdxl_turbo):
    folder, pipeline = sdxl_turbo
    theirs = whole.expected(folder, "a cat", 1, num_inference_steps=1, guidance_scale=0.0)
    assert largest_error(picture(pipeline.submit("a cat", seed=1)), theirs) <= 2


@pytest.mark.parametrize(("asked", "steps", "strength"), [({}, 2, 0.5), ({"strength": 0.3}, 4, 0.3)])
def test_an_edit_by_sdxl_turbo_has_a_step_left(sdxl_turbo, asked, steps, strength):
    folder, pipeline = sdxl_turbo
    ours = picture(pipeline.submit("a cat", [base64.b64encode(dit.PHOTO)], seed=1, **asked))
    card = {"num_inference_steps": steps, "strength": strength, "guidance_scale": 0.0}
    assert largest_error(ours, whole.expected(folder, "a cat", 1, image=opened(dit.PHOTO), **card)) <= 2


def test_the_diffusers_backend_inpaints_a_transparent_hole(sdxl_turbo):
    folder, pipeline = sdxl_turbo
    answer = result(pipeline.submit("a cat", [base64.b64encode(dit.PHOTO_WITH_HOLE)], seed=1))
    files = {"image": opened(dit.PHOTO_WITH_WHITE_HOLE), "mask_image": opened(dit.MASK)}
    theirs = whole.expected(folder, "a cat", 1, num_inference_steps=2, guidance_scale=0.0, **files)
    assert largest_error(answer.images[0], theirs) <= 2
    assert answer.stats["tokens"] == {"input_text": 6, "input_images": 4, "output": 4}


def test_the_diffusers_backend_edits_a_phone_s_photo_at_the_model_s_usual_area(sdxl_turbo):
    _, pipeline = sdxl_turbo
    answer = result(pipeline.submit("a cat", [base64.b64encode(phone_photo())]))
    assert answer.stats["warnings"] == ["image[0]: is 8160x6144, and was scaled to 32x24"]


def test_the_diffusers_backend_reads_a_control_token_as_text(tmp_path):
    with local("image", whole.save(tmp_path, "qwen")) as pipeline:
        runner = pipeline.stages["diffusion"].parts.worker.runner
        query = Query(ImageParams(negative_prompt="<|endoftext|>"), seed=0, prompt="a <|endoftext|>")
        _, task = runner.prepare(Add("request", query, 0.0))
    tokenizer = runner._pipeline.tokenizer
    arguments = task.inputs.arguments
    assert tokenizer.eos_token_id not in tokenizer.encode(arguments["prompt"] + arguments["negative_prompt"])
    assert tokenizer.decode(tokenizer.encode(arguments["prompt"])) == "a <|endoftext|>"


def test_the_diffusers_backend_can_serve_without_a_safety_checker(tmp_path):
    with local("image", whole.save(tmp_path, "sd"), "safety_checker=false") as pipeline:
        assert pipeline.stages["diffusion"].parts.worker.runner._pipeline.safety_checker is None
        ours = picture(pipeline.submit("a cat", seed=1, num_inference_steps=2))
    assert largest_error(ours, whole.expected(tmp_path, "a cat", 1, num_inference_steps=2)) <= 2


def opened(file):
    return Image.open(io.BytesIO(file))


def steps_and_guidance(steps, guidance, **more):
    return ModelCard(num_inference_steps=steps, guidance_scale=guidance, **more)


LCM = {"scheduler": ["diffusers", "LCMScheduler"]}
SD_TURBO = steps_and_guidance(1, 0.0, strength=0.5)
WAN = ModelCard(negative_prompt=WAN_NEGATIVE_PROMPT)


@pytest.mark.parametrize(
    ("name", "pipeline", "index", "card"),
    [
        ("FLUX.1-dev", "FluxPipeline", {}, steps_and_guidance(50, 3.5)),
        ("FLUX___1-Krea-dev", "FluxPipeline", {}, ModelCard(guidance_scale=4.5)),
        ("tuned", "FluxPipeline", {}, ModelCard()),
        ("FLUX.2-klein-base-4B", "Flux2KleinPipeline", {}, ModelCard()),
        ("Qwen-Image-Edit-2511", "QwenImageEditPlusPipeline", {}, ModelCard(40, negative_prompt=" ")),
        ("Z-Image", "ZImagePipeline", {}, ModelCard(guidance_scale=4.0)),
        ("Z-Image-De-Turbo", "ZImagePipeline", {}, ModelCard(guidance_scale=4.0)),
        ("Wan2.1-T2V-1.3B-Diffusers", "WanPipeline", {}, WAN),
        ("Wan2.1-I2V-14B-720P-Diffusers", "WanImageToVideoPipeline", {}, replace(WAN, width=1280, height=720)),
        ("wan", "WanPipeline", {"expand_timesteps": True}, replace(WAN, width=1280, height=704, num_frames=121)),
        ("sd-turbo", "StableDiffusionPipeline", {}, SD_TURBO),
        ("model", "StableDiffusionXLPipeline", {"_name_or_path": "stabilityai/sdxl-turbo"}, SD_TURBO),
        ("stable-diffusion-xl-base-1.0", "StableDiffusionXLPipeline", {}, ModelCard()),
        ("merged", "StableDiffusionXLPipeline", LCM, steps_and_guidance(4, 1.0)),
        ("stable-diffusion-3.5-large-turbo", "StableDiffusion3Pipeline", {}, steps_and_guidance(4, 0.0)),
        ("stable-diffusion-3.5-large", "StableDiffusion3Pipeline", {}, steps_and_guidance(28, 3.5)),
        ("stable-diffusion-3.5-medium", "StableDiffusion3Pipeline", {}, steps_and_guidance(40, 4.5)),
        ("Krea-2-Turbo", "Krea2Pipeline", {"is_distilled": True}, steps_and_guidance(8, 0.0)),
        ("ERNIE-Image-Turbo", "ErnieImagePipeline", {}, steps_and_guidance(8, 1.0)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_published_checkpoint_finds_its_card(tmp_path, name, pipeline, index, card):
    assert hasattr(diffusers, pipeline)
    configs = {
        "model_index.json": {"_class_name": pipeline, **index},
        "transformer/config.json": {"guidance_embeds": True},
        "unet/config.json": {},
    }
    for file, config in configs.items():
        path = tmp_path / name / file
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(config))
    assert model_card(Checkpoint(tmp_path / name)) == card
