"""Runs faster-whisper as a peer, at its quickest settings. It is called directly, with no server in the way."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from omni_backend.bench.serving import from_clients
from omni_backend.media.audio import MAX_TRANSCRIBED_SECONDS, Samples, blocks_of
from omni_backend.media.voice_activity import RATE
from omni_backend.ops.device import cores

COMPUTE_TYPE = "int8"  # the other one that it has for a CPU is float32, which is slower
# Its defaults are five beams and timestamps. Like us, it is told the language, which saves it a pass of the encoder.
QUICKEST = {"language": "en", "beam_size": 1, "without_timestamps": True, "condition_on_previous_text": False}


class FasterWhisper:
    """Transcribes files in the quickest way for each kind of work."""

    def __init__(self, folder: str) -> None:
        from faster_whisper import WhisperModel

        self._cores = cores()
        torch_threads = torch.get_num_threads()
        load = partial(WhisperModel, folder, "cpu", compute_type=COMPUTE_TYPE)
        self._threads = load(cpu_threads=self._cores)
        self._workers = load(cpu_threads=1, num_workers=self._cores)
        torch.set_num_threads(torch_threads)  # CTranslate2 has changed it through OpenMP, and `cores` depends on it

    def on_all_threads(self, files: Sequence[bytes]) -> list[str]:
        """Transcribes one file after another."""
        return [_transcribe(self._threads, file) for file in files]

    def on_workers(self, files: Sequence[bytes]) -> list[str]:
        """Transcribes one file on each core at a time. That is quicker than a batch of files on each core."""
        return from_clients(self._cores, lambda file: _transcribe(self._workers, file), files)

    def in_batched_pipeline(self, files: Sequence[bytes]) -> list[str]:
        """Cuts each long file into windows, and transcribes those in batches."""
        from faster_whisper import BatchedInferencePipeline

        return [_transcribe(BatchedInferencePipeline(self._threads), file) for file in files]


def _decode(file: bytes) -> Samples:
    """Decodes a file with our code, since faster-whisper's own fails with PyAV 19."""
    return np.concatenate(list(blocks_of([file], RATE, MAX_TRANSCRIBED_SECONDS)))


def _transcribe(model: Any, file: bytes) -> str:
    segments, _ = model.transcribe(_decode(file), **QUICKEST)
    return "".join(segment.text for segment in segments)


@contextmanager
def faster_whisper(checkpoint: Path) -> Iterator[FasterWhisper | None]:
    """Converts one of transformers' checkpoints, and yields the peer. Yields None if it is not installed."""
    if find_spec("faster_whisper") is None:
        yield None
        return
    from ctranslate2.converters import TransformersConverter

    with tempfile.TemporaryDirectory() as folder:
        converter = TransformersConverter(str(checkpoint), copy_files=["tokenizer.json", "preprocessor_config.json"])
        converter.convert(folder, quantization=COMPUTE_TYPE, force=True)
        yield FasterWhisper(folder)
