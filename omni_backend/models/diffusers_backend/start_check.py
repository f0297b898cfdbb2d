"""Finds out what a pipeline allows, by running a few small requests before the stage is ready.

It checks whether requests can interleave, whether their denoiser calls can be joined, and whether previews are right.
"""

import io
import logging
from dataclasses import dataclass, field, replace
from typing import Any

from diffusers.guiders import BaseGuidance
from PIL import Image
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from omni_backend.config.params import ImageParams, VideoParams
from omni_backend.config.query import Query
from omni_backend.errors import Code, RequestError, StartError, collecting_warnings
from omni_backend.models.diffusers_backend.batching import SAME_KERNELS_ERROR, FlatCall, are_close, find_layout
from omni_backend.models.diffusers_backend.call import CallThread
from omni_backend.models.diffusers_backend.denoiser_state import DenoiserState
from omni_backend.models.diffusers_backend.inputs import CallInputs
from omni_backend.models.diffusers_backend.options import Options
from omni_backend.models.diffusers_backend.outputs import Generated
from omni_backend.models.diffusers_backend.previews import Previewer, predicted_latents
from omni_backend.models.diffusers_backend.stepper import Layouts

log = logging.getLogger(__name__)

SIDES = (64, 256)  # in pixels. The second is for a pipeline that fails at the first.
PROMPT = "a red cat"
LONGER_PROMPT = "an old dog in the rain"
EQUALLY_LONG_PROMPT = "a big dog"
PREVIEW_ERROR = 2e-2  # relative. Some pipelines add a little noise to the latents before they decode them.


@dataclass(frozen=True)
class Abilities:
    interleaves: bool = False
    layouts: Layouts = field(default_factory=dict)
    previews: bool = False


def check_pipeline(options: Options, thread: CallThread, denoiser_state: DenoiserState) -> Abilities:
    """Runs on the `CallThread`. If requests cannot interleave, it may leave state in the denoisers."""
    name = type(options.pipeline).__name__
    if any(map(_changes_denoiser, options.pipeline.components.values())):
        log.warning("the guider of %s changes its denoiser, so it runs one request at a time", name)
        return Abilities()
    for side in SIDES:
        denoiser_state.restore()  # what a failed trial has left there would hide that the pipeline keeps state
        try:
            return _Check(options, thread, side).run()
        except StartError:
            raise
        except Exception as error:  # a pipeline that fails the check may still serve requests of its usual size
            log.warning("%s failed a trial request with sides of about %d pixels: %s", name, side, error)
    _refuse_if_no_request_can_start(options, thread)
    log.warning("%s could not be checked, so it runs one request at a time, and gives no previews", name)
    return Abilities()


def _refuse_if_no_request_can_start(options: Options, thread: CallThread) -> None:
    """Runs a request of the default size up to its first denoiser call, which at that size could take long."""
    try:
        _Trial(_trial_inputs(options, PROMPT, seed=1, image_side=max(SIDES)), thread)
    except RequestError as error:
        if error.code is Code.INTERNAL:
            name = type(options.pipeline).__name__
            raise StartError(f"model: {name} fails before its first step, also at its default size: {error}") from None


def _changes_denoiser(part: Any) -> bool:
    """Tells a guider that hooks into the denoiser. It may do so only in some steps, which the trials could miss."""
    return isinstance(part, BaseGuidance) and type(part).prepare_models is not BaseGuidance.prepare_models


class _Trial:
    """Runs one small request, and records its denoiser calls."""

    def __init__(self, inputs: CallInputs, thread: CallThread) -> None:
        self.call = inputs.start(thread)
        self.denoiser_calls: list[FlatCall] = []
        self.outputs: list[Any] = []
        self._raise_if_failed()

    def run_denoiser(self) -> None:
        pending = self.call.pending
        if pending is None:
            return
        # The records are copies, since a pipeline may change its tensors in place.
        self.denoiser_calls.append(
            FlatCall(replace(pending, args=_cloned(pending.args), kwargs=_cloned(pending.kwargs)))
        )
        try:
            output = pending.run()
        except Exception as error:
            self.call.fail(error)
        else:
            self.outputs.append(_cloned(output))
            self.call.resume(output)
        self._raise_if_failed()

    def finish(self) -> "_Trial":
        while self.call.pending:
            self.run_denoiser()
        return self

    def _raise_if_failed(self) -> None:
        if isinstance(self.call.state, RequestError):
            raise self.call.state


class _Check:
    def __init__(self, options: Options, thread: CallThread, side: int) -> None:
        self._options = options
        self._thread = thread
        self._name = type(options.pipeline).__name__
        self._side = max(side // options.side_multiple, 2) * options.side_multiple

    def run(self) -> Abilities:
        first = self._inputs(PROMPT, seed=1, steps=3, guidance=3.0)
        second = self._inputs(LONGER_PROMPT, seed=2, steps=2, guidance=5.0, wider=True)
        first_alone = _Trial(first, self._thread).finish()
        if not first_alone.outputs:
            raise StartError(f"model: {self._name} calls no denoiser that we know, so it could not be cancelled")
        second_alone = _Trial(second, self._thread).finish()
        outputs = tree_leaves([first_alone.outputs, second_alone.outputs])
        if not all(output.isfinite().all() for output in outputs if isinstance(output, Tensor)):
            raise ValueError("its denoiser's output is not finite")  # as in float16, at a size that it never saw
        if not self._interleaves([second, first], [second_alone, first_alone]):
            log.warning("%s keeps a request's state in its denoiser, so it runs one request at a time", self._name)
            return Abilities()
        layouts = self._layouts(first_alone)
        log.info("requests to %s %s", self._name, "share denoiser calls" if layouts else "take turns at the denoiser")
        return Abilities(interleaves=True, layouts=layouts, previews=self._previews(first, first_alone))

    def _interleaves(self, requests: list[CallInputs], alone: list[_Trial]) -> bool:
        """Tells whether requests that take turns get the same outputs as alone.

        The first must be the shortest. Its end then shows whether a pipeline removes state that the other one needs.
        """
        try:
            trials = [_Trial(inputs, self._thread) for inputs in requests]
            while any(trial.call.pending for trial in trials):
                for trial in trials:
                    trial.run_denoiser()
        except RequestError:
            return False
        return are_close([trial.outputs for trial in trials], [trial.outputs for trial in alone], SAME_KERNELS_ERROR)

    def _layouts(self, first: _Trial) -> Layouts:
        """Tests joining each kind of denoiser call in `first` with one of another request, at another timestep.

        A prompt of another length also tests the attention masks. But if the pipeline does not pad its prompts, only
        equally long ones can be joined.
        """
        untested = {flat.signature: flat for flat in reversed(first.denoiser_calls)}  # the earliest of each kind
        layouts = {}
        for prompt in (LONGER_PROMPT, EQUALLY_LONG_PROMPT):
            if not untested:
                break
            other = _Trial(self._inputs(prompt, seed=3, steps=2, guidance=5.0), self._thread).finish()
            for flat in reversed(other.denoiser_calls):
                partner = untested.get(flat.signature)
                if partner is None or partner.shapes != flat.shapes:
                    continue
                del untested[flat.signature]
                if layout := find_layout(partner, flat):
                    layouts[flat.signature] = layout
        return layouts

    def _previews(self, inputs: CallInputs, trial: _Trial) -> bool:
        """Tells whether a preview of a finished request's latents equals its result."""
        scheduler = trial.call.pipeline.scheduler
        if predicted_latents(scheduler) is None:
            return False
        previewer = Previewer(inputs, self._thread)
        for flat, output in zip(trial.denoiser_calls, trial.outputs, strict=True):
            previewer.note_output(flat, output)
        _, _, step_output = scheduler.last_step
        latents = tree_leaves(step_output)[0]
        preview = previewer.decode(latents)
        assert isinstance(trial.call.state, Generated)
        if preview is None or not are_close(preview.pixels, trial.call.state.pixels, PREVIEW_ERROR):
            return False
        return inputs.frames is None or previewer.decode(latents, first_frame=True) is not None

    def _inputs(self, prompt: str, seed: int, steps: int, guidance: float, wider: bool = False) -> CallInputs:
        inputs = _trial_inputs(
            self._options,
            prompt,
            seed=seed,
            image_side=self._side,
            height=self._side,
            width=2 * self._side if wider else self._side,
            num_inference_steps=steps,
            guidance_scale=guidance,
        )
        if self._options.takes("use_resolution_binning"):  # PixArt and Sana would generate a full-sized image
            inputs.arguments["use_resolution_binning"] = False
        return inputs


def _trial_inputs(options: Options, prompt: str, seed: int, image_side: int, **values: Any) -> CallInputs:
    """Returns a request with these parameters. A video is short, and an input image is white."""
    values["strength"] = 1.0 if options.takes("strength") else None
    params = VideoParams(num_frames=options.video.stride + 1, **values) if options.video else ImageParams(**values)
    image = _white_image(image_side)
    query = Query(
        params=params,
        seed=seed,
        prompt=prompt,
        images=(image,) if options.takes_images else (),
        mask=image if options.takes("mask_image") else None,
    )
    with collecting_warnings():
        return options.of(query)


def _cloned(tree: Any) -> Any:
    return tree_map_only(Tensor, Tensor.clone, tree)


def _white_image(side: int) -> bytes:
    file = io.BytesIO()
    Image.new("RGB", (side, side), "white").save(file, "png")
    return file.getvalue()
