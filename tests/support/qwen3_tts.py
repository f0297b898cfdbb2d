"""Small random Qwen3-TTS checkpoints in the published layout, and what `qwen-tts` makes of them."""

import numpy as np

from omni_backend.bench.published_tts import SAMPLE_RATE, qwen3_tts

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
