"""The speech suite: how soon audio starts, and how many callers can play theirs without a gap."""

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
class Heard:
    first: float  # seconds to the first audio
    gaps: float  # seconds of silence for a player that starts then
    samples: Any


def _asking(number: int) -> dict[str, Any]:
    """With a new salt each time, so that no prompt is cached."""
    prompt = f"Tell me about {TOPICS[number % len(TOPICS)]}."
    return {
        "prompt": prompt,
        "temperature": 0,
        "min_tokens": TOKENS,
        "max_tokens": TOKENS,
        "cache_salt": str(time.time()),
    }


def listen(client: Client, number: int) -> Heard:
    started, first, gaps, played_at, chunks = time.perf_counter(), 0.0, 0.0, 0.0, list[Any]()
    for event in client.stream("speech", **_asking(number)):
        if event.sample_rate:
            now = time.perf_counter() - started
            first = first or now
            gaps += max(now - played_at, 0) if chunks else 0
            played_at = max(played_at, now) + len(event.samples) / event.sample_rate
            chunks.append(event.samples)
    if not chunks:
        raise Disagreement("an answer had no audio")
    return Heard(first, gaps, np.concatenate(chunks))


def _first_audio(client: Client, rounds: int) -> Figure:
    def streamed(number: int) -> Timed:
        heard = listen(client, number)
        return Timed(heard.first, heard)

    def compare(ours: list[Heard], whole: list[Any]) -> str:
        if not all(np.array_equal(heard.samples, samples) for heard, samples in zip(ours, whole, strict=True)):
            raise Disagreement("the streamed audio differs from the whole one")
        return f"the same samples; gaps in playback: {sum(heard.gaps for heard in ours):.2f} s in all"

    runners = {OURS: streamed, "unstreamed": lambda number: client.speech(**_asking(number)).samples}
    return contest("speech", f"first audio of {TOKENS} tokens, 1 caller", "ms", 1, runners, compare, rounds)


def _try_callers(client: Client, callers: int, rounds: int) -> tuple[bool, str]:
    """Whether no caller has a gap in any round, and a remark."""
    firsts = list[float]()
    for number in range(rounds):
        heard = from_clients(callers, partial(listen, client), range(number * callers, (number + 1) * callers))
        if gap := max(each.gaps for each in heard):
            return False, f"with {callers}, one had {gap:.2f} s of gaps"
        firsts += [each.first for each in heard]
    return True, f"with {callers}, first audio within {max(firsts):.2f} s"


def _callers(clients: Mapping[str, Client], options: Options) -> Figure:
    """The most that play without a gap, found by halving. The servers take turns."""
    bounds = {name: [0, options.clients + 1] for name in clients}  # as many play, and as many do not
    remarks = {name: ["", ""] for name in clients}
    while open_ := [name for name, (good, bad) in bounds.items() if bad - good > 1]:
        for name in open_:
            callers = sum(bounds[name]) // 2
            plays, remark = _try_callers(clients[name], callers, options.rounds)
            bounds[name][not plays], remarks[name][not plays] = callers, remark
    most: dict[str, float | None] = {name: good for name, (good, _) in bounds.items()}
    remark = ". ".join(f"{name}: {'; '.join(filter(None, each))}" for name, each in remarks.items())
    peer = PEER if PEER in clients else "one caller"
    work = f"callers who start together and play without a gap, of at most {options.clients}"
    return Figure("speech", work, "callers", most | {peer: most.get(peer, 1)}, remarks={peer: remark})


def run(options: Options) -> Iterator[Figure]:
    model = options.model or DEFAULT_MODEL
    with serving("speech", model, options) as ours, serving_peer("speech", model, options) as peer:
        clients = {OURS: ours.client} | ({PEER: peer} if peer else {})
        for client in clients.values():
            listen(client, 0)
        if "first" in options.parts:
            yield _first_audio(ours.client, options.rounds)
        if "callers" in options.parts:
            yield _callers(clients, options)
