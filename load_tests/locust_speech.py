"""locust -f load_tests/locust_speech.py --headless --users 4 --run-time 1m

Each user listens to streamed answers. The time is that to the first sound, and a gap in playback is reported apart.
"""

import random
import time

from grpc.experimental.gevent import init_gevent
from locust import User, task

from omni_client import Client

init_gevent()  # else one user's call would block all the others

QUESTIONS = ("What is the capital of France?", "Why is the sky blue?", "How is bread made?", "What do bees eat?")


class Listener(User):
    host = "grpc://127.0.0.1:8001"

    def on_start(self) -> None:
        self.omni = Client(self.host, timeout=60, retry=False)

    def on_stop(self) -> None:
        self.omni.close()

    @task
    def listen(self) -> None:
        started = time.perf_counter()
        plays_until = None  # when a player would run out of audio
        try:
            for event in self.omni.stream("speech", random.choice(QUESTIONS), min_tokens=8, max_tokens=48):
                if not event.audio_files:
                    continue
                now = time.perf_counter()
                if plays_until is None:
                    self._report("first sound", now - started)
                    plays_until = now
                elif now > plays_until:
                    self._report("gap", now - plays_until)
                    plays_until = now
                plays_until += len(event.samples) / event.sample_rate
            if plays_until is None:
                raise ValueError("the answer had no sound")
        except Exception as error:
            self._report("first sound", time.perf_counter() - started, error)
        else:
            time.sleep(max(plays_until - time.perf_counter(), 0))

    def _report(self, name: str, seconds: float, failure: Exception | None = None) -> None:
        self.environment.events.request.fire(
            request_type="grpc", name=name, response_time=seconds * 1000, response_length=0, exception=failure
        )
