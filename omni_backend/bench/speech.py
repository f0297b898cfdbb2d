"""Measures how soon audio starts, and how many callers can play their audio without a gap."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from omni_backend.bench.contest import OURS, Disagreement, Figure, Timed, contest
from omni_backend.bench.options import Options
from omni_backend.bench.serving import PEER, from_clients, serving, serving_peer
from omni_backend.config.settings import DEFAULT_MODEL
from omni_client import Client

TOKENS = 100
TOPICS = ("the sea", "bread", "the moon", "trains", "bees", "winter", "music", "rivers", "chess", "coffee", "maps")


@dataclass(frozen=True)
class Playback:
    first_audio_seconds: float
    gap_seconds: float  # the silence that a listener hears, if playback starts with the first audio
    samples: Any


def _request(number: int) -> dict[str, Any]:
    return {
        "prompt": f"Tell me about {TOPICS[number % len(TOPICS)]}.",
        "temperature": 0,
        "min_tokens": TOKENS,
        "max_tokens": TOKENS,
        "cache_salt": str(time.time()),  # so that no prompt is cached
    }


def listen(client: Client, number: int) -> Playback:
    """Streams one answer, and works out when its playback would start and how long it would stall."""
    started = time.perf_counter()
    first_audio = 0.0
    gaps = 0.0
    plays_until = 0.0
    chunks: list[Any] = []
    for event in client.stream("speech", **_request(number)):
        if not event.sample_rate:
            continue
        now = time.perf_counter() - started
        if chunks:
            gaps += max(now - plays_until, 0)
        else:
            first_audio = now
        plays_until = max(plays_until, now) + len(event.samples) / event.sample_rate
        chunks.append(event.samples)
    if not chunks:
        raise Disagreement("an answer had no audio")
    return Playback(first_audio, gaps, np.concatenate(chunks))


def _first_audio(client: Client, rounds: int) -> Figure:
    def streamed(number: int) -> Timed:
        playback = listen(client, number)
        return Timed(playback.first_audio_seconds, playback)

    def unstreamed(number: int) -> Any:
        return client.speech(**_request(number)).samples

    def compare(ours: list[Playback], theirs: list[Any]) -> str:
        for playback, samples in zip(ours, theirs, strict=True):
            if not np.array_equal(playback.samples, samples):
                raise Disagreement("the streamed audio differs from the unstreamed audio")
        gaps = sum(playback.gap_seconds for playback in ours)
        return f"the same samples; gaps in playback: {gaps:.2f} s in all"

    runners = {OURS: streamed, "unstreamed": unstreamed}
    return contest("speech", f"first audio of {TOKENS} tokens, 1 caller", "ms", 1, runners, compare, rounds)


@dataclass
class _CallerSearch:
    """Finds, by bisection, the most callers of one server who all play without a gap."""

    client: Client
    fewest_failing: int
    most_playing: int = 0
    playing_remark: str = ""
    failing_remark: str = ""

    @property
    def done(self) -> bool:
        return self.fewest_failing - self.most_playing <= 1

    def try_next(self, rounds: int) -> None:
        callers = (self.most_playing + self.fewest_failing) // 2
        latest_start = 0.0
        for number in range(rounds):
            numbers = range(number * callers, (number + 1) * callers)
            playbacks = from_clients(callers, partial(listen, self.client), numbers)
            gap = max(each.gap_seconds for each in playbacks)
            if gap:
                self.fewest_failing = callers
                self.failing_remark = f"with {callers}, one had {gap:.2f} s of gaps"
                return
            latest_start = max(latest_start, *(each.first_audio_seconds for each in playbacks))
        self.most_playing = callers
        self.playing_remark = f"with {callers}, first audio within {latest_start:.2f} s"

    def remark(self) -> str:
        return "; ".join(text for text in (self.playing_remark, self.failing_remark) if text)


def _callers(clients: Mapping[str, Client], options: Options) -> Figure:
    searches = {name: _CallerSearch(client, fewest_failing=options.clients + 1) for name, client in clients.items()}
    while not all(search.done for search in searches.values()):
        for search in searches.values():  # the servers take turns
            if not search.done:
                search.try_next(options.rounds)
    most: dict[str, float | None] = {name: search.most_playing for name, search in searches.items()}
    peer = PEER if PEER in clients else "one caller"
    most.setdefault(peer, 1)
    remark = ". ".join(f"{name}: {search.remark()}" for name, search in searches.items())
    work = f"callers who start together and play without a gap, of at most {options.clients}"
    return Figure("speech", work, "callers", rates=most, remarks={peer: remark})


def run(options: Options) -> Iterator[Figure]:
    model = options.model or DEFAULT_MODEL
    with serving("speech", model, options) as ours, serving_peer("speech", model, options) as peer:
        clients = {OURS: ours.client}
        if peer:
            clients[PEER] = peer
        for client in clients.values():
            listen(client, 0)  # warms up
        if "first" in options.parts:
            yield _first_audio(ours.client, options.rounds)
        if "callers" in options.parts:
            yield _callers(clients, options)
