"""Previews on the diffusers backend, against the clean latents that diffusers' schedulers predict."""

import copy
import io
import json

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from omni_backend.models.diffusers_backend.previews import predicted_latents
from omni_backend.models.diffusers_backend.request_copy import record_steps
from tests.families import whole
from tests.support.pictures import from_base64, largest_error


def previews(responses):
    return [from_base64(each["preview"]) for each in reports(responses) if "preview" in each]


def reports(responses):
    return [json.loads(response["progress"][0]) for response in responses if "progress" in response]


@pytest.mark.parametrize("kind", ["epsilon", "v_prediction"])
@pytest.mark.parametrize("name", ["DDIM", "EulerDiscrete", "PNDM", "DPMSolverMultistep", "UniPCMultistep", "LCM"])
def test_the_prediction_recovers_latents_whose_noise_is_known(name, kind):
    scheduler = getattr(diffusers, f"{name}Scheduler")(prediction_type=kind)
    record_steps(scheduler)
    scheduler.set_timesteps(5)
    timestep = scheduler.timesteps[0]
    clean, noise = torch.randn(2, 1, 4, 4, 4, generator=torch.Generator().manual_seed(0))
    noisy = scheduler.add_noise(clean, noise, timestep[None])
    alpha = scheduler.alphas_cumprod[int(timestep)]
    velocity = alpha.sqrt() * noise - (1 - alpha).sqrt() * clean
    scheduler.step(noise if kind == "epsilon" else velocity, timestep, noisy)
    assert torch.allclose(predicted_latents(scheduler), clean, atol=2e-3)


@pytest.mark.parametrize("name", ["sdxl", "flux", "modular-sdxl"])
def test_a_preview_is_the_decoded_prediction_and_costs_no_denoiser_call(running, watch, monkeypatch, name):
    served = running(name)
    sizes = watch(served)
    responses = list(served.submit("a cat", stream=True, preview_every=1))
    assert len(sizes) == (6 if name == "modular-sdxl" else 3)
    assert largest_error(from_base64(responses[-1]["image_output"][0]), served.expected("a cat")) <= 2

    # The reference is the stock pipeline, whose last step returns what its scheduler has predicted in the second.
    cls = type(whole._stock(served.folder).scheduler)
    stock_step = cls.step
    predictions = []

    def step(self, *args, return_dict):
        output = stock_step(self, *args)
        predictions.append(self.model_outputs[-1] if name == "flux" else output.pred_original_sample)
        return (predictions[1] if len(predictions) == 3 else output.prev_sample,)

    def step_with_generator(self, *args, generator=None, return_dict):
        return step(self, *args, generator, return_dict=return_dict)

    monkeypatch.setattr(cls, "step", step if name == "flux" else step_with_generator)
    first, second = previews(responses)
    assert largest_error(second, served.expected("a cat")) <= 2 < largest_error(first, second)


@pytest.mark.parametrize("name", ["cogvideox", "hunyuan-video", "ltx2"])
def test_a_video_s_preview_is_near_its_first_frame(running, name):
    served = running(name)
    (preview,) = previews(served.submit("a cat", seed=1, stream=True, num_inference_steps=4, preview_every=3))

    def distance(seed):
        frame = served.expected_frames("a cat", seed, num_inference_steps=4)[0]
        Image.fromarray(frame.astype(np.uint8)).save(file := io.BytesIO(), "jpeg", quality=95)
        return np.abs(np.asarray(preview, int) - np.asarray(Image.open(file), int)).mean()

    assert preview.format == "JPEG" and distance(seed=1) < distance(seed=2) * 0.75


def test_a_preview_that_the_safety_checker_blanks_is_not_sent(running):
    served = running("sd")
    checker = served.parts["safety_checker"]
    weights = copy.deepcopy(checker.concept_embeds_weights)
    signs = iter([1, -1, -1, -1])  # only the first preview shows a forbidden concept

    def resemble(module, inputs, output):
        output[0] = next(signs) * checker.concept_embeds[0]

    checker.concept_embeds_weights.fill_(0.99)
    with checker.visual_projection.register_forward_hook(resemble):
        responses = list(served.submit("a cat", stream=True, preview_every=1))
    checker.concept_embeds_weights.copy_(weights)
    assert ["preview" in each for each in reports(responses)] == [False, True, True]
