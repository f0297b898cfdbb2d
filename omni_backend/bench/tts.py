"""Compares Qwen3-TTS through the real server with `qwen-tts`, at the 0.6B model's size and with random weights.

Each of our callers streams its own audio, and `qwen-tts` gets all texts as one batch. Both sample with the model's
defaults, and generate the same number of frames.
"""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from omni_backend.bench.contest import OURS, Disagreement, Figure, Runner, Timed, contest
from omni_backend.bench.options import Options
from omni_backend.bench.published_tts import FRAME_SAMPLES, SAMPLE_RATE, qwen3_tts
from omni_backend.bench.qwen_tts_reference import StockQwenTTS
from omni_backend.bench.serving import from_clients, serving
from omni_backend.bench.work import counted, prompts
from omni_client import Client

PEER_DTYPES = ("bfloat16", "float32")
SPEAKER = "serena"
FRAMES_PER_WORD = 5  # about as in ordinary speech
WARM_UP_FRAMES = 2


def _round(options: Options, number: int) -> tuple[list[str], int]:
    """Returns a round's texts, and the frames of each."""
    words = max(options.tokens // FRAMES_PER_WORD, 1)
    return prompts(number + 1, [words] * options.clients), options.tokens if number else WARM_UP_FRAMES


def _ours(client: Client, options: Options, number: int) -> list[Any]:
    texts, frames = _round(options, number)

    def listen(text: str) -> Any:
        # With its own salt, a request finds nothing in the prefix cache.
        events = client.stream("speech", text, verbatim=True, voice=SPEAKER, max_audio_tokens=frames, cache_salt=text)
        return np.concatenate([event.samples for event in events if event.sample_rate])

    return from_clients(options.clients, listen, texts)


def _theirs(stock: StockQwenTTS, folder: Path, options: Options, number: int) -> Timed:
    texts, frames = _round(options, number)
    # `qwen-tts` completes a frame only in the step after the one that samples its first code.
    spoken = stock.call("speak", folder, text=texts, speaker=SPEAKER, max_new_tokens=frames + 1)
    return Timed(spoken["seconds"], spoken["samples"])


def _compare(frames: int, ours: list[list[Any]], theirs: list[list[Any]]) -> str:
    lengths = {len(samples) for audios in (*ours, *theirs) for samples in audios}
    if lengths != {frames * FRAME_SAMPLES}:
        raise Disagreement(f"each audio should have {frames * FRAME_SAMPLES} samples, and they have {sorted(lengths)}")
    return f"{frames} frames in each audio"


def run(options: Options) -> Iterator[Figure]:
    with ExitStack() as stack:
        if options.model:
            folder = Path(options.model)
        else:
            folder = qwen3_tts(Path(stack.enter_context(tempfile.TemporaryDirectory())), options.small, size="0b6")
            with StockQwenTTS() as writer:
                writer.call("save_random_weights", folder, dtype="bfloat16", ends=False)
        server = stack.enter_context(serving("speech", folder, options))
        runners: dict[str, Runner] = {OURS: partial(_ours, server.client, options)}
        for dtype in PEER_DTYPES:
            if dtype not in options.skip:
                stock = stack.enter_context(StockQwenTTS())
                stock.call("load", folder, dtype, options.device)
                runners[f"qwen-tts, {dtype}"] = partial(_theirs, stock, folder, options)
        yield contest(
            suite="tts",
            work=f"Qwen3-TTS, {counted(options.clients, 'caller')}, {options.tokens} frames each",
            unit="audio s/s",
            amount=options.clients * options.tokens * FRAME_SAMPLES / SAMPLE_RATE,
            runners=runners,
            compare=partial(_compare, options.tokens),
            rounds=options.rounds,
        )
