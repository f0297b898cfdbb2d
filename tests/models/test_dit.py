"""FLUX, Qwen-Image, Z-Image and Wan in one process, against diffusers' pipelines."""

import base64
import json
import shutil
from contextlib import contextmanager
from dataclasses import replace

import diffusers
import numpy as np
import pytest
import torch

from omni_backend.config.params import ImageParams
from omni_backend.config.query import Query
from omni_backend.errors import Code, RequestError, StartError
from omni_backend.messages import Add
from omni_backend.models.registry import find_family, kind_of_model, open_pipeline
from omni_backend.runners.dit.encoder import Encoder
from tests.families import dit
from tests.families.dit import THREE, TWO, check, mixed, small_edits
from tests.support.local import assert_nothing_leaks, local, result
from tests.support.pictures import phone_photo
from tests.support.server import ROOT, eventually

FAMILIES = ["flux", "klein", "qwen", "z-image", "wan"]


@contextmanager
def serving(folder, name, *settings):
    with local(dit.kind_of(name), folder, *settings) as pipeline:
        yield pipeline
        assert_nothing_leaks(pipeline)


def together(pipeline, cases):
    """All are in the queue before any is admitted. Also gives the number of requests in each step."""
    stage = pipeline.stages["diffusion"]
    scheduler = stage.engine.core.scheduler
    runner = stage.parts.worker.runner
    sizes = []
    plan = scheduler.plan
    forward = runner.forward
    scheduler.plan = lambda now, admit: plan(now, admit=False)
    runner.forward = lambda batch, cache: sizes.append(len(batch)) or forward(batch, cache)
    asked = [case.submit(pipeline) for case in cases]
    eventually(lambda: sum(each.task is not None for each in list(scheduler.requests.values())) == len(cases))
    del scheduler.plan
    found = list(map(dit.drawn, asked))
    del runner.forward
    return found, sizes


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("kernels", ["native", "torch"])
def test_each_family_equals_its_pipeline_with_the_cpu_kernel_and_without(dit_folder, name, kernels):
    with serving(dit_folder(name), name, f"kernels={kernels}") as pipeline:
        assert pipeline.stages["diffusion"].parts.worker.runner.spec.kernels.name == kernels
        case = next(iter(dit.CASES[name].values()))
        check(dit.drawn(case.submit(pipeline)), case, dit_folder(name))


@pytest.mark.parametrize("name", dit.BUILDERS)
def test_alone_each_case_equals_its_pipeline(dit_folder, monkeypatch, name):
    small_edits(monkeypatch)
    monkeypatch.setattr(dit, "_known", {})
    with serving(dit_folder(name), name) as pipeline:
        for case in dit.CASES[name].values():
            check(dit.drawn(case.submit(pipeline)), case, dit_folder(name))


@pytest.mark.parametrize("name", [*FAMILIES, "flux2-dev"])
def test_the_prompt_and_the_adapter_matter(dit_folder, dit_adapter, name):
    """Or the other tests could not fail."""
    folder = dit_folder(name)
    adapted, guided, _ = mixed(name)
    assert dit.largest_error(*(dit.expected(folder, x) for x in (guided, dit.Case("a zebra", guided.params)))) > 6
    plain = dit.expected(folder, next(iter(dit.CASES[name].values())))
    assert dit.largest_error(plain, dit.expected(folder, adapted, dit_adapter(name))) > 6


@pytest.mark.parametrize("name", [*FAMILIES, "flux2-dev"])
def test_one_step_mixes_sizes_guidance_and_adapters(dit_folder, dit_adapter, name):
    folder = dit_folder(name)
    adapter = dit_adapter(name)
    cases = mixed(name)
    with serving(folder, name, f"lora_modules.own={adapter}") as pipeline:
        found, sizes = together(pipeline, cases)
    assert sizes[0] == len(cases)
    for own, case in zip(found, cases, strict=True):
        check(own, case, folder, adapter)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("flux", "tensor_parallel_size=2"),
        pytest.param("wan-image", "tensor_parallel_size=2", marks=pytest.mark.long),
        ("wan22-5b", "sequence_parallel_size=2"),
        ("qwen", "cfg_parallel_size=2"),
        ("z-image", "pipeline_parallel_size=2"),
        pytest.param("wan22-image", "pipeline_parallel_size=2", marks=pytest.mark.long),
    ],
)
def test_two_ranks_give_the_same(dit_folder, dit_adapter, name, settings):
    folder = dit_folder(name)
    adapter = dit_adapter(name)
    cases = list(dit.CASES[name].values())
    cases = [cases[0].but(lora="own"), *cases[1:3]]
    with serving(folder, name, f"lora_modules.own={adapter}", settings) as pipeline:
        for own, case in zip(together(pipeline, cases)[0], cases, strict=True):
            check(own, case, folder, adapter)


@pytest.mark.parametrize(
    ("name", "roles"),
    [("qwen", THREE), ("klein", (*TWO, "kv_transfer_config.kv_connector=inline")), ("wan22-image", THREE)],
)
def test_stages_of_their_own_give_the_same(dit_folder, dit_adapter, name, roles):
    folder = dit_folder(name)
    adapter = dit_adapter(name)
    cases = list(dit.CASES[name].values())
    cases[0] = cases[0].but(lora="own")
    # So small a pool that requests wait for each other's pages.
    with serving(folder, name, *roles, f"lora_modules.own={adapter}", "kv_cache_memory_bytes=1MiB") as pipeline:
        for responses, case in zip([case.submit(pipeline) for case in cases * 2], cases * 2, strict=True):
            check(dit.drawn(responses), case, folder, adapter)


@pytest.mark.parametrize("roles", [(), TWO, THREE], ids=["one stage", "two", "three"])
def test_validate_only_runs_every_check_and_no_model(dit_folder, monkeypatch, roles):
    case = dit.CASES["wan"]["plain"].but(validate_only=True)
    monkeypatch.setattr(Encoder, "encode", None)
    with serving(dit_folder("wan"), "wan", *roles) as pipeline:
        monkeypatch.setattr(pipeline.stages["diffusion"].parts.worker.runner, "forward", None)
        assert not result(case.submit(pipeline)).video_files
        with pytest.raises(RequestError, match="max_num_batched_tokens"):
            case.submit(pipeline, num_frames=1001, width=512, height=512, output_format="mp4").last()


@pytest.fixture(scope="module")
def flux(dit_folder):
    with serving(dit_folder("flux"), "flux") as pipeline:
        pipeline.runner = pipeline.stages["diffusion"].parts.worker.runner
        yield pipeline


PLAIN = dit.CASES["flux"]["plain"]


def test_each_of_n_pictures_has_the_next_seed(flux, dit_folder):
    for seed, file in zip((5, 6), PLAIN.submit(flux, seed=5, n=2).last()["image_output"], strict=True):
        check(dit.frames_of(base64.b64decode(file)), PLAIN.but(seed=seed), dit_folder("flux"))


def test_a_prompt_is_encoded_once_for_each_salt(flux):
    calls = []
    with flux.runner._encoder.models["text_encoder_2"].register_forward_hook(lambda *_: calls.append(1)):
        counts = []
        for more in ({}, {"seed": 9, "n": 2}, {"cache_salt": "other"}):
            dit.Case("a new prompt", PLAIN.params).submit(flux, **more).last()
            counts.append(len(calls))
    assert counts == [1, 1, 2]


@pytest.mark.parametrize("urgent", [{"num_inference_steps": 4}, {"num_inference_steps": 60, "priority": -1}])
def test_a_short_or_urgent_request_overtakes_a_long_one_between_two_steps(flux, monkeypatch, urgent):
    """Each fills a step. The second arrives during the first one's third."""
    steps = []
    late = []
    forward = flux.runner.forward
    requests = flux.stages["diffusion"].engine.core.scheduler.requests
    large = {"height": 16, "width": 16}
    scheduler = flux.stages["diffusion"].engine.core.scheduler
    monkeypatch.setattr(scheduler, "limits", replace(scheduler.limits, saturation=512))

    def watched(batch, cache):
        steps.append([task.spec.steps for _, task in batch])
        if len(steps) == 3:
            late.append(PLAIN.submit(flux, **large | urgent))
            eventually(lambda: sum(each.task is not None for each in list(requests.values())) == 2)
        return forward(batch, cache)

    monkeypatch.setattr(flux.runner, "forward", watched)
    PLAIN.submit(flux, **large, num_inference_steps=50).last()
    late[0].last()
    count = urgent["num_inference_steps"]
    assert steps == [[50]] * 3 + [[count]] * count + [[50]] * 47


def test_previews_come_in_order_and_near_the_end_resemble_the_image(flux):
    *events, last = PLAIN.submit(flux, stream=True, preview_every=1, num_inference_steps=12)
    progress = [json.loads(event["progress"][0]) for event in events]
    final, *previews = (
        dit.frames_of(base64.b64decode(file)) for file in (last["image_output"][0], *(x["preview"] for x in progress))
    )
    errors = [np.abs(each - final).mean() for each in previews]
    assert [each["step"] for each in progress] == list(range(1, 12)) and errors[-1] < errors[0] / 2


def test_an_edit_counts_only_the_steps_that_its_strength_leaves(flux):
    *events, _ = dit.CASES["flux"]["from an image"].submit(flux, stream=True, num_inference_steps=8, strength=0.5)
    assert [json.loads(event["progress"][0])["steps"] for event in events] == [4] * 3


@pytest.mark.parametrize("threshold", [0.35, 1])
def test_reused_steps_are_those_of_diffusers_first_block_cache(dit_folder, threshold):
    folder = dit_folder("qwen")
    case = dit.CASES["qwen"]["plain"].but(num_inference_steps=10)
    stock = dit.load(folder)
    stock.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold))
    with serving(folder, "qwen") as pipeline:
        (reused, full), _ = together(pipeline, [case.but(step_cache_threshold=threshold), case])
    check(full, case, folder)
    assert dit.largest_error(reused, dit.draw(stock, case)) <= 2 < dit.largest_error(reused, full)


def test_one_request_s_fault_is_its_own(flux, dit_folder):
    encoder = flux.runner._encoder

    def fail(module, inputs):
        assert not (inputs[0] == encoder.processors["tokenizer_2"].convert_tokens_to_ids("z")).any()

    with encoder.models["text_encoder_2"].register_forward_pre_hook(fail):
        zebra = dit.Case("a zebra", PLAIN.params).submit(flux)
        cat = PLAIN.submit(flux)
        with pytest.raises(RequestError, match="the model failed with AssertionError"):
            zebra.last()
        check(dit.drawn(cat), PLAIN, dit_folder("flux"))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (PLAIN.but(strength=0.5), "strength: needs an image"),
        (PLAIN.but(flow_shift=2), "flow_shift: this model has a fixed noise schedule"),
        (PLAIN.but(lora_scale=2), "lora_scale: needs lora"),
        (PLAIN.but(height=4096, width=4096), "height and width: a step at this size takes 66048 tokens"),
        (dit.Case("a", PLAIN.params, mask=dit.MASK), "mask: needs an image"),
        (dit.Case("a", PLAIN.params, (dit.PHOTO,) * 2), "image: there are 2, and this model takes 1"),
        (dit.Case("a", PLAIN.params, (dit.PHOTO,), b"text"), "mask: is not a PNG"),
        (dit.Case("a", PLAIN.params | {"strength": 1e-30}, (dit.PHOTO,)), "strength: leaves none of the 3 steps"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_what_cannot_be_drawn_is_refused_before_any_step(flux, monkeypatch, case, message):
    monkeypatch.setattr(flux.runner, "forward", None)
    with pytest.raises(RequestError, match=message) as caught:
        case.submit(flux).last()
    assert caught.value.code is Code.INVALID_ARG


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (dit.Case("a" * 20_000, PLAIN.params), "text_input: has 20002 tokens, and this model reads only 512"),
        (PLAIN.but(negative_prompt="dark"), "negative_prompt: has no effect with this true_cfg_scale"),
        (PLAIN.but(true_cfg_scale=3), "true_cfg_scale: has no effect without a negative_prompt"),
        (PLAIN.but(height=40), "height: is 32: this model draws multiples of 16"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_what_the_pipeline_cuts_or_leaves_unused_gives_its_image_and_a_warning(flux, dit_folder, case, message):
    answer = result(case.submit(flux))
    check(dit.frames_of(answer.image_files[0]), case, dit_folder("flux"))
    assert [warning[: len(message)] for warning in answer.stats["warnings"]] == [message]


def test_a_guided_image_of_2304_by_2304_is_admitted(flux):
    query = Query(ImageParams(height=2304, width=2304, negative_prompt="", true_cfg_scale=2), 0, "a cat")
    job, _ = flux.runner.prepare(Add("large", query, 0.0))
    assert 2 * 144**2 < job.step_tokens <= flux.stages["diffusion"].parts.limits.max_num_batched_tokens


def test_qwen_image_takes_guidance_scale_for_true_cfg_scale(dit_folder):
    case = dit.CASES["qwen"]["guided"]
    with serving(dit_folder("qwen"), "qwen") as pipeline:
        check(dit.drawn(case.submit(pipeline, true_cfg_scale=None, guidance_scale=3)), case, dit_folder("qwen"))


@pytest.mark.parametrize(
    ("name", "kernels"), [("flux", "auto"), ("qwen", "auto"), ("z-image", "auto"), ("flux", "native")]
)
def test_a_seed_gives_diffusers_noise_in_bfloat16_too(dit_folder, name, kernels):
    """Rounding moves every pixel a little, and another seed's noise moves them far."""
    folder = dit_folder(name)
    case = dit.CASES[name]["plain"]
    stock = dit.load(folder).to(torch.bfloat16)
    with serving(folder, name, "dtype=bfloat16", f"kernels={kernels}") as pipeline:
        ours = dit.drawn(case.submit(pipeline))
    same, other = (np.abs(ours - dit.draw(stock, each)).mean() for each in (case, case.but(seed=99)))
    assert same < other / 5


@pytest.mark.parametrize("kernels", ["native", "torch"])
def test_int8_stays_near(dit_folder, kernels):
    case = dit.CASES["flux"]["guided"]
    with serving(dit_folder("flux"), "flux", "quantization=int8", f"kernels={kernels}") as pipeline:
        assert 0 < np.abs(dit.drawn(case.submit(pipeline)) - dit.expected(dit_folder("flux"), case)).mean() < 2


def test_with_another_scheduler_it_runs_in_the_diffusers_backend(dit_folder, tmp_path):
    folder = shutil.copytree(dit_folder("flux"), tmp_path / "copy")
    index = json.loads((file := folder / "model_index.json").read_text())
    families = {"FlowMatchEulerDiscreteScheduler": "flux", "UniPCMultistepScheduler": "diffusers_backend"}
    for scheduler, family in families.items():
        file.write_text(json.dumps(index | {"scheduler": ["diffusers", scheduler]}))
        assert find_family(open_pipeline("image", str(folder)), "diffusion")[1].split(".")[2] == family


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["expert_parallel_size=2"], "expert_parallel_size.*has no effect"),
        (["gpu_memory_utilization=0.5"], "gpu_memory_utilization: has no effect on a CPU"),
        (["cpu_offload=true"], "cpu_offload: has no effect on a CPU"),
        (["stages.ar.role=prefill", "stages.diffusion.role=denoise"], "cannot serve the architecture 'FluxPipeline'"),
    ],
)
def test_settings_that_it_cannot_honour_are_refused(dit_folder, settings, message):
    with pytest.raises(StartError, match=message):
        local("image", dit_folder("flux"), *settings)


def test_an_export_of_version_1_draws_the_same(dit_folder):
    file = ROOT / "tests/e2e/released/flux_version_1/image/pipeline.yaml"
    with local(str(file), dit_folder("flux")) as pipeline:
        check(dit.drawn(PLAIN.submit(pipeline)), PLAIN, dit_folder("flux"))


def test_a_video_checkpoint_chooses_its_pipeline(dit_folder):
    assert [kind_of_model(str(dit_folder(name))) for name in ("wan", "wan-image", "flux")] == ["video"] * 2 + ["image"]


def test_flux2_dev_embeds_its_guidance_and_refuses_what_only_klein_takes(dit_folder):
    folder = dit_folder("flux2-dev")
    case = dit.CASES["flux2-dev"]["guided"]
    assert dit.largest_error(dit.expected(folder, case), dit.expected(folder, case.but(guidance_scale=4))) > 4
    with serving(folder, "flux2-dev") as pipeline:
        assert pipeline.stages["diffusion"].parts.worker.runner.spec.model_runner  # and so not the diffusers backend
        stats = result(replace(case, prompt="a" * 600).submit(pipeline, negative_prompt="dark")).stats
        assert [warning.partition(":")[0] for warning in stats["warnings"]] == ["negative_prompt", "text_input"]
        with pytest.raises(RequestError, match="mask: this model does no inpainting"):
            replace(case, images=(dit.PHOTO,), mask=dit.MASK).submit(pipeline).last()


def test_a_model_that_only_edits_needs_an_image(dit_folder):
    with serving(dit_folder("qwen-edit"), "qwen-edit") as pipeline, pytest.raises(RequestError, match="needs one"):
        PLAIN.submit(pipeline).last()


@pytest.mark.parametrize("name", ["klein", "flux2-dev", "qwen", "qwen-edit", "z-image"])
def test_a_control_token_in_a_prompt_is_only_text(dit_folder, monkeypatch, name):
    small_edits(monkeypatch)
    case = next(iter(dit.CASES[name].values())).but(num_inference_steps=1, guidance_scale=1)
    with serving(dit_folder(name), name) as pipeline:
        encoder = pipeline.stages["diffusion"].parts.worker.runner._encoder
        marker = encoder.processors["tokenizer"].convert_tokens_to_ids("<|video_pad|>")
        read = []
        embedding = encoder.models["text_encoder"].get_input_embeddings()
        with embedding.register_forward_pre_hook(lambda module, inputs: read.extend(inputs[0].flatten().tolist())):
            replace(case, prompt="a <|image_pad|><|video_pad|>").submit(pipeline).last()
        assert "a <|image_pad|><|video_pad|>" in encoder.processors["tokenizer"].decode(read)
    assert marker not in read


@pytest.mark.parametrize("name", ["flux", "klein", "qwen", "z-image", "kontext"])
def test_without_a_mask_a_transparent_hole_is_inpainted(dit_folder, name):
    case = dit.CASES[name]["masked"]
    with serving(dit_folder(name), name) as pipeline:
        found = dit.drawn(replace(case, images=(dit.PHOTO_WITH_HOLE,), mask=None).submit(pipeline))
    check(found, replace(case, images=(dit.PHOTO_WITH_WHITE_HOLE,)), dit_folder(name))


def test_a_model_that_takes_no_mask_sees_a_hole_as_white(dit_folder):
    case = dit.CASES["wan-image"]["edit"]
    with serving(dit_folder("wan-image"), "wan-image") as pipeline:
        found = dit.drawn(replace(case, images=(dit.PHOTO_WITH_HOLE,)).submit(pipeline))
    check(found, replace(case, images=(dit.PHOTO_WITH_WHITE_HOLE,)), dit_folder("wan-image"))


@pytest.mark.parametrize(("name", "size"), [("z-image", (1168, 880)), ("klein", (1168, 880)), ("flux", (1024, 1024))])
def test_a_phone_s_photo_is_edited_at_the_model_s_usual_area(dit_folder, name, size):
    query = Query(ImageParams(), seed=0, prompt="a cat", images=(phone_photo(),))
    with serving(dit_folder(name), name) as pipeline:
        parts = pipeline.stages["diffusion"].parts
        job, task = parts.worker.runner.prepare(Add("photo", query, 0.0))
        assert job.step_tokens <= parts.limits.max_num_batched_tokens
        scale = parts.worker.runner._vae.scale
    height, width = task.spec.latent_shape[-2:]
    assert (width * scale, height * scale) == size


def test_the_tokens_of_a_prompt_its_images_and_the_output_are_counted(flux):
    plain = result(PLAIN.submit(flux)).stats["tokens"]
    edited = result(dit.CASES["flux"]["from an image"].submit(flux)).stats["tokens"]
    prompt_tokens = len(flux.runner._encoder.processors["tokenizer_2"]("a cat").input_ids)
    assert plain == {"input_text": prompt_tokens, "input_images": 0, "output": 3 * 2}
    assert (edited["input_images"], edited["output"]) == (4 * 3, 4 * 3)
