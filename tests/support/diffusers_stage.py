"""Runs a stage of the diffusers backend in this process, and watches its denoiser."""

import base64
import io
import json

from tests.families import dit, whole
from tests.support.server import eventually

SMALL = {"height": 32, "width": 48, "num_inference_steps": 3}
SMALL_VIDEO = {"height": 32, "width": 64, "num_inference_steps": 3, "num_frames": 9}


class Running:
    def __init__(self, folder, pipeline):
        self.folder = folder
        self.pipeline = pipeline
        self.stage = pipeline.stages["diffusion"]
        self.runner = self.stage.parts.worker.runner
        self.parts = self.runner._pipeline.components
        self.model = self.parts.get("unet") or self.parts["transformer"]
        self.is_video = next(iter(self.runner._options.values())).video is not None
        self.small = SMALL_VIDEO if self.is_video else SMALL

    def submit(self, prompt, seed=0, images=(), **options):
        lossless = {"output_format": "apng"} if self.is_video else {}
        return self.pipeline.submit(prompt, list(map(encoded, images)), seed=seed, **self.small | lossless | options)

    def together(self, *requests):
        """All are in the queue before any is admitted."""
        scheduler = self.stage.engine.core.scheduler
        plan = scheduler.plan
        scheduler.plan = lambda now, admit: plan(now, admit=False)
        asked = [self.submit(prompt, **options) for prompt, options in requests]
        self.wait_for_requests(sum(options.get("n", 1) for _, options in requests))
        del scheduler.plan
        return asked

    def wait_for_requests(self, count):
        """Waits until the stage has prepared so many."""
        requests = self.stage.engine.core.scheduler.requests
        eventually(lambda: sum(each.task is not None for each in list(requests.values())) == count)

    def expected(self, prompt, seed=0, **options):
        return whole.expected(self.folder, prompt, seed, **self.small | options)

    def expected_frames(self, prompt, seed=0, **options):
        return whole.expected_frames(self.folder, prompt, seed, **self.small | options)

    def check(self, responses, prompt, **options):
        assert dit.largest_error(dit.drawn(responses), self.expected_frames(prompt, **options)) <= 2


def progress(responses):
    found = [json.loads(response["progress"][0]) for response in responses if "progress" in response]
    return [(each["step"], each["steps"]) for each in found]


def encoded(image):
    image.save(file := io.BytesIO(), "png")
    return base64.b64encode(file.getvalue())
