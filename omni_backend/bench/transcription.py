"""Compares the speed and the word error rate of Whisper in the real server with faster-whisper's."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

from transformers import AutoTokenizer

from omni_backend.bench.contest import OURS, Disagreement, Figure, Runner, contest
from omni_backend.bench.faster_whisper import FasterWhisper, faster_whisper
from omni_backend.bench.options import Options
from omni_backend.bench.sentences import SENTENCES
from omni_backend.bench.serving import from_clients, serving
from omni_backend.bench.spoken_sentences import CLIP_SECONDS, Recording, clips, hard_sentences, long_recording
from omni_backend.errors import StartError
from omni_backend.loading.checkpoint import Checkpoint
from omni_client import Client

MODEL = "openai/whisper-small"
PEER = "faster-whisper"
LONG_SECONDS = 600
# These are the sizes with --small.
SMALL_LONG_SECONDS = 35
SMALL_SENTENCES = 4
MAX_CLEAR_ERROR_RATE = 0.2  # with more errors in clear speech, some of it was probably skipped

Transcribe = Callable[[Sequence[bytes]], list[str]]
PeerMethod = Callable[[FasterWhisper, Sequence[bytes]], list[str]]


@dataclass(frozen=True)
class _Errors:
    wrong: int  # the words that were substituted, deleted or inserted
    words: int

    @property
    def rate(self) -> float:
        return self.wrong / self.words

    def __str__(self) -> str:
        return f"{self.rate:.2%} ({self.wrong} of {self.words} words)"


@dataclass(frozen=True)
class _Suite:
    client: Client
    peer: FasterWhisper | None
    normalize: Callable[[str], str]  # Whisper's normalizer of English
    options: Options

    def single(self) -> Figure:
        return self._contest(
            f"one clip of {CLIP_SECONDS} s", clips(1), FasterWhisper.on_all_threads, self.options.rounds
        )

    def together(self) -> Figure:
        count = self.options.clients
        work = f"{count} clips of {CLIP_SECONDS} s together"
        return self._contest(work, clips(count), FasterWhisper.on_workers, self.options.rounds)

    def long(self) -> Figure:
        recording = long_recording(SMALL_LONG_SECONDS if self.options.small else LONG_SECONDS)
        work = f"{recording.seconds:.0f} s of speech, in one round"
        return self._contest(work, [recording], FasterWhisper.in_batched_pipeline, rounds=1)

    def errors(self) -> Figure:
        recordings = hard_sentences(SMALL_SENTENCES if self.options.small else len(SENTENCES))
        files = [recording.file() for recording in recordings]
        ours = self._count_errors(recordings, self._transcribe(files))
        rates: dict[str, float | None] = {OURS: 100 * (1 - ours.rate), PEER: None}
        remark = f"word error rate {ours}"
        if self.peer:
            theirs = self._count_errors(recordings, self.peer.on_workers(files))
            rates[PEER] = 100 * (1 - theirs.rate)
            remark += f", and theirs {theirs}"
        work = f"{len(recordings)} sentences: clear, noisy, fast, or noisy and fast"
        return Figure("transcription", work, "% right", rates=rates, remarks={PEER: remark})

    def _transcribe(self, files: Sequence[bytes]) -> list[str]:
        def send(file: bytes) -> str:
            salt = str(time.time())  # so that nothing is cached
            result = self.client.speech(audio=file, transcribe=True, language="en", cache_salt=salt)
            return result.transcript or ""

        return from_clients(self.options.clients, send, files)

    def _contest(self, work: str, recordings: list[Recording], peer_method: PeerMethod, rounds: int) -> Figure:
        files = [recording.file() for recording in recordings]
        # As many as in a timed round, since the first use of each window's memory causes page faults.
        warm_up_files = [recording.file() for recording in clips(len(files))]

        def runner(transcribe: Transcribe) -> Runner:
            return lambda number: transcribe(files if number else warm_up_files)

        runners = {OURS: runner(self._transcribe), PEER: runner(partial(peer_method, self.peer)) if self.peer else None}
        return contest("transcription", work, "s", 1, runners, partial(self._compare, recordings), rounds)

    def _compare(self, recordings: list[Recording], ours: list[Any], theirs: list[Any]) -> str:
        our_errors = self._count_errors(recordings, ours[-1])
        their_errors = self._count_errors(recordings, theirs[-1])
        remark = f"word error rate {our_errors}, and theirs {their_errors}"
        if max(our_errors.rate, their_errors.rate) > MAX_CLEAR_ERROR_RATE:
            raise Disagreement(f"a transcript of clear speech is wrong: {remark}")
        return remark

    def _count_errors(self, recordings: list[Recording], transcripts: list[str]) -> _Errors:
        import jiwer

        spoken = [self.normalize(recording.text) for recording in recordings]
        counts = jiwer.process_words(spoken, [self.normalize(text) for text in transcripts])
        wrong = counts.substitutions + counts.deletions + counts.insertions
        return _Errors(wrong, words=counts.hits + counts.substitutions + counts.deletions)


def run(options: Options) -> Iterator[Figure]:
    if find_spec("jiwer") is None:
        raise StartError("the transcription suite needs jiwer; install omni-backend[bench]")
    folder = Checkpoint.locate(options.model or MODEL).folder
    tokenizer = AutoTokenizer.from_pretrained(folder)
    at_defaults = replace(options, dtype="auto")
    with faster_whisper(folder) as peer, serving("speech", folder, at_defaults) as ours:
        suite = _Suite(ours.client, peer, tokenizer.normalize, options)
        parts = {"single": suite.single, "together": suite.together, "long": suite.long, "errors": suite.errors}
        for part in options.parts:
            yield parts[part]()
