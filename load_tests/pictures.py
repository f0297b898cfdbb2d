"""The load that both locust files send: prompts for the sketch model, whose pictures are checked."""

import random
import time
from collections.abc import Callable

import numpy as np
from locust import User, task
from PIL import Image, ImageColor

from omni_client import Client

COLOURS = ("red", "green", "blue", "yellow", "purple", "black")
CENTRES = {"left": (15, 34), "right": (49, 34), "top": (32, 17), "bottom": (32, 51), "center": (32, 34)}
STEPS = 8


class PictureUser(User):
    abstract = True

    def on_start(self) -> None:
        self.omni = Client(self.host, timeout=60)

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
        if (steps := [event.progress.step for event in events]) != list(range(1, STEPS)):
            raise ValueError(f"the progress was {steps}")
        return last.images[0]

    def _ask(self, model: str, draw: Callable[[str], Image.Image]) -> None:
        colour, place = random.choice(COLOURS), random.choice(list(CENTRES))
        started, failure = time.perf_counter(), None
        try:
            picture = draw(f"a {colour} {random.choice(('square', 'circle', 'triangle'))} at the {place}")
            for point, expected in ((CENTRES[place], colour), ((1, 1), "white")):
                if np.abs(np.subtract(picture.getpixel(point), ImageColor.getrgb(expected))).max() > 60:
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
