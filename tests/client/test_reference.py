import base64
import io

import numpy as np
import pytest
import soundfile

from omni_client import _snapshot, _wire

STEREO = np.random.default_rng(0).integers(-32768, 32767, (100, 2), np.int16)


def sent(ref_audio):
    arguments = _snapshot.of_prompt({"ref_audio": ref_audio})  # as `map` copies them
    request = _wire.build("speech", "Hello", (), arguments, has_text_output=True, timeout=1)
    assert request.inputs["sampling_parameters"] == ["{}"]
    return base64.b64decode(*request.inputs["ref_audio"])


def test_a_reference_may_be_a_files_content_or_its_path(tmp_path):
    path = tmp_path / "ada.mp3"
    path.write_bytes(b"a recording")
    assert sent(b"a recording") == sent(path) == sent(str(path)) == b"a recording"


@pytest.mark.parametrize("channels", [0, slice(None)], ids=["mono", "stereo"])
@pytest.mark.parametrize("scale", [np.int16(1), np.float32(1 / 32768)], ids=["int16", "float32"])
def test_samples_are_sent_as_a_wav_file(channels, scale):
    samples, rate = soundfile.read(io.BytesIO(sent((STEREO[:, channels] * scale, 44_100))), dtype="int16")
    assert rate == 44_100 and np.array_equal(samples, STEREO[:, channels])


@pytest.mark.parametrize(
    ("ref_audio", "cause"),
    [
        (STEREO, "a pair of a numpy array and its sample rate"),
        ((STEREO.T, 16_000), "must have a row for each sample"),
        ((STEREO.astype(np.float32), 16_000), "must be from -1 to 1"),
        ((np.full(9, np.nan), 16_000), "must be from -1 to 1"),
        ((STEREO.astype(np.int32), 16_000), "must be int16 or floats"),
    ],
    ids=["no rate", "channels first", "not scaled", "nan", "int32"],
)
def test_samples_that_would_be_misread_are_refused(ref_audio, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        sent(ref_audio)
