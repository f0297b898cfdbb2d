"""Requests to the diffusers backend join, overtake, leave and share steps, and get the stock pipeline's output."""

import gc
import json
import threading
import weakref

import diffusers
import pytest
import torch
from greenlet import greenlet

from omni_backend.errors import Code, RequestError
from omni_backend.models.diffusers_backend import start_check
from omni_backend.models.diffusers_backend.global_generators import SEED_MASK
from tests.families import dit
from tests.support.diffusers_stage import Running
from tests.support.local import local
from tests.support.server import eventually

PADDED = ("sd", "sdxl", "sd3", "lcm", "flux", "kontext", "flux2", "pixart", "bria")
PADDED += ("cogvideox", "hunyuan-video", "ltx2")
MODULAR = ("modular-sdxl", "modular-flux", "modular-wan")
PADDED_HERE = ("qwen",)  # its pipeline does not pad its prompts
UNPADDED = ("modular-z-image",)  # only equally long prompts share a denoiser call


def calls():
    """The pipelines' calls that have begun and not ended."""
    return [each for each in gc.get_objects() if type(each) is greenlet and each.parent and not each.dead]


class Hold:
    """Stops the stage at the end of one of its denoiser's passes, until `go` is set."""

    def __init__(self, served, watch, at=2, then=lambda output: None):
        self.reached = threading.Event()
        self.go = threading.Event()
        self._at = at
        self._then = then
        self.sizes = watch(served, self._on_pass)

    def _on_pass(self, output):
        if len(self.sizes) == self._at:
            self.reached.set()
            assert self.go.wait(10)
        self._then(output)


def leave(served, responses, staying):
    responses.leaving = True
    requests = served.stage.engine.core.scheduler.requests
    eventually(lambda: sum(each.state.value == "running" for each in list(requests.values())) == staying)


@pytest.mark.parametrize("name", PADDED + MODULAR + PADDED_HERE + UNPADDED)
def test_requests_that_interleave_equal_the_stock_pipeline(running, watch, name):
    """The second and third join at the first one's second step. The third has another size, and ends first."""
    served = running(name)
    size = {"height": 32, "width": 32} if name in ("kontext", "pixart") else {}
    requests = [
        ("a cat", {"seed": 1, "num_inference_steps": 4, "guidance_scale": 3} | size),
        ("a dog" if name in UNPADDED else "a good dog", {"seed": 2, "guidance_scale": 6} | size),
        ("a toad", {"seed": 3, "num_inference_steps": 2, "height": 64, "width": 32}),
    ]
    hold = Hold(served, watch, at=1)
    asked = [served.submit(requests[0][0], **requests[0][1])]
    assert hold.reached.wait(10)
    asked += [served.submit(prompt, **options) for prompt, options in requests[1:]]
    served.wait_for_requests(3)
    hold.go.set()
    for responses, (prompt, options) in zip(asked, requests, strict=True):
        area = {"max_area": options["height"] * options["width"]} if name == "kontext" else {}
        served.check(responses, prompt, **options, **area)
    assert max(hold.sizes) >= 2 * hold.sizes[0], "the first two shared a denoiser call"
    if name != "kontext":
        assert dit.largest_error(*(served.expected_frames("a cat", seed, **size) for seed in (1, 2))) > 8


def test_the_pipelines_within_a_combined_one_are_each_request_s_own(running):
    served = running("kandinsky")
    size = {"height": 64, "width": 64}
    requests = [("a cat", size), ("a dog", size | {"seed": 1, "num_inference_steps": 5})]
    assert served.runner._abilities.interleaves
    for responses, (prompt, options) in zip(served.together(*requests), requests, strict=True):
        served.check(responses, prompt, **options)


def test_a_pipeline_that_draws_from_the_global_generator_follows_its_request_s_seed(running, watch):
    served = running("stochastic-sd3")
    sizes = watch(served)
    found = [dit.drawn(each) for each in served.together(("a cat", {"seed": 1}), ("a dog", {"seed": 2}))]
    assert sizes == [4] * 3
    served.expected("a cat")  # loads the stock pipeline, which may draw from that generator
    for image, prompt, seed in zip(found, ("a cat", "a dog"), (1, 2), strict=True):
        torch.manual_seed(seed ^ SEED_MASK)
        assert dit.largest_error(image, served.expected_frames(prompt, seed)) <= 2
        assert dit.largest_error(image, served.expected_frames(prompt, seed)) > 8


@pytest.mark.parametrize(("name", "dtype"), [("sdxl", "bfloat16"), ("flux", "bfloat16"), ("qwen", "float16")])
def test_rounding_in_half_precision_does_not_fail_the_start_check(folder_of, watch, name, dtype):
    with local("image", folder_of(name), f"dtype={dtype}") as pipeline:
        served = Running(folder_of(name), pipeline)
        sizes = watch(served)
        for responses in served.together(("a cat", {}), ("a dog", {})):
            responses.last()
        assert set(sizes) == {4 if name == "sdxl" else 2} and served.runner._abilities.previews


def test_a_short_request_behind_a_long_one_waits_for_one_step(running, watch):
    """Each fills a step, so that they cannot share one. The denoiser's output tells them apart by its width."""
    served = running("sdxl")
    widths = []
    hold = Hold(served, watch, then=lambda output: widths.append(output.shape[-1]))
    scheduler = served.stage.engine.core.scheduler
    limits = scheduler.limits
    scheduler.limits = type(limits)(**vars(limits) | {"saturation": 1})
    try:
        long = served.submit("a cat", num_inference_steps=50, width=48)
        assert hold.reached.wait(10)
        short = served.submit("a dog", num_inference_steps=4, width=32)
        served.wait_for_requests(2)
        hold.go.set()
        served.check(short, "a dog", num_inference_steps=4, width=32)
        served.check(long, "a cat", num_inference_steps=50, width=48)
    finally:
        scheduler.limits = limits
    assert widths == [6] * 2 + [4] * 4 + [6] * 48


def test_a_short_request_joins_a_long_one_at_its_next_step(running, watch):
    served = running("sdxl")
    hold = Hold(served, watch)
    long = served.submit("a cat", num_inference_steps=50)
    assert hold.reached.wait(10)
    short = served.submit("a dog", num_inference_steps=4)
    served.wait_for_requests(2)
    hold.go.set()
    short.last()
    long.last()
    assert hold.sizes == [2] * 2 + [4] * 4 + [2] * 44


def test_a_call_that_is_cancelled_stops_in_that_step_and_frees_its_tensors(running, watch):
    served = running("flux")
    outputs = []
    hold = Hold(served, watch, then=lambda output: outputs.append(weakref.ref(output)))
    responses = served.submit("a cat", num_inference_steps=50, stream=True)
    assert hold.reached.wait(10)
    gc.disable()  # it must not wait for a collection
    try:
        leave(served, responses, 0)
        hold.go.set()
        eventually(lambda: not calls() and not any(output() is not None for output in outputs))
    finally:
        gc.enable()
    assert hold.sizes == [1, 1]


def test_one_that_leaves_a_shared_step_harms_nobody(running, watch):
    served = running("flux")
    hold = Hold(served, watch)
    leaving, staying = served.together(("a cat", {"stream": True}), ("a dog", {}))
    assert hold.reached.wait(10)
    leave(served, leaving, 1)
    hold.go.set()
    served.check(staying, "a dog")
    assert hold.sizes == [2, 2, 1]


@pytest.mark.parametrize("where", ["encoder", "denoiser"])
def test_one_request_s_fault_is_its_own(running, where):
    served = running("flux")

    def fail(module, args, kwargs):
        if where == "encoder":
            assert not (args[0] == served.parts["tokenizer_2"].convert_tokens_to_ids("z")).any()
        else:
            assert not (kwargs["guidance"] == 9).any()

    model = served.parts["text_encoder_2"] if where == "encoder" else served.model
    with model.register_forward_pre_hook(fail, with_kwargs=True):
        cat, zebra, dog = served.together(("a cat", {}), ("a zebra", {"guidance_scale": 9}), ("a dog", {}))
        served.check(cat, "a cat")
        served.check(dog, "a dog")
        with pytest.raises(RequestError, match="the model failed with AssertionError"):
            zebra.last()
    eventually(lambda: not calls())


@pytest.mark.parametrize("part", ["unet", "vae"])
def test_a_call_that_fails_frees_its_tensors_without_a_collection(running, part):
    served = running("sdxl")
    tensors = []

    def fail(module, inputs):
        tensors.append(weakref.ref(inputs[0]))
        raise RequestError(Code.INTERNAL, "on purpose")

    model = served.model if part == "unet" else served.parts["vae"].decoder
    gc.disable()
    try:
        with model.register_forward_pre_hook(fail), pytest.raises(RequestError, match="on purpose"):
            served.submit("a cat").last()
        eventually(lambda: [tensor() is None for tensor in tensors] == [True])
    finally:
        gc.enable()


def test_a_trace_has_the_denoiser_s_operations(folder_of, tmp_path):
    with local("image", folder_of("lcm"), f"profiler={tmp_path}") as pipeline:
        pipeline.submit("a cat", num_inference_steps=1, profile=True).last()
        (trace,) = eventually(lambda: list(tmp_path.glob("*.trace.json")))
    assert "aten::conv2d" in {event["name"] for event in json.loads(trace.read_text())["traceEvents"]}


def test_grad_mode_and_autocast_stay_with_their_request(running, monkeypatch):
    served = running("sdxl")
    stock_call = diffusers.StableDiffusionXLPipeline.__call__.__wrapped__
    seen = set()

    def call(self, prompt, **arguments):
        is_cat = prompt == "a cat"
        with torch.set_grad_enabled(is_cat), torch.autocast("cpu", torch.bfloat16, enabled=is_cat):
            return stock_call(self, prompt, **arguments)

    def note(latents):
        seen.add((latents.shape[-1], torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")))

    stock_scale = diffusers.EulerAncestralDiscreteScheduler.scale_model_input

    def scale_model_input(self, latents, timestep):  # runs in the pipeline, between two switches
        note(latents)
        return stock_scale(self, latents, timestep)

    with monkeypatch.context() as patch, served.model.register_forward_pre_hook(lambda _, args: note(args[0])):
        patch.setattr(diffusers.StableDiffusionXLPipeline, "__call__", call)
        patch.setattr(diffusers.EulerAncestralDiscreteScheduler, "scale_model_input", scale_model_input)
        cat, dog = served.together(("a cat", {"width": 32}), ("a dog", {"width": 48}))
        cat.last()
        found = dit.drawn(dog)
    assert seen == {(4, True, True), (6, False, False)}
    assert dit.largest_error(found, served.expected_frames("a dog")) <= 2


@pytest.mark.parametrize("argument", ["timestep", "guidance", "encoder_hidden_states"])
def test_a_denoiser_that_mixes_up_its_batch_gets_each_call_alone(folder_of, watch, monkeypatch, argument):
    """This one takes its first sample's value for all, which is right for the stock pipeline's batches of one."""
    forward = diffusers.FluxTransformer2DModel.forward

    def with_first_value(self, **arguments):
        value = arguments[argument]
        return forward(self, **arguments | {argument: value[:1].expand_as(value)})

    monkeypatch.setattr(diffusers.FluxTransformer2DModel, "forward", with_first_value)
    with local("image", folder_of("flux")) as pipeline:
        served = Running(folder_of("flux"), pipeline)
        requests = [("a cat", {"num_inference_steps": 4}), ("a dog", {"guidance_scale": 9, "num_inference_steps": 2})]
        sizes = watch(served)
        cat, dog = served.together(*requests)
        served.check(dog, requests[1][0], **requests[1][1])
        served.check(cat, requests[0][0], **requests[0][1])
        assert sizes == [1] * 6 and served.runner._abilities.interleaves


def test_a_stock_pipeline_that_changes_its_denoiser_runs_one_request_at_a_time(folder_of, watch, caplog):
    with local("image", folder_of("pag")) as pipeline:
        assert "StableDiffusionPAGPipeline keeps a request's state in its denoiser" in caplog.text
        served = Running(folder_of("pag"), pipeline)
        widths = []
        watch(served, lambda output: widths.append(output.shape[-1]))
        requests = [("a cat", {"width": 48, "num_inference_steps": 4}), ("a dog", {"width": 32})]
        for responses, (prompt, options) in zip(served.together(*requests), requests, strict=True):
            served.check(responses, prompt, **options)
        assert widths == [6] * 5 + [4] * 4


def test_the_state_that_a_failed_trial_leaves_does_not_mislead_the_next_one(folder_of, monkeypatch, caplog):
    """This denoiser fails at the first size that is tried, when PAG has already changed its attention."""
    forward = diffusers.UNet2DConditionModel.forward

    def failing_when_smaller(self, latents, *args, **kwargs):
        assert latents.shape[-2] > 2
        return forward(self, latents, *args, **kwargs)

    monkeypatch.setattr(start_check, "SIDES", (16, 32))
    monkeypatch.setattr(diffusers.UNet2DConditionModel, "forward", failing_when_smaller)
    with local("image", folder_of("pag")) as pipeline:
        assert "about 16 pixels" in caplog.text and "keeps a request's state in its denoiser" in caplog.text
        served = Running(folder_of("pag"), pipeline)
        served.check(served.submit("a cat"), "a cat")


def test_a_denoiser_that_overflows_at_the_first_size_is_checked_at_the_second(folder_of, monkeypatch):
    forward = diffusers.UNet2DConditionModel.forward

    def overflowing_when_smaller(self, latents, *args, **kwargs):
        return forward(self, latents * (1 if latents.shape[-2] > 2 else torch.inf), *args, **kwargs)

    monkeypatch.setattr(start_check, "SIDES", (16, 32))
    monkeypatch.setattr(diffusers.UNet2DConditionModel, "forward", overflowing_when_smaller)
    with local("image", folder_of("lcm")) as pipeline:
        assert Running(folder_of("lcm"), pipeline).runner._abilities.layouts


def test_a_denoiser_s_state_does_not_outlive_a_cancelled_request(folder_of, running, watch, monkeypatch):
    """This denoiser keeps the prompt of its first call until the pipeline ends. That is right for a lone request."""
    forward = diffusers.FluxTransformer2DModel.forward

    def with_kept_prompt(self, **arguments):
        kept = vars(self).setdefault("kept_prompt", arguments["encoder_hidden_states"])
        return forward(self, **arguments | {"encoder_hidden_states": kept})

    monkeypatch.setattr(diffusers.FluxTransformer2DModel, "forward", with_kept_prompt)
    monkeypatch.setattr(
        diffusers.FluxTransformer2DModel, "_reset_stateful_cache", lambda self: vars(self).pop("kept_prompt")
    )
    with local("image", folder_of("flux")) as pipeline:
        served = Running(folder_of("flux"), pipeline)
        hold = Hold(served, watch)
        leaving = served.submit("a red house by the old green tree", num_inference_steps=50, stream=True)
        assert hold.reached.wait(10)
        waiting = served.submit("a dog")
        served.wait_for_requests(2)
        leave(served, leaving, 0)
        hold.go.set()
        served.check(waiting, "a dog")
        assert hold.sizes == [1] * 5
    assert dit.largest_error(*map(served.expected_frames, ("a dog", "a red house by the old green tree"))) > 4
