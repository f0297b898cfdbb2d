"""Recordings as people have them, and what is asked of their transcripts and of a voice."""

import base64
import io
import json
import re

import numpy as np
import openai
import pytest
import soundfile
import soxr
from transformers import pipeline

from omni_backend.media.audio import to_pcm
from tests.e2e.test_gateway import QUESTION, fetch
from tests.support.sound import audio_file, in_faint_noise, piped_file, words_in

SENTENCES = ["The old house has a green door.", "Please take the early train instead.", "We are sorry for the delay."]


def spoken(api, text, **options):
    file = api.audio.speech.create(model="speech", input=text, voice="john", response_format="wav", **options).read()
    return np.frombuffer(file[44:], "<i2") / 32768


def heard(api, file, **options):
    return api.audio.transcriptions.create(model="speech", file=("a", file), **options)


@pytest.fixture(scope="module")
def sentences(api):
    return [spoken(api, each) for each in SENTENCES]


def test_a_browsers_a_phones_and_joined_files_give_all_their_words(api, sentences):
    first, second = (soxr.resample(each, 24000, 48000) for each in sentences[:2])
    for container, codec in (("webm", "libopus"), ("mp4", "aac")):
        assert words_in(heard(api, piped_file(first, 48000, container, codec)).text) == words_in(SENTENCES[0])
    joined = audio_file(first, 48000, "MP3") + piped_file(second, 48000, "mp3", "libmp3lame")
    assert words_in(heard(api, joined).text) == words_in(" ".join(SENTENCES[:2]))


def test_silence_and_noise_have_no_words_and_a_faint_voice_has(api, sentences):
    for samples in (np.zeros(80_000), np.random.default_rng(0).normal(0, 0.05, 80_000)):
        assert heard(api, audio_file(samples)).text == ""
    assert words_in(heard(api, audio_file(sentences[0] / 100, 24000)).text) == words_in(SENTENCES[0])


def test_a_long_recording_has_all_its_words_at_their_times(api, sentences):
    samples, starts = np.zeros(24000 * 150), [1, 28.5, 140]  # the second lies across a window's end
    for start, sentence in zip(starts, sentences, strict=True):
        samples[int(start * 24000) :][: len(sentence)] = sentence
    options = {"response_format": "verbose_json", "timestamp_granularities": ["word", "segment"]}
    found = heard(api, audio_file(samples, 24000, "FLAC"), **options)
    assert (
        words_in(found.text) == words_in(" ".join(each.word for each in found.words)) == words_in(" ".join(SENTENCES))
    )
    assert (found.duration, found.language) == (150, "english")
    for start, sentence, word in zip(starts, sentences, ("house", "early", "sorry"), strict=True):
        (own,) = (each for each in found.words if each.word == word)
        assert start < own.start < own.end < start + len(sentence) / 24000


@pytest.mark.parametrize("start", [10, 29.3])
def test_a_sentence_in_faint_noise_is_transcribed_once_at_its_time(api, sentences, start):
    file = audio_file(in_faint_noise(40, 24000, (start, sentences[2])), 24000)
    (segment,) = heard(api, file, response_format="verbose_json").segments
    assert words_in(segment.text) == words_in(SENTENCES[2])
    assert segment.start == pytest.approx(start, abs=0.5)
    assert segment.end == pytest.approx(start + len(sentences[2]) / 24000, abs=0.5)


def test_subtitles_translations_chats_and_realtime_get_a_sentence_across_thirty_seconds_once(server, api, sentences):
    samples = in_faint_noise(40, 24000, (29.3, sentences[2]))
    file = audio_file(samples, 24000)
    cue = r"00:00:29[,.]\d+ --> 00:00:31[,.]\d+\nWe are sorry for the delay.\s*"
    assert re.fullmatch(r"1\n" + cue, heard(api, file, response_format="srt"))
    assert re.fullmatch(r"WEBVTT\n\n" + cue, heard(api, file, response_format="vtt"))
    assert words_in(api.audio.translations.create(model="speech", file=("a", file)).text) == words_in(SENTENCES[2])
    assert server.client.speech(audio=file, max_tokens=1, modalities=["text"]).transcript == SENTENCES[2]

    with api.realtime.connect(model="speech") as connection:
        listening = {"turn_detection": None, "transcription": {"model": "whisper-1"}}
        connection.session.update(session={"type": "realtime", "audio": {"input": listening}})
        connection.input_audio_buffer.append(audio=base64.b64encode(to_pcm(samples)).decode())
        connection.input_audio_buffer.commit()
        event = next(each for each in connection if each.type.endswith(("transcription.completed", "error")))
    assert event.transcript == SENTENCES[2]


def test_segments_words_prompts_and_translations_are_transformers(api, sentences):
    samples = soxr.resample(np.concatenate([np.pad(each, 12000) for each in sentences]), 24000, 16000).astype("f4")
    file, whisper = (
        audio_file(samples, subtype="FLOAT"),
        pipeline("automatic-speech-recognition", "openai/whisper-tiny"),
    )
    greedy = {"num_beams": 1}
    chunks = whisper(samples, return_timestamps=True, generate_kwargs=greedy)["chunks"]
    segments = heard(api, file, response_format="verbose_json").segments
    assert [(each.text, (each.start, each.end)) for each in segments] == [
        (c["text"], (c["timestamp"][0], min(c["timestamp"][1], round(len(samples) / 16000, 2)))) for c in chunks
    ]
    assert all(-1 < each.avg_logprob < 0 < each.no_speech_prob < 0.5 for each in segments)
    words = heard(api, file, response_format="verbose_json", timestamp_granularities=["word"]).words
    theirs = whisper(samples, return_timestamps="word", generate_kwargs=greedy)["chunks"]
    assert [each.word for each in words] == [each["text"].strip() for each in theirs]
    assert [each.start for each in words] == pytest.approx([each["timestamp"][0] for each in theirs], abs=0.05)

    cue = r"00:00:0\d{0}\d{{3}} --> 00:00:\d\d{0}\d{{3}}\nThe old"
    assert re.match(r"1\n" + cue.format(","), heard(api, file, response_format="srt"))
    assert re.match(r"WEBVTT\n\n" + cue.format(r"\."), heard(api, file, response_format="vtt"))
    prompt = "the old house, has a green door, please"
    ids = whisper.tokenizer.get_prompt_ids(prompt, return_tensors="pt")
    expected = whisper(samples, return_timestamps=True, generate_kwargs=greedy | {"prompt_ids": ids})["text"].strip()
    assert heard(api, file, prompt=prompt).text == expected != heard(api, file).text
    translated = whisper(
        samples, return_timestamps=True, generate_kwargs=greedy | {"task": "translate", "language": "de"}
    )["text"].strip()
    assert (
        api.audio.translations.create(model="speech", file=("a", file), extra_body={"language": "de"}).text
        == translated
    )
    assert translated != heard(api, file, language="de").text
    hot = [heard(api, file, temperature=1.5, extra_body={"seed": seed}).text for seed in (1, 1, 2)]
    assert hot[0] == hot[1] != hot[2]


@pytest.mark.parametrize("kind", ["mp3", "opus", "flac", "wav"])
def test_text_with_nothing_to_say_gives_a_playable_file(api, kind):
    file = api.audio.speech.create(model="speech", input="...", voice="alloy", response_format=kind).read()
    assert len(soundfile.read(io.BytesIO(file))[0])


def test_a_speed_is_exact(api, sentences):
    assert len(sentences[0]) / len(spoken(api, SENTENCES[0], speed=4)) == pytest.approx(4, rel=0.01)
    assert words_in(heard(api, audio_file(spoken(api, SENTENCES[1], speed=1.4), 24000)).text) == words_in(SENTENCES[1])


def test_a_star_is_times_and_another_script_is_named(server, api):
    options = {"structured_outputs": {"choice": ["We know that 2 * 3 = 6, **and** 你好."]}}
    answer = server.client.speech(QUESTION, **options)
    assert "times" in heard(api, answer.audio_files[0]).text and "speaks English" in answer.stats["warnings"][0]
    with pytest.raises(openai.BadRequestError, match="input: the voice .* speaks English"):
        spoken(api, "你好")


def test_amounts_are_spoken_as_people_say_them_and_marks_links_and_emoji_are_not(server, api):
    text = "It is $12.50. This is **very** good. Read [the new book](https://example.com/a_b) today \U0001f600"
    said = "It is 12 dollars 50. This is very good. Read the new book today"
    answer = server.client.speech(QUESTION, voice="john", structured_outputs={"choice": [text]})
    assert answer.text == text
    for file in (answer.audio_files[0], audio_file(spoken(api, text), 24000)):
        # Whisper may write the amount with its sign again.
        words = [word for word in words_in(heard(api, file).text) if word != "dollars"]
        assert words == words_in(said.replace("dollars", ""))
    assert np.array_equal(spoken(api, "It is $12.50."), spoken(api, "It is 12 dollars 50."))


def test_the_voices_are_listed_and_instructions_are_reported(server, api):
    assert "en_US-john-medium" in fetch(server.gateway, "GET", "/v1/audio/voices")[1]["voices"]
    answer = api.audio.speech.with_raw_response.create(model="speech", input="Hi", voice="ash", instructions="Shout")
    assert json.loads(answer.headers["x-warnings"])[0].startswith("instructions: has no effect")


def test_a_model_that_cannot_clone_says_so(api, question):
    (recording,) = question.audio_files
    with pytest.raises(openai.BadRequestError, match="audio_sample: this model cannot clone a voice"):
        api.audio.voices.create(name="ada", consent="cons_1", audio_sample=recording)
    fields = {"ref_audio": base64.b64encode(recording).decode()}
    with pytest.raises(openai.BadRequestError, match="ref_audio: this model cannot clone a voice"):
        api.audio.speech.create(model="speech", input="Hi", voice="ash", extra_body=fields)
