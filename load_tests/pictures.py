"""Defines the user of the gRPC and HTTP load tests. It sends prompts to the sketch model, and checks the pictures."""

import random
import time
from collections.abc import Callable

import numpy as np
from locust import User, task
from PIL import Image, ImageColor

from omni_client import Client

COLOURS = ("red", "green", "blue", "yellow", "purple", "black")
CENTRES = {"left": (15, 34), "right": (49, 34), "top": (32, 17), "bottom": (32, 51), "center": (32, 34)}
SHAPES = ("square", "circle", "triangle")
CORNER = (1, 1)
MAX_COLOUR_ERROR = 60  # of 255
STEPS = 8


class PictureUser(User):
    abstract = True

    def on_start(self) -> None:
        self.omni = Client(self.host, timeout=60, retry=False)

    def on_stop(self) -> None:
        self.omni.close()

    @task
    def whole(self) -> None:
        self._ask("image", lambda prompt: self.omni.image(prompt, num_inference_steps=STEPS).images[0])

    @task
    def streamed(self) -> None:
        self._ask("image_stream", self._stream)

    def _stream(self, prompt: str) -> Image.Image:
        *events, last = self.omni.stream("image", prompt, num_inference_steps=STEPS)
        steps = [event.progress.step for event in events]
        if steps != list(range(1, STEPS)):
            raise ValueError(f"the progress was {steps}")
        return last.images[0]

    def _ask(self, model: str, generate: Callable[[str], Image.Image]) -> None:
        colour = random.choice(COLOURS)
        position = random.choice(list(CENTRES))
        started = time.perf_counter()
        failure = None
        try:
            picture = generate(f"a {colour} {random.choice(SHAPES)} at the {position}")
            for point, expected in ((CENTRES[position], colour), (CORNER, "white")):
                difference = np.subtract(picture.getpixel(point), ImageColor.getrgb(expected))
                if np.abs(difference).max() > MAX_COLOUR_ERROR:
                    raise ValueError(f"the picture is not {expected} at {point}")
        except Exception as error:
            failure = error
        self.environment.events.request.fire(
            request_type=self.host.partition(":")[0],
            name=model,
            response_time=(time.perf_counter() - started) * 1000,
            response_length=0,
            exception=failure,
        )
