"""Defines what the clients return and raise."""

import io
import wave
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image


class OmniError(Exception):
    """Reports a request that failed.

    `code` is INVALID_ARG, UNAVAILABLE, CANCELLED, NOT_FOUND, UNAUTHENTICATED or INTERNAL. It is None for an error of
    Triton's own inside an HTTP stream, where Triton gives no code.

    An error also has the `field` that was refused, a `reason` such as `queue_full`, and for a prompt that is too long
    the `max_model_len`. Each is None where it does not apply.
    """

    def __init__(
        self,
        message: str,
        code: str | None = None,
        *,
        field: str | None = None,
        reason: str | None = None,
        max_model_len: int | None = None,
    ) -> None:
        super().__init__(message)
        self.code = code
        self.field = field
        self.reason = reason
        self.max_model_len = max_model_len


@dataclass(frozen=True)
class Progress:
    """Reports one denoising step, with a preview image if the request asked for previews."""

    stage: str
    step: int
    steps: int
    index: int = 0  # which of the request's `n` outputs this is about
    preview: Image.Image | None = None
    preview_file: bytes | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Result:
    """Holds a whole response, or one event of a stream. Its lists have an element for each of the `n` outputs."""

    texts: list[str] = field(default_factory=list)
    image_files: list[bytes] = field(default_factory=list, repr=False)
    finish_reasons: list[str | None] = field(default_factory=list)
    logprobs: list[Any] = field(default_factory=list)
    num_input_tokens: int | None = None
    num_output_tokens: list[int] = field(default_factory=list)
    progress: Progress | None = None
    stats: dict[str, Any] | None = None  # only a request's last response has them
    audio_files: list[bytes] = field(default_factory=list, repr=False)  # WAV files
    transcript: str | None = None  # the whole transcript, in one event of a stream
    reasonings: list[str] = field(default_factory=list)  # empty if no output has reasoning
    tool_calls: list[list[dict[str, Any]]] = field(default_factory=list)  # empty if no output has a call
    prompt_logprobs: list[Any] | None = None
    video_files: list[bytes] = field(default_factory=list, repr=False)
    # These two have an element for each of the request's texts.
    embeddings: NDArray[np.float32] = field(default_factory=lambda: np.zeros(0, np.float32), repr=False, compare=False)
    scores: list[float] = field(default_factory=list)
    # The further outputs that the pipeline's file names.
    output_lists: dict[str, list[Any]] = field(default_factory=dict, repr=False, compare=False)
    transcript_delta: str = ""  # the transcript's new text, in a stream that sets `transcribe`
    error: OmniError | None = field(default=None, repr=False)  # only `map` gives a result that has one

    @property
    def text(self) -> str:
        return self.texts[0] if self.texts else ""

    @property
    def outputs(self) -> dict[str, Any]:
        """Returns the further outputs by name. Each is one value if the request's `n` is 1, and else a list."""
        return {name: values[0] if len(values) == 1 else values for name, values in self.output_lists.items()}

    @cached_property
    def images(self) -> list[Image.Image]:
        return [Image.open(io.BytesIO(file)) for file in self.image_files]

    @cached_property
    def samples(self) -> NDArray[np.int16]:
        """Returns the samples of the first audio file, or an empty array if there is no audio."""
        if not self.audio_files:
            return np.zeros(0, np.int16)
        with wave.open(io.BytesIO(self.audio_files[0])) as file:
            return np.frombuffer(file.readframes(file.getnframes()), "<i2")

    @cached_property
    def sample_rate(self) -> int | None:
        if not self.audio_files:
            return None
        with wave.open(io.BytesIO(self.audio_files[0])) as file:
            return file.getframerate()


_OUTPUT_ATTRIBUTES = {name for name in dir(Result()) if not name.startswith("_")} - {"error"}


class FailedResult(Result):
    """Stands for a failed request among the results of `map`. Reading anything but its `error` raises that error."""

    def __getattribute__(self, name: str) -> Any:
        if name in _OUTPUT_ATTRIBUTES:
            raise super().__getattribute__("error")
        return super().__getattribute__(name)

    def __repr__(self) -> str:
        return f"FailedResult({self.error!r})"
