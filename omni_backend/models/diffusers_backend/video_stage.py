"""Loads the diffusers backend as the stage of a video pipeline."""

from functools import partial

from omni_backend.models.diffusers_backend import runner

load = partial(runner.load, video=True)
