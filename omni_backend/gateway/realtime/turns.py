"""A realtime session's buffer of input audio, and where the speech in it starts and stops. Pure."""

from collections.abc import Callable, Iterator
from typing import Literal

import numpy as np
import soxr
from numpy.typing import NDArray
from pydantic import Field

from omni_backend.gateway.errors import bad
from omni_backend.gateway.fields import Json, Strict, idle
from omni_backend.media import voice_activity
from omni_backend.media.audio_encoder import RATE

BYTES_PER_MS = 2 * RATE // 1000
FRAME = voice_activity.FRAME_MS * BYTES_PER_MS
MAX_BYTES = 120_000 * BYTES_PER_MS
ONSET_FRAMES = 3  # a click is shorter
HYSTERESIS = 0.7  # of the threshold, above which speech that has begun goes on
PATIENCE_MS = {"low": 1600, "medium": 800, "auto": 800, "high": 400}  # for each eagerness


class Detection(Strict):
    """No model here judges whether a sentence is whole, so `semantic_vad` only waits longer."""

    type: Literal["server_vad", "semantic_vad"] = "server_vad"
    threshold: float = Field(default=0.5, ge=0, le=1)
    prefix_padding_ms: int = Field(default=300, ge=0, le=10_000)
    silence_duration_ms: int = Field(default=500, ge=20, le=10_000)
    eagerness: Literal["low", "medium", "high", "auto"] = "auto"
    create_response: bool = True
    interrupt_response: bool = True

    UNUSED = {"idle_timeout_ms": idle("silence starts no response")}

    @property
    def pause_ms(self) -> int:
        return self.silence_duration_ms if self.type == "server_vad" else PATIENCE_MS[self.eagerness]

    def shown(self) -> Json:
        timed = {"threshold", "prefix_padding_ms", "silence_duration_ms"}
        return self.model_dump(exclude={"eagerness"} if self.type == "server_vad" else timed)


class Listening:
    def __init__(self, judge: Callable[[NDArray[np.float32]], float]) -> None:
        """`judge` gives the probability that a frame is speech."""
        self._judge = judge
        self._buffer = bytearray()
        self._dropped = 0  # bytes of the session before the buffer's first
        self._judged = 0  # bytes of the buffer
        self._run = 0  # frames in a row that disagree with `speaking`
        self.speaking = False

    def append(self, audio: bytes, detection: Detection | None) -> Iterator[tuple[int, bytes | None]]:
        """Yields the time in ms at which speech starts, with None, and that at which it stops, with the speech."""
        if len(self._buffer) + len(audio) > MAX_BYTES:
            raise bad(
                "audio", f"the buffer would hold more than {MAX_BYTES // BYTES_PER_MS // 1000} s; commit or clear it"
            )
        self._buffer += audio
        while detection and self._judged + FRAME <= len(self._buffer):
            frame = np.frombuffer(self._buffer[self._judged : self._judged + FRAME], "<i2") / np.float32(32768)
            self._judged += FRAME
            needed = detection.threshold * (HYSTERESIS if self.speaking else 1)
            voiced = self._judge(soxr.resample(frame, RATE, voice_activity.RATE, "LQ")) > needed
            self._run = self._run + 1 if voiced != self.speaking else 0
            if not self.speaking:
                self._take(max(self._judged - self._run * FRAME - detection.prefix_padding_ms * BYTES_PER_MS, 0))
                if self._run >= ONSET_FRAMES:
                    self.speaking, self._run = True, 0
                    yield self._dropped // BYTES_PER_MS, None
            elif self._run * FRAME >= detection.pause_ms * BYTES_PER_MS:
                self.speaking, self._run, speech = False, 0, self._take(self._judged)
                yield self._dropped // BYTES_PER_MS, speech

    def take_all(self) -> bytes:
        self.speaking, self._run = False, 0
        return self._take(len(self._buffer))

    def _take(self, size: int) -> bytes:
        taken = bytes(self._buffer[:size])
        del self._buffer[:size]
        self._dropped, self._judged = self._dropped + size, max(self._judged - size, 0)
        return taken
