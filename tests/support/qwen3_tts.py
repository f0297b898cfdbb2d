"""Small random Qwen3-TTS checkpoints in the published layout, and what `qwen-tts` makes of them."""

import base64
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

from omni_backend.bench.published_tts import FRAME_SAMPLES, SAMPLE_RATE, qwen3_tts
from tests.support.sound import audio_file

# The 1.7B's talker is wider than its code predictor, and has a projection into it. The 0.6B's has none.
CHECKPOINTS = {
    "custom_voice": {"kind": "custom_voice", "size": "1b7"},
    "custom_voice_0b6": {"kind": "custom_voice", "size": "0b6"},
    "voice_design": {"kind": "voice_design", "size": "1b7"},
    "base": {"kind": "base", "size": "0b6"},
}


def save_random_tts(root, stock):
    """Returns the folder of each of `CHECKPOINTS`. They have the same codec, as the published ones do."""
    folders = {name: qwen3_tts(root / name, small=True, **options) for name, options in CHECKPOINTS.items()}
    for folder in folders.values():
        stock.call("save_random_weights", folder)
    return folders


def greedy_speech(stock, folder, text, frames, **options):
    """Returns the codes as [frames, groups], and the samples. `options` go to the reference's `generate_*` method."""
    greedy = {"do_sample": False, "subtalker_dosample": False, "max_new_tokens": frames + 1}  # the last makes no frame
    answer = stock.call("speak", folder, text=text, **greedy, **options)
    return answer["codes"][0], answer["samples"][0]


def recording(seconds, seed=0):
    """Returns a voice to clone, at 24 kHz: a tone with some noise, whose pitch and loudness change every 50 ms."""
    random = np.random.default_rng(seed)
    count = int(seconds * SAMPLE_RATE)
    steps = np.arange(count) // (SAMPLE_RATE // 20)
    pitch = random.uniform(80, 2000, steps[-1] + 1)[steps]
    loudness = random.uniform(0.05, 0.7, steps[-1] + 1)[steps]
    tone = np.sin(2 * np.pi * np.cumsum(pitch) / SAMPLE_RATE)
    return (loudness * (tone + random.uniform(-0.3, 0.3, count))).astype(np.float32)


@cache  # Such a file has the time at which it was written, so a second one would count as another recording.
def recording_file(*arguments):
    return audio_file(recording(*arguments), SAMPLE_RATE, subtype="FLOAT")


@dataclass(frozen=True)
class Ask:
    """One request, in our parameters. The reference gets the same under its own names."""

    checkpoint: str
    text: str
    parameters: dict = field(default_factory=dict)
    clone: tuple = ()  # the arguments of `recording`
    frames: int = 20

    def but(self, **parameters):
        return replace(self, parameters=self.parameters | parameters)

    def stock(self, stock, folders):
        names = {"voice": "speaker", "instructions": "instruct"}
        options = {names.get(name, name): value for name, value in self.parameters.items()}
        if self.clone:
            options["ref_audio"] = (recording(*self.clone), SAMPLE_RATE)
        codes, samples = greedy_speech(stock, folders[self.checkpoint], self.text, self.frames, **options)
        # The reference cuts a cloned voice's recording off the audio at a rounded place, which may be a sample early.
        return codes.tolist(), samples[len(samples) - len(codes) * FRAME_SAMPLES :]

    def file(self):
        return recording_file(*self.clone)

    def options(self):
        return {"verbatim": True, "temperature": 0, "max_audio_tokens": self.frames, **self.parameters}

    def submit(self, pipeline, tensors=(), **options):
        tensors = dict(tensors) | {"ref_audio": [base64.b64encode(self.file())] if self.clone else []}
        return pipeline.submit(self.text, stream=True, tensors=tensors, **self.options() | options)


LONG = "the old dog by the green house, don't... 你好世界，café 12 in the light rain\n\n on a blue tree"  # noqa: RUF001
SAID = "a red cat on the old tree by the blue house in the light rain"
ASKS = {
    "speaker": Ask("custom_voice", "a red cat on the old tree", {"voice": "Ryan"}),
    "language": Ask("custom_voice", LONG, {"voice": "serena", "language": "English"}, frames=40),
    "instructed": Ask("custom_voice", "a red cat", {"voice": "aiden", "instructions": "in the old light"}),
    "dialect": Ask("custom_voice", "你好", {"voice": "eric", "language": "Chinese"}),
    "dialect by default": Ask("custom_voice", "你好", {"voice": "dylan"}, frames=5),
    "no dialect": Ask("custom_voice", "a dog", {"voice": "eric", "language": "english"}, frames=5),
    "streaming": Ask("custom_voice", LONG, {"voice": "ryan", "non_streaming_mode": False}, frames=50),
    "one token": Ask("custom_voice", "a", {"voice": "ryan", "non_streaming_mode": False}, frames=5),
    "line break first": Ask("custom_voice", "\na cat", {"voice": "ryan"}, frames=5),
    "0.6B": Ask("custom_voice_0b6", "a red cat on the old tree", {"voice": "ryan", "instructions": "old"}, frames=40),
    "design": Ask("voice_design", "a red cat", {"instructions": "an old dog in the rain", "language": "german"}),
    "no design": Ask("voice_design", "a red cat", {"instructions": ""}, frames=5),
    "design, streaming": Ask("voice_design", LONG, {"instructions": "light", "non_streaming_mode": False}, frames=40),
    "clone": Ask("base", "a green house", {"ref_text": SAID}, (2.5, 0)),
    "clone, long text": Ask("base", LONG, {"ref_text": "a cat", "language": "french"}, (1.03, 1), frames=40),
    "clone, not streaming": Ask("base", "a dog", {"ref_text": SAID, "non_streaming_mode": True}, (1.5, 2)),
    "x-vector": Ask("base", LONG, {"x_vector_only_mode": True, "ref_text": SAID}, (2.5, 0)),
    "x-vector, not streaming": Ask("base", "a dog", {"x_vector_only_mode": True, "non_streaming_mode": True}, (1, 3)),
}


def assert_same_samples(ours, expected):
    assert len(ours) == len(expected)
    assert np.abs(ours - expected).max() < 1e-4
