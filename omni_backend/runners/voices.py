"""Chooses a built-in voice by its name, or by one of OpenAI's."""

from collections.abc import Sequence

from omni_backend.config.params import SpeechParams
from omni_backend.errors import invalid, shown, warn

# These names take the model's voices in turn. In this order, each default voice gets the names that sound like it.
OPENAI_VOICES = "alloy echo fable nova onyx shimmer coral ash sage marin cedar ballad verse".split()  # noqa: SIM905
_FOR_CLONED_AND_DESIGNED_VOICES = ("task_type", "ref_text", "x_vector_only_mode", "non_streaming_mode")


def choose_voice(name: str | None, voices: Sequence[str]) -> str:
    """Returns the voice with this name. The first voice is the default."""
    voice = voices[0] if name is None else find_voice(name, voices)
    if voice is None:
        raise invalid("voice", f"there is none named {shown(name)}; the voices are {', '.join(voices)}")
    return voice


def find_voice(name: str, voices: Sequence[str]) -> str | None:
    for voice in voices:
        short_name = voice.lower().split("-")[1:2]  # Piper's en_US-john-medium is also called john
        if name.lower() in (voice.lower(), *short_name):
            return voice
    if voices and name.lower() in OPENAI_VOICES:
        return voices[OPENAI_VOICES.index(name.lower()) % len(voices)]
    return None


def warn_of_unused_style(params: SpeechParams) -> None:
    """Warns of the parameters that mean nothing to a model whose voices each have one style and one language."""
    if params.instructions:
        warn("instructions", "has no effect: this model's voices have one speaking style")
    if params.language and params.verbatim:  # Without `verbatim`, it may be meant for a transcription.
        warn("language", "has no effect: this model's voices cannot be given a language")
    for name in _FOR_CLONED_AND_DESIGNED_VOICES:
        if getattr(params, name):
            warn(name, "has no effect: this model has only its built-in voices")
