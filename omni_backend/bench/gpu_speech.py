"""Measures speech for the gpu suite. No peer runs beside it."""

import statistics
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from omni_backend.bench import published
from omni_backend.bench.contest import Disagreement, Figure, Timed
from omni_backend.bench.gpu_text import SETTINGS
from omni_backend.bench.options import Options
from omni_backend.bench.profiling import ProfiledServer, profiled_server
from omni_backend.bench.published_tts import qwen3_tts
from omni_backend.bench.serving import from_clients
from omni_backend.bench.work import counted, prompts
from omni_client import Client

WORDS = 20
TTS_CALLERS = (64, 128, 256)  # the first is the default `max_num_seqs`


class Heard(NamedTuple):
    first_audio_seconds: float
    audio_seconds: float


def _listen(client: Client, parameters: dict[str, Any], prompt: str) -> Heard:
    started = time.perf_counter()
    first_audio_seconds = None
    audio_seconds = 0.0
    for event in client.stream("speech", prompt, **parameters):
        if event.sample_rate:
            first_audio_seconds = first_audio_seconds or time.perf_counter() - started
            audio_seconds += len(event.samples) / event.sample_rate
    if first_audio_seconds is None:
        raise Disagreement("an answer had no audio")
    return Heard(first_audio_seconds, audio_seconds)


def _call_together(callers: int, parameters: dict[str, Any], client: Client, number: int) -> list[Heard]:
    texts = prompts(number + 1, [WORDS] * callers)
    return from_clients(callers, partial(_listen, client, parameters), texts)


def _first_audio(server: ProfiledServer, name: str, callers: int, parameters: dict[str, Any]) -> Figure:
    def timed(client: Client, number: int) -> Timed:
        heard = _call_together(callers, parameters, client, number)
        return Timed(statistics.mean(each.first_audio_seconds for each in heard))

    work = f"{name}, {counted(callers, 'caller')}, the mean time to the first audio"
    return server.contest(work, unit="ms", amount=1, ours=timed)


def voice(folder: Path, options: Options) -> Iterator[Figure]:
    parameters = {"max_tokens": 32, "ignore_eos": True, "max_audio_tokens": 8 if options.small else 50}
    with profiled_server("speech", published.qwen3_omni(folder, options.small), options, *SETTINGS) as server:
        for callers in (1, 2 if options.small else 32):
            yield _first_audio(server, "Qwen3-Omni", callers, parameters)


def tts(folder: Path, options: Options) -> Iterator[Figure]:
    name = "Qwen3-TTS 1.7B"
    caller_counts = (2,) if options.small else TTS_CALLERS
    parameters = {"verbatim": True, "max_audio_tokens": 8 if options.small else 100}

    def seconds_per_audio_second(callers: int, client: Client, number: int) -> Timed:
        """Counts the audio that arrives, since dummy weights may end one early."""
        started = time.perf_counter()
        heard = _call_together(callers, parameters, client, number)
        return Timed((time.perf_counter() - started) / sum(each.audio_seconds for each in heard))

    settings = (*SETTINGS, f"max_num_seqs={max(caller_counts)}")
    with profiled_server("speech", qwen3_tts(folder, options.small), options, *settings) as server:
        yield _first_audio(server, name, 1, parameters)
        for callers in caller_counts:
            work = f"{name}, {counted(callers, 'caller')}, {parameters['max_audio_tokens']} frames each"
            yield server.contest(work, unit="audio s/s", amount=1, ours=partial(seconds_per_audio_second, callers))


PARTS = {"voice": voice, "tts": tts}
