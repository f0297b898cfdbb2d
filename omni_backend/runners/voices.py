"""Chooses a voice by its name, or by one of OpenAI's."""

from collections.abc import Sequence

from omni_backend.errors import invalid, shown

# These names take the model's voices in turn. In this order, each default voice gets the names that sound like it.
OPENAI_VOICES = "alloy echo fable nova onyx shimmer coral ash sage marin cedar ballad verse".split()  # noqa: SIM905


def choose_voice(name: str | None, voices: Sequence[str]) -> str:
    """Returns the voice with this name. The first voice is the default."""
    if name is None:
        return voices[0]
    for voice in voices:
        short_name = voice.lower().split("-")[1:2]  # Piper's en_US-john-medium is also called john
        if name.lower() in (voice.lower(), *short_name):
            return voice
    if name.lower() in OPENAI_VOICES:
        return voices[OPENAI_VOICES.index(name.lower()) % len(voices)]
    raise invalid("voice", f"there is none named {shown(name)}; the voices are {', '.join(voices)}")
