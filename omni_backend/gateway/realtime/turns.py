"""Buffers a realtime session's input audio, and detects where speech starts and stops in it. It does no I/O."""

from collections.abc import Callable, Iterator
from typing import Literal

import numpy as np
import soxr
from numpy.typing import NDArray
from pydantic import Field

from omni_backend.gateway.errors import bad
from omni_backend.gateway.fields import Json, StrictModel, no_effect
from omni_backend.media import voice_activity
from omni_backend.media.audio_encoder import RATE
from omni_backend.media.quiet_point import quietest_point

BYTES_PER_MS = 2 * RATE // 1000
FRAME_BYTES = voice_activity.FRAME_MS * BYTES_PER_MS
MAX_SECONDS = 120
MAX_BYTES = MAX_SECONDS * 1000 * BYTES_PER_MS
ONSET_FRAMES = 3  # speech starts after this many voiced frames, so that a click does not count
HYSTERESIS = 0.7  # once speech has started, it goes on while its probability is above this share of the threshold
PAUSE_MS_BY_EAGERNESS = {"low": 1600, "medium": 800, "auto": 800, "high": 400}


class TurnDetection(StrictModel):
    """Holds the `turn_detection` settings.

    No model here judges whether a sentence is complete, so `semantic_vad` only waits for a longer pause.
    """

    type: Literal["server_vad", "semantic_vad"] = "server_vad"
    threshold: float = Field(default=0.5, ge=0, le=1)
    prefix_padding_ms: int = Field(default=300, ge=0, le=10_000)
    silence_duration_ms: int = Field(default=500, ge=20, le=10_000)
    eagerness: Literal["low", "medium", "high", "auto"] = "auto"
    create_response: bool = True
    interrupt_response: bool = True

    UNUSED = {"idle_timeout_ms": no_effect("silence starts no response")}

    @property
    def pause_ms(self) -> int:
        """Returns the length of the silence that ends a turn."""
        if self.type == "server_vad":
            return self.silence_duration_ms
        return PAUSE_MS_BY_EAGERNESS[self.eagerness]

    def to_json(self) -> Json:
        """Returns the fields that OpenAI's API has for this type of detection."""
        if self.type == "server_vad":
            return self.model_dump(exclude={"eagerness"})
        return self.model_dump(exclude={"threshold", "prefix_padding_ms", "silence_duration_ms"})


class InputAudioBuffer:
    """Holds the 16-bit PCM audio that has not been committed yet, and runs voice activity detection on it."""

    def __init__(self, speech_probability: Callable[[NDArray[np.float32]], float]) -> None:
        self._speech_probability = speech_probability
        self._buffer = bytearray()
        self._removed_bytes = 0  # the session's audio before the buffer's start
        self._scanned_bytes = 0  # the part of the buffer that the detector has seen
        self._contrary_frames = 0  # consecutive frames that disagree with `speaking`
        self.speaking = False

    def append(self, audio: bytes, detection: TurnDetection | None) -> Iterator[tuple[int, bytes | None]]:
        """Adds audio. Yields (time, None) where speech starts, and (time, the speech) where it stops, in ms."""
        if len(self._buffer) + len(audio) > MAX_BYTES:
            raise bad("audio", f"the buffer would hold more than {MAX_SECONDS} s; commit or clear it")
        self._buffer += audio
        if detection is None:
            return
        while self._scanned_bytes + FRAME_BYTES <= len(self._buffer):
            self._scan_frame(detection.threshold)
            contrary_bytes = self._contrary_frames * FRAME_BYTES
            if not self.speaking:
                # Only the padding is kept of the silence before what may be the start of speech.
                padding_bytes = detection.prefix_padding_ms * BYTES_PER_MS
                self._take(max(self._scanned_bytes - contrary_bytes - padding_bytes, 0))
                if self._contrary_frames >= ONSET_FRAMES:
                    self._set_speaking(True)
                    yield self._removed_bytes // BYTES_PER_MS, None
            elif contrary_bytes >= detection.pause_ms * BYTES_PER_MS:
                self._set_speaking(False)
                speech = self._take(self._scanned_bytes)
                yield self._removed_bytes // BYTES_PER_MS, speech

    def take_all(self) -> bytes:
        self._set_speaking(False)
        return self._take(len(self._buffer))

    @property
    def milliseconds(self) -> int:
        return len(self._buffer) // BYTES_PER_MS

    def take_to_quietest(self) -> bytes:
        """Removes the audio before the quietest moment of the last seconds. At least 100 ms stay in the buffer."""
        whole_samples = len(self._buffer) // 2  # An append may end inside a sample.
        samples = np.frombuffer(bytes(self._buffer), "<i2", count=whole_samples)
        return self._take(2 * quietest_point(samples, RATE))

    def _scan_frame(self, threshold: float) -> None:
        """Runs the detector on the next frame, and counts the frame if it disagrees with `speaking`."""
        pcm = self._buffer[self._scanned_bytes : self._scanned_bytes + FRAME_BYTES]
        self._scanned_bytes += FRAME_BYTES
        samples = np.frombuffer(pcm, "<i2") / np.float32(32768)
        samples = soxr.resample(samples, RATE, voice_activity.RATE, "LQ")
        if self.speaking:
            threshold *= HYSTERESIS
        is_voiced = self._speech_probability(samples) > threshold
        if is_voiced == self.speaking:
            self._contrary_frames = 0
        else:
            self._contrary_frames += 1

    def _set_speaking(self, speaking: bool) -> None:
        self.speaking = speaking
        self._contrary_frames = 0

    def _take(self, size: int) -> bytes:
        """Removes and returns the buffer's first `size` bytes."""
        taken = bytes(self._buffer[:size])
        del self._buffer[:size]
        self._removed_bytes += size
        self._scanned_bytes = max(self._scanned_bytes - size, 0)
        return taken
