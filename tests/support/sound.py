import base64
import io

import numpy as np
import soundfile


def audio_file(samples, rate=16000, kind="WAV", subtype=None):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format=kind)
    return file.getvalue()


def samples_of(*files):
    """Of WAV files, one after another."""
    return np.concatenate(
        [np.zeros(0, np.float32), *(soundfile.read(io.BytesIO(f), dtype="float32")[0] for f in files)]
    )


def sounds_in(responses):
    return [base64.b64decode(response["audio_output"][0]) for response in responses if "audio_output" in response]
