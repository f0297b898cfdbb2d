"""Text streamed to a Piper voice on a real server, through both clients and the WebSocket."""

import asyncio
import io
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

import numpy as np
import pytest
import soundfile
from websockets.exceptions import ConnectionClosedOK
from websockets.sync.client import connect

from omni_client import AsyncClient, OmniError
from tests.support.recovery import EXPLICIT, is_running, load_again
from tests.support.server import Served, eventually, omni
from tests.support.speech_socket import audio_in, send, until

FIRST = "Here it comes. "
REST = "See [it](https://example.com/a) for **$12.50**, or 2 * 3."
TEXT = FIRST + REST
JOHN = {"verbatim": True, "voice": "john"}


def joined(events):
    return np.concatenate([event.samples for event in events])


def send_letters(talk, text):
    for letter in text:
        talk.send(letter, end=False)
        time.sleep(0.002)
    talk.send()


@pytest.fixture(scope="module")
def whole(server):
    return server.client.speech(TEXT, **JOHN).samples


def test_audio_starts_before_the_text_ends_and_does_not_depend_on_the_cuts(server, whole):
    with server.client.conversation(**JOHN) as talk, ThreadPoolExecutor(1) as sender:
        talk.send(FIRST, end=False)
        answer = talk.answer()
        first = next(answer)
        sender.submit(send_letters, talk, REST)
        events = [first, *answer]
    assert np.array_equal(joined(events), whole)
    assert first.samples.any() and "tts" in events[-1].stats["stages"]


def test_utterances_are_spoken_in_order_each_with_its_own_voice_or_error(server):
    with server.client.conversation(**JOHN) as talk:
        talk.send("One", end=False)
        with pytest.raises(ValueError, match="^speed: only an utterance's first segment"):
            talk.send(".", speed=2)
        talk.send(".")
        talk.send("Nobody ", end=False, voice="nobody")
        talk.send("speaks.")
        talk.send(" ")
        talk.send("Two.", voice="ljspeech")
        assert np.array_equal(joined(talk.answer()), server.client.speech("One.", **JOHN).samples)
        for message in ("voice: there is none named 'nobody'", "text_input: is empty"):
            with pytest.raises(OmniError, match=f"^{message}"):
                list(talk.answer())
        assert np.array_equal(joined(talk.answer()), server.client.speech("Two.", verbatim=True).samples)


def test_an_interruption_stops_what_is_spoken_and_what_waits(server):
    with server.client.conversation(**JOHN) as talk:
        talk.send(FIRST * 200)
        talk.send("Never spoken ", end=False)
        answer = talk.answer()
        next(answer)
        talk.interrupt()
        for events in (list(answer), list(talk.answer())):
            assert [(event.finish_reasons, event.audio_files) for event in events] == [(["abort"], [])]
        server.assert_nothing_leaks(2)
        talk.send("Yes.")
        assert np.array_equal(joined(talk.answer()), server.client.speech("Yes.", **JOHN).samples)


def test_a_worker_that_dies_in_the_middle_of_the_text_loses_and_repeats_nothing(server, whole):
    with server.client.conversation(**JOHN) as talk:
        talk.send(TEXT[:30], end=False)
        answer = talk.answer()
        first = next(answer)
        server.signal("speech_tts worker")
        talk.send(TEXT[30:])
        assert np.array_equal(joined([first, *answer]), whole)


def test_a_quiet_client_is_told_and_its_later_segments_are_dropped(server):
    segment = {"session_id": "quiet", "end_of_segment": False, **JOHN}
    with pytest.raises(OmniError, match=f"^session_timeout: no segment has come for {server.session_timeout} s"):
        list(server.client.stream("speech", "Wait", **segment))
    (acknowledgement,) = server.client.stream("speech", FIRST, segment_index=1, **segment)
    assert acknowledgement.stats["warnings"][0].endswith("so this segment is dropped")
    assert joined(server.client.stream("speech", "Yes.", **segment | {"end_of_segment": True})).any()


def test_a_segment_out_of_order_is_an_error(server):
    segment = {"session_id": "disorder", "end_of_segment": False, **JOHN}
    stream = server.client.stream("speech", FIRST, **segment)
    next(stream)
    with pytest.raises(OmniError, match="^segment_index: is 0, which starts an utterance"):
        list(server.client.stream("speech", "No number.", **segment))
    list(server.client.stream("speech", "Too early.", segment_index=2, **segment))
    with pytest.raises(OmniError, match="^segment_index: segment 2 has come, and 1 must come next"):
        list(stream)
    with pytest.raises(OmniError, match="^segment_index: needs verbatim and a session_id"):
        server.client.speech("Hello.", segment_index=1, **JOHN)


def test_a_long_text_is_spoken_whole_as_one_answer(server):
    rules = ("-" * 999 + "\n") * 3  # They are not read out, so the text is long and its audio is short.
    parts = [f"{FIRST}\n{rules}", f"\u4f60\u597d, two.\n{rules}", "Three."]
    text = "".join(parts)
    expected = np.concatenate([server.client.speech(part, **JOHN).samples for part in parts])

    async def segments():
        for start in range(0, len(text), 700):
            yield text[start : start + 700]
            await asyncio.sleep(0.01)

    async def speak():
        async with AsyncClient(server.grpc) as client:
            return [event async for event in client.stream("speech", segments(), **JOHN)]

    with server.client.conversation(**JOHN) as talk:
        talk.send(text[:3500], end=False)
        answer = talk.answer()
        first = next(answer)
        talk.send(text[3500:])
        for *events, last in ([first, *answer], asyncio.run(speak())):
            assert np.array_equal(joined([*events, last]), expected)
            assert all(event.stats is None for event in events)
            assert last.stats["warnings"][0].startswith("voice: ")  # about the second passage


def test_a_client_that_vanishes_frees_its_request(server):
    stream = server.client.stream("speech", FIRST, session_id="gone", end_of_segment=False, **JOHN)
    next(stream)
    stream.close()
    server.assert_nothing_leaks(2)


def test_the_asyncio_client_speaks_an_iterable_and_raises_its_exception(server, whole):
    async def speak(rest):
        heard = asyncio.Event()

        async def parts():
            yield FIRST
            await heard.wait()
            for letter in rest:
                yield letter

        events = []
        async with AsyncClient(server.grpc) as client, aclosing(client.stream("speech", parts(), **JOHN)) as stream:
            async for event in stream:
                events.append(event)
                heard.set()
        return joined(events)

    assert np.array_equal(asyncio.run(speak(REST)), whole)
    with pytest.raises(TypeError, match="not iterable"):
        asyncio.run(speak(None))
    server.assert_nothing_leaks(2)


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    """A plain Triton with an exported voice, which takes one request at a time."""
    folder = tmp_path_factory.mktemp("narrow")
    stage = "{role: speak, voices: en_US-john-medium, max_num_seqs: 1, max_queue_size: 0}"
    (folder / "p.yaml").write_text(f"name: speech\nmax_sessions: 4\nstages: {{tts: {stage}}}")
    assert omni("export", folder / "p.yaml", "--output", folder / "models").returncode == 0
    with Served("--model-repository", folder / "models", *EXPLICIT, plain=True, name="speech") as server:
        server.repository = folder / "models"
        yield server


def test_both_clients_wait_for_room_and_then_send_the_whole_text_again(narrow, whole):
    async def parts():
        for word in TEXT.split(" "):
            yield f"{word} "

    async def speak():
        async with AsyncClient(narrow.grpc) as client:
            return joined([event async for event in client.stream("speech", parts(), **JOHN)])

    with (
        narrow.client.conversation(**JOHN) as holder,
        narrow.client.conversation(**JOHN) as talk,
        ThreadPoolExecutor(2) as readers,
    ):
        holder.send(FIRST, end=False)
        answer = holder.answer()
        next(answer)
        send_letters(talk, TEXT)
        waiting = [readers.submit(joined, talk.answer()), readers.submit(asyncio.run, speak())]
        eventually(lambda: narrow.log.count(" overloaded") > 8)
        answer.close()
        assert all(np.array_equal(each.result(), whole) for each in waiting)


def test_a_reload_of_the_public_model_in_the_middle_of_the_text_loses_nothing(narrow, whole):
    old = narrow.processes()["speech_stream"]
    with narrow.client.conversation(**JOHN) as talk, ThreadPoolExecutor(1) as sender:
        talk.send(TEXT[:30], end=False)
        answer = talk.answer()
        first = next(answer)
        load_again(narrow, narrow.repository, "speech_stream")
        sender.submit(send_letters, talk, TEXT[30:])
        assert np.array_equal(joined([first, *answer]), whole)
    eventually(lambda: not is_running(old), 30)


# The WebSocket.


@pytest.fixture
def socket(server):
    with connect(
        f"{server.gateway.replace('http', 'ws', 1)}/v1/audio/speech/stream", proxy=None, max_size=None
    ) as line:
        yield line


def test_the_socket_streams_audio_before_the_text_ends_and_stays_open(socket, api):
    send(socket, "session.config", speaker="john", response_format="pcm", stream_audio=True, language="Auto")
    send(socket, "input.text", text=FIRST)
    messages = until(socket, "bytes")
    for word in REST.split(" "):
        send(socket, "input.text", text=f"{word} ")
    send(socket, "input.done")
    start, *chunks, done, end = messages + until(socket, "session.done")
    audio = audio_in(chunks)
    position = {"utterance_index": 0, "sentence_index": 0}
    audio_format = {"format": "pcm", "sample_rate": 24000, "channels": 1}
    assert start == {"type": "audio.start", "sentence_text": FIRST, **position, **audio_format}
    assert done == {"type": "audio.done", "total_bytes": len(audio), "error": False, **position}
    assert end == {"type": "session.done", "utterance_index": 0, "total_sentences": 1}
    assert audio == api.audio.speech.create(model="speech", voice="john", input=TEXT, response_format="pcm").content

    send(socket, "input.done")
    assert until(socket, "session.done") == [{"type": "session.done", "utterance_index": 1, "total_sentences": 0}]
    send(socket, "session.config", instructions="Whisper.")
    send(socket, "input.text", text="Yes.")
    send(socket, "input.done")
    send(socket, "session.close")
    start, file, done, _ = until(socket, "session.done")
    assert (start["utterance_index"], start["format"]) == (2, "wav")
    assert soundfile.info(io.BytesIO(file["audio"])).duration > 0.2
    assert done["warnings"][0].startswith("instructions: has no effect")
    with pytest.raises(ConnectionClosedOK):
        socket.recv(10)


@pytest.mark.parametrize(
    ("config", "sentences"),
    [
        ({"split_granularity": "sentence"}, ["Hi, Dr. Who.", "Bye"]),
        ({"text_input_mode": "commitment"}, ["Hi, Dr. Who.", "Bye"]),
        ({"split_granularity": "clause"}, ["Hi,", "Dr. Who.", "Bye"]),
    ],
)
def test_the_socket_gives_a_file_for_each_sentence(socket, config, sentences):
    send(socket, "session.config", **config)
    send(socket, "input.text", text="Hi, Dr. Who. Bye")
    messages = until(socket, "audio.done")
    send(socket, "input.done")
    *messages, end = messages + until(socket, "session.done")
    assert [message["type"] for message in messages] == ["audio.start", "bytes", "audio.done"] * end["total_sentences"]
    assert [(each["sentence_index"], each["sentence_text"]) for each in messages[::3]] == [*enumerate(sentences)]


def test_a_bad_message_gets_an_error_and_the_socket_goes_on(socket):
    def error():
        return until(socket, "error")[-1]["message"]

    send(socket, "session.config", voice="nobody", response_format="pcm", stream_audio=True)
    socket.send("{")
    assert error().startswith("the message is not valid JSON")
    send(socket, "input.text", text=5)
    assert error() == "text: must be a string, not 5"
    send(socket, "session.config", word_timestamps=True)
    assert error().startswith("word_timestamps: ")
    send(socket, "input.text", text="Hello")
    assert error().startswith("voice: there is none named 'nobody'")
    assert until(socket, "audio.done")[-1]["error"]
    send(socket, "session.config")
    assert "send input.done first" in error()
    send(socket, "input.text", text=FIRST)
    send(socket, "input.done")
    assert not audio_in(until(socket, "session.done"))

    send(socket, "session.config")
    send(socket, "input.text", text="a" * (128 << 10) + "a")
    assert error().startswith("text: the utterance is over the limit")
    send(socket, "input.done")
    send(socket, "input.text", text="Yes.")
    send(socket, "input.done")
    assert [bool(audio_in(until(socket, "session.done"))) for _ in range(2)] == [False, True]


def test_the_first_message_must_be_the_config(socket):
    send(socket, "input.text", text="Hi")
    assert until(socket, "error")[0]["message"].startswith("type: the first message must be session.config")
    with pytest.raises(ConnectionClosedOK):
        socket.recv(10)


def test_a_socket_that_closes_stops_its_speech(socket, server):
    send(socket, "session.config", response_format="pcm", stream_audio=True)
    send(socket, "input.text", text=FIRST * 200)
    until(socket, "bytes")
    socket.close()
    server.assert_nothing_leaks(2)
