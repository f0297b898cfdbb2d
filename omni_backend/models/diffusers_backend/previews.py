"""Makes a preview of a call that is under way, without knowing how its pipeline packs and normalizes latents.

The pipeline is called again, for one step. That step's scheduler returns the clean latents that the request's last step
has predicted. So the pipeline's own code decodes them, and its safety checker sees the preview too.
"""

import copy
import inspect
from collections.abc import Hashable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from omni_backend.models.diffusers_backend.batching import FlatCall
from omni_backend.models.diffusers_backend.call import Call, CallThread
from omni_backend.models.diffusers_backend.inputs import CallInputs
from omni_backend.models.diffusers_backend.outputs import Generated
from omni_backend.models.diffusers_backend.request_copy import copy_for_request

VIDEO_LATENT_AXES = 5  # a video VAE takes [batch, channels, frames, height, width]


class Previewer:
    """Makes the previews of one request."""

    def __init__(self, inputs: CallInputs, thread: CallThread) -> None:
        self._inputs = inputs
        self._thread = thread
        # The denoiser's latest outputs, by `FlatCall.shapes`. With them, a preview's step needs no denoiser.
        self._outputs: dict[Hashable, Any] = {}

    def note_output(self, flat: FlatCall, output: Any) -> None:
        self._outputs[flat.shapes] = output

    def decode(self, latents: Tensor, first_frame: bool = False) -> Generated | None:
        """Returns what the pipeline makes of these latents after its last step, or None if it fails."""
        pipeline = copy_for_request(self._inputs.pipeline, self._inputs.guider_scales)
        pipeline.scheduler.replace_output = partial(_with_latents, latents)
        if first_frame:
            vars(pipeline)["vae"] = _for_first_frame(pipeline.vae)
        call = Call(pipeline, self._one_step_arguments, self._inputs.seed, self._thread)
        while call.pending:
            known = self._outputs.get(FlatCall(call.pending).shapes)
            try:
                output = call.pending.run() if known is None else known
            except Exception as error:
                call.fail(error)
            else:
                call.resume(output)
        return call.state if isinstance(call.state, Generated) else None

    def _one_step_arguments(self) -> dict[str, Any]:
        arguments = self._inputs.call_arguments() | {"num_inference_steps": 1}
        if "strength" in arguments:
            arguments["strength"] = 1.0
        return arguments


def predicted_latents(scheduler: Any) -> Tensor | None:
    """Returns the clean latents that the scheduler's last step has predicted, or None for another kind of scheduler."""
    if scheduler.last_step is None:
        return None
    args, kwargs, _ = scheduler.last_step
    given = inspect.signature(scheduler.step).bind(*args, **kwargs).arguments
    if not given.keys() >= {"model_output", "sample", "timestep"}:
        return None
    prediction = given["model_output"].float()
    sample = given["sample"].float()
    if prediction.shape != sample.shape:  # the denoiser also predicts the variance
        return None
    if torch.as_tensor(given["timestep"]).numel() != 1:  # each token has a timestep of its own
        return None
    timestep = float(given["timestep"])
    kind = scheduler.config.get("prediction_type")

    if kind == "flow_prediction" or type(scheduler).__name__.startswith("FlowMatch"):
        sigma = timestep / scheduler.config.num_train_timesteps
        last_sigma = 1.0 if scheduler.config.get("invert_sigmas") else 0.0
        return sample + (last_sigma - sigma) * prediction
    if not hasattr(scheduler, "alphas_cumprod"):
        return None
    alphas = scheduler.alphas_cumprod.cpu().numpy()
    alpha = float(np.interp(timestep, np.arange(len(alphas)), alphas))
    signal = alpha**0.5
    noise = (1 - alpha) ** 0.5
    if scheduler.init_noise_sigma != 1:  # such a scheduler, like Euler's, adds noise without scaling the latents down
        sample = sample * signal
    if kind == "epsilon":
        return (sample - noise * prediction) / signal
    if kind == "v_prediction":
        return signal * sample - noise * prediction
    return prediction if kind == "sample" else None


def _with_latents(latents: Tensor, step_output: Any) -> Any:
    def replace(tensor: Tensor) -> Tensor:
        return latents.to(tensor.dtype) if tensor.shape == latents.shape else tensor

    return tree_map_only(torch.Tensor, replace, step_output)


def _for_first_frame(vae: Any) -> Any:
    """Copies a VAE without its weights. The copy decodes only the first frame of a video's latents."""

    def decode(latents: Tensor, *args: Any, **kwargs: Any) -> Any:
        if latents.ndim == VIDEO_LATENT_AXES:
            latents = latents[:, :, :1]
        return vae.decode(latents, *args, **kwargs)

    shortened = copy.copy(vae)
    vars(shortened)["decode"] = decode
    return shortened
