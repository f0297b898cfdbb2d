import io
import socket

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from omni_backend.errors import RequestError, collecting_warnings
from omni_backend.media.audio import MAX_SECONDS, at_speed, open_recording
from tests.support.sound import audio_file, piped_file


def tone(rate, seconds=0.5):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate)


def picture():
    Image.new("RGB", (8, 8)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def pitch(samples):
    return np.abs(np.fft.rfft(samples)).argmax() * 16000 / len(samples)


FILES = {kind: audio_file(tone(16000), kind=kind) for kind in ("WAV", "FLAC", "MP3", "OGG")}


@pytest.mark.parametrize("rate", [8000, 11025, 44100, 192000])
@pytest.mark.parametrize("depth", ["PCM_U8", "PCM_24", "DOUBLE", "ULAW"])
def test_any_rate_depth_and_number_of_channels_gives_the_same_samples(rate, depth):
    samples = open_recording([audio_file(np.stack([tone(rate)] * 6, 1), rate, subtype=depth)], 16000)
    assert np.abs(samples[200:7800] - tone(16000)[200:7800]).max() < 0.02


@pytest.mark.parametrize(
    ("container", "codec"),
    [("webm", "libopus"), ("mp4", "aac"), ("mp3", "libmp3lame"), ("adts", "aac"), ("flac", "flac")],
)
def test_what_browsers_phones_and_pipes_write_is_read_whole(container, codec):
    samples = open_recording(
        [piped_file(tone(48000, 3) * np.repeat([1, 0.01, 1], 48000), 48000, container, codec)], 16000
    )
    assert abs(len(samples) - 48000) < 1600 and pitch(samples[-8000:]) == pytest.approx(440, abs=3)


def test_two_mp3_files_that_were_joined_are_both_read():
    samples = open_recording(
        [audio_file(tone(44100, 2), 44100, "MP3") + piped_file(tone(16000, 2), 16000, "mp3", "libmp3lame")], 16000
    )
    assert abs(len(samples) - 64000) < 3200 and pitch(samples[-16000:]) == pytest.approx(440, abs=3)


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile tone.wav\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{folder}/tone.wav\n#EXT-X-ENDLIST\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nhttp://127.0.0.1:{port}/tone.wav\n#EXT-X-ENDLIST\n",
        "v=0\nc=IN IP4 127.0.0.1\nm=audio {port} RTP/AVP 0\n",
    ],
    ids=["concat", "hls file", "hls url", "sdp"],
)
@pytest.mark.timeout(20)
def test_no_path_or_url_inside_a_file_is_followed(tmp_path, monkeypatch, playlist):
    (tmp_path / "tone.wav").write_bytes(FILES["WAV"])
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with pytest.raises(RequestError, match=r"^audio\[0\]: is not a sound"):
            open_recording([playlist.format(folder=tmp_path, port=listener.getsockname()[1]).encode()], 16000)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize("speed", [0.25, 0.8, 2.5, 4])
def test_a_speed_is_exact_and_keeps_the_pitch(speed):
    samples = at_speed(tone(16000, 2).astype(np.float32), 16000, speed)
    assert len(samples) == round(32000 / speed) and pitch(samples) == pytest.approx(440, abs=5)
    assert samples[-1200:-400].std() > 0.25


def test_a_file_that_was_cut_off_gives_what_it_has_and_a_warning():
    with collecting_warnings() as warnings:
        assert len(open_recording([FILES["FLAC"][:-900]], 16000)) == 4096
    assert warnings[0].startswith("audio[0]: 1 of its packets are damaged")


def test_segments_join_without_a_seam():
    files = [audio_file(part, 24000, subtype="FLOAT") for part in np.array_split(tone(24000), 25)]
    assert np.array_equal(
        open_recording(files, 16000), open_recording([audio_file(tone(24000), 24000, subtype="FLOAT")], 16000)
    )


def test_a_wav_that_was_piped_has_no_length_in_its_header():
    piped = FILES["WAV"][:4] + b"\xff" * 4 + FILES["WAV"][8:40] + b"\xff" * 4 + FILES["WAV"][44:]
    assert len(open_recording([piped], 16000)) == 8000


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([b""], r"audio\[0\]: is not a sound"),
        ([FILES["WAV"], b"<html>" * 99], r"audio\[1\]: is not a sound"),
        ([FILES["WAV"][:30]], r"audio\[0\]: .* header is corrupt"),
        ([FILES["WAV"][:44]], "audio: lasts 0.000 s"),
        ([picture()], r"audio\[0\]: has no sound"),
        ([audio_file(tone(1000), 1000)], r"audio\[0\]: has 1000 samples a second"),
        ([audio_file(np.full(8000, np.nan), subtype="FLOAT")], r"audio\[0\]: .*not numbers"),
        (
            [audio_file(np.zeros(4000 * 3600, np.int16), 4000, "FLAC")],
            f"audio: is longer than the limit of {MAX_SECONDS} s",
        ),
        ([audio_file(np.zeros(4000 * 61), 4000, "FLAC")] * 2, "audio: is longer"),
    ],
    ids=range(9),
)
def test_corrupt_or_overlong_audio_gets_a_clear_error(files, message):
    with pytest.raises(RequestError, match=f"^{message}"):
        open_recording(files, 16000)


@given(st.sampled_from(sorted(FILES)), st.integers(0, 400), st.binary(min_size=1, max_size=4))
def test_a_damaged_file_gives_samples_or_an_error_of_the_clients(kind, at, noise):
    try:
        samples = open_recording([FILES[kind][:at] + noise + FILES[kind][at + len(noise) :]], 16000)
    except RequestError as error:
        assert (error.code.value, error.message[:5]) == ("INVALID_ARG", "audio")
    else:
        assert np.isfinite(samples).all()
