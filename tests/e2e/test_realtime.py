"""/v1/realtime, with the official `openai` package."""

import base64
import io
import json

import numpy as np
import pytest
import soundfile
import soxr
from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter

from tests.support.sound import audio_file, words_in
from tests.support.templates import TOOLS

validate = TypeAdapter(RealtimeServerEvent).validate_python
MANUAL = {"type": "realtime", "temperature": 0, "audio": {"input": {"turn_detection": None}}}


def until(line, kind):
    """Each event is checked against the client's own types."""
    events = []
    while not events or events[-1].type != kind:
        events.append(validate(json.loads(line.recv_bytes())))
        assert kind == "error" or events[-1].type != "error", events[-1]
    return events


def joined(events, kind):
    return [event.delta for event in events if event.type == f"response.{kind}.delta"]


def say(line, text):
    line.conversation.item.create(
        item={"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}
    )


def speak(line, samples):
    for part in np.array_split(samples, 20):
        line.input_audio_buffer.append(audio=base64.b64encode(part.tobytes()).decode())


@pytest.fixture(scope="module")
def spoken(question):
    return soxr.resample(question.samples, question.sample_rate, 24000)


def test_a_spoken_question_is_answered_aloud_and_remembered(api, spoken, hear):
    with api.realtime.connect(model="speech") as line:
        line.session.update(session=MANUAL)
        assert until(line, "session.updated")[-1].session.audio.input.turn_detection is None
        speak(line, spoken)
        line.input_audio_buffer.commit()
        line.response.create()
        events = until(line, "response.done")
        assert "What is the capital of France?" in [getattr(event, "transcript", None) for event in events]
        assert events[-1].response.status == "completed"
        assert "".join(joined(events, "output_audio_transcript")) == events[-1].response.output[0].content[0].transcript
        sound = b"".join(map(base64.b64decode, joined(events, "output_audio")))
        assert "Paris" in hear(audio_file(np.frombuffer(sound, "<i2"), 24000))

        say(line, "And of Italy?")
        line.response.create(response={"output_modalities": ["text"]})
        events = until(line, "response.done")
        assert "Rome" in "".join(joined(events, "output_text")) and not joined(events, "output_audio")


def test_the_server_finds_the_turns_and_speech_interrupts_an_answer(server, api, spoken):
    silence = np.zeros(18_000, np.int16)
    with api.realtime.connect(model="speech") as line:
        line.session.update(session={"type": "realtime", "temperature": 0})
        say(line, "Write a long story about the sea.")
        line.response.create()
        first = until(line, "response.output_audio.delta")[-1]
        speak(line, np.concatenate([silence, spoken, silence]))
        events = until(line, "response.done")
        assert events[-1].response.status_details.reason == "turn_detected"
        (started,) = (event for event in events if event.type == "input_audio_buffer.speech_started")
        assert 400 <= started.audio_start_ms <= 700
        mapping = [event.type for event in until(line, "response.created")]
        assert mapping[:2] == ["input_audio_buffer.speech_stopped", "input_audio_buffer.committed"]
        line.response.cancel()
        assert until(line, "response.done")[-1].response.status == "cancelled"

        line.conversation.item.truncate(item_id=first.item_id, content_index=0, audio_end_ms=400)
        line.conversation.item.retrieve(item_id=first.item_id)
        until(line, "conversation.item.truncated")
        assert len(json.loads(line.recv_bytes())["item"]["content"][0]["transcript"]) == 6
        line.response.create()
        until(line, "response.output_audio_transcript.delta")
    server.assert_nothing_leaks(5)  # closing has cancelled the last one


def test_turns_that_end_during_an_answer_are_all_kept(api, spoken):
    silence = np.zeros(18_000, np.int16)
    detection = {"type": "server_vad", "interrupt_response": False}
    with api.realtime.connect(model="speech") as line:
        line.session.update(session=MANUAL | {"audio": {"input": {"turn_detection": detection}}})
        say(line, "Write a long story about the sea.")
        line.response.create()
        two_turns = np.concatenate([silence, spoken, silence, spoken, silence])
        line.input_audio_buffer.append(audio=base64.b64encode(two_turns.tobytes()).decode())
        events = until(line, "error")
        assert events[-1].error.code == "conversation_already_has_active_response"
        assert [event.type for event in events].count("input_audio_buffer.committed") == 2


def test_a_transcription_session_gives_each_turns_transcript_and_no_response(api, spoken):
    silence = np.zeros(18_000, np.int16)
    with api.realtime.connect(model="speech", extra_query={"intent": "transcription"}) as line:
        speak(line, np.concatenate([silence, spoken, silence, spoken, silence]))
        events = until(line, "conversation.item.done") + until(line, "conversation.item.done")
    transcripts = [event.transcript for event in events if event.type.endswith("transcription.completed")]
    assert [words_in(text) for text in transcripts] == [words_in("What is the capital of France?")] * 2
    assert "".join(event.delta for event in events if event.type.endswith(".delta")) == "".join(transcripts)


def test_mistakes_are_error_events_and_the_session_goes_on(api):
    mistakes = {
        "{": "not valid JSON",
        '{"type": "nonsense"}': "type: must be one of",
        '{"type": "input_audio_buffer.commit"}': "there are 0 ms of audio",
        '{"type": "input_audio_buffer.append", "audio": "?"}': "audio: must be base64",
        '{"type": "session.update", "session": {"tools": [1]}}': "tools.0: ",
        '{"type": "session.update", "session": {"model": "text"}}': "model: cannot change",
        '{"type": "conversation.item.delete", "item_id": "x"}': "item_id: ",
        '{"type": "response.cancel"}': "no response is under way",
    }
    with api.realtime.connect(model="speech") as line:
        for event, message in mistakes.items():
            line.send_raw(event)
            assert message in until(line, "error")[-1].error.message
        say(line, "Hi")
        line.response.create(response={"audio": {"output": {"voice": "bob"}}})
        assert until(line, "response.done")[-1].response.status_details.error.message.startswith("voice: ")
        line.response.create(response={"max_output_tokens": 1, "output_modalities": ["text"]})
        assert until(line, "response.done")[-1].response.status == "incomplete"
    with pytest.raises(Exception, match="404"):
        api.realtime.connect(model="nothing").enter()


def test_a_demanded_call_is_not_spoken_and_its_result_is_read(api):
    tools = [{"type": "function", **each["function"]} for each in TOOLS]
    with api.realtime.connect(model="speech") as line:
        line.session.update(session=MANUAL | {"tools": tools})
        say(line, "What is the weather in Oslo?")
        line.response.create(response={"tool_choice": {"type": "function", "name": "weather"}})
        events = until(line, "response.done")
        (call,) = events[-1].response.output
        assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Oslo"}) and not joined(
            events, "output_audio"
        )
        assert "".join(joined(events, "function_call_arguments")) == call.arguments
        line.conversation.item.create(
            item={"type": "function_call_output", "call_id": call.call_id, "output": "It is snowing in Oslo."}
        )
        line.response.create(response={"max_output_tokens": 24, "output_modalities": ["text"]})
        assert "snow" in "".join(joined(until(line, "response.done"), "output_text"))


def test_a_telephone_is_heard_and_answered_with_the_settings_that_clients_send(api, question, hear):
    def g711(samples):
        soundfile.write(file := io.BytesIO(), samples, 8000, "ULAW", format="RAW")
        return np.frombuffer(file.getvalue(), np.uint8)

    phone = {"format": {"type": "audio/pcmu"}}
    heard = phone | {"turn_detection": {"type": "semantic_vad"}, "noise_reduction": {"type": "near_field"}}
    with api.realtime.connect(model="speech") as line:
        line.session.update(session=MANUAL | {"tracing": "auto", "audio": {"input": heard, "output": phone}})
        updated = until(line, "session.updated")[-1]
        assert (
            updated.session.audio.input.turn_detection.type == "semantic_vad"
            and "noise_reduction" in updated.warnings[0]
        )
        speak(line, g711(np.pad(soxr.resample(question.samples, question.sample_rate, 8000), 9000)))
        sound = b"".join(map(base64.b64decode, joined(until(line, "response.done"), "output_audio")))
    assert "Paris" in hear(
        audio_file(
            soundfile.read(io.BytesIO(sound), samplerate=8000, channels=1, subtype="ULAW", format="RAW")[0], 8000
        )
    )


def test_a_session_that_outgrows_the_model_loses_its_oldest_turns(api):
    with api.realtime.connect(model="text") as line:
        line.session.update(session=MANUAL | {"max_output_tokens": 12})
        say(line, "a " * 9000)
        say(line, "What is the capital of France?")
        line.response.create(response={"truncation": "disabled"})
        assert until(line, "response.done")[-1].response.status_details.error.code == "context_length_exceeded"
        line.response.create()
        assert "Paris" in "".join(joined(until(line, "response.done"), "output_text"))
