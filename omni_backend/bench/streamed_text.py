"""Measures how soon a voice starts to speak a text that is streamed to it.

The time runs from the segment that completes the first clause to the first audio. The peer is a plain request for
that clause.
"""

import json
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from typing import Any

from websockets.sync.client import ClientConnection, connect

from omni_backend.bench.contest import OURS, Disagreement, Figure, Timed, contest
from omni_backend.bench.options import Options
from omni_backend.bench.serving import serving
from omni_backend.config.settings import DEFAULT_MODEL
from omni_client import Client, Result

WORDS = ("The ", "sea ", "is ", "calm ", "tonight. ")
CLAUSE = "".join(WORDS).strip()
WORD_SECONDS = 0.03  # as a language model would send them
TIMEOUT_SECONDS = 60


def _first_event(events: Iterator[Result]) -> tuple[float, Result]:
    event = next(events)
    return time.perf_counter(), event


def _conversation(client: Client, number: int) -> Timed:
    with client.conversation(verbatim=True) as talk, ThreadPoolExecutor(1) as reader:
        answer = talk.answer()
        first = reader.submit(_first_event, answer)
        for word in WORDS:
            time.sleep(WORD_SECONDS)
            started = time.perf_counter()
            talk.send(word, end=False)
        heard_at, event = first.result()
        talk.send()
        list(answer)
    return Timed(heard_at - started, event.samples.tobytes())


def _plain_request(client: Client, number: int) -> Timed:
    time.sleep(WORD_SECONDS)
    started = time.perf_counter()
    with closing(client.stream("speech", CLAUSE, verbatim=True)) as events:
        heard_at, event = _first_event(events)
        list(events)
    return Timed(heard_at - started, event.samples.tobytes())


def _socket(socket: ClientConnection, number: int) -> Timed:
    for word in WORDS:
        time.sleep(WORD_SECONDS)
        started = time.perf_counter()
        socket.send(json.dumps({"type": "input.text", "text": word}))
    while isinstance(audio := socket.recv(TIMEOUT_SECONDS), str):
        if json.loads(audio)["type"] == "error":
            raise Disagreement(f"the WebSocket failed: {audio}")
    seconds = time.perf_counter() - started
    socket.send(json.dumps({"type": "input.done"}))
    while isinstance(message := socket.recv(TIMEOUT_SECONDS), bytes) or json.loads(message)["type"] != "session.done":
        pass
    return Timed(seconds, audio)


def _http_request(connection: HTTPConnection, number: int) -> Timed:
    time.sleep(WORD_SECONDS)
    started = time.perf_counter()
    connection.request("POST", "/v1/audio/speech", json.dumps({"input": CLAUSE, "response_format": "pcm"}))
    response = connection.getresponse()
    audio = response.read1()
    seconds = time.perf_counter() - started
    return Timed(seconds, audio + response.read())


def _compare(ours: list[Any], theirs: list[Any]) -> str:
    if not all(first and whole.startswith(first) for first, whole in zip(ours, theirs, strict=True)):
        raise Disagreement("the first audio of the streamed text differs from that of the plain request")
    return "the same samples"


def run(options: Options) -> Iterator[Figure]:
    with serving("speech", DEFAULT_MODEL, options, gateway=True) as ours:
        address = ours.server.addresses.url("openai").removeprefix("http://")
        runners = {OURS: partial(_conversation, ours.client), "a plain request": partial(_plain_request, ours.client)}
        yield contest("streamed_text", "first audio, in a conversation", "ms", 1, runners, _compare, options.rounds)
        with (
            connect(f"ws://{address}/v1/audio/speech/stream", proxy=None, max_size=None) as socket,
            closing(HTTPConnection(address, timeout=TIMEOUT_SECONDS)) as connection,
        ):
            socket.send(json.dumps({"type": "session.config", "response_format": "pcm", "stream_audio": True}))
            runners = {OURS: partial(_socket, socket), "/v1/audio/speech": partial(_http_request, connection)}
            yield contest("streamed_text", "first audio, on the WebSocket", "ms", 1, runners, _compare, options.rounds)
