"""Checks a request's parameters against the kind of checkpoint, and chooses its speaker and language."""

import re

from omni_backend.config.params import SpeechParams
from omni_backend.errors import invalid, shown, warn
from omni_backend.models.qwen3_tts.talker_config import TtsConfig
from omni_backend.runners.voices import choose_voice
from omni_backend.sampling.sampler import GREEDY_BELOW

# The first is the default. In this order, most of OpenAI's names get a speaker of their sex.
SPEAKER_ORDER = ("vivian", "ryan", "aiden", "serena", "uncle_fu", "sohee", "ono_anna", "dylan", "eric")
LANGUAGE_CODES = {
    "zh": "chinese",
    "en": "english",
    "de": "german",
    "it": "italian",
    "pt": "portuguese",
    "es": "spanish",
    "ja": "japanese",
    "ko": "korean",
    "fr": "french",
    "ru": "russian",
}
AUTO = "auto"


def speakers_of(config: TtsConfig) -> list[str]:
    if config.task != "CustomVoice":
        return []
    names = config.talker.spk_id
    return [name for name in SPEAKER_ORDER if name in names] + [name for name in names if name not in SPEAKER_ORDER]


def check_task(config: TtsConfig, params: SpeechParams) -> None:
    """Refuses a request that needs another kind of checkpoint."""
    if params.task_type not in (None, config.task):
        raise invalid(
            "task_type", f"{params.task_type} needs a {params.task_type} checkpoint, and this is {config.task}"
        )
    if config.task == "Base" and not params.ref_audio:
        raise invalid("ref_audio", "is missing: a Base checkpoint has no voices, so send it or name a stored voice")


def warn_of_unused(config: TtsConfig, params: SpeechParams) -> None:
    if params.instructions and not config.takes_instructions:
        warn("instructions", "has no effect: only VoiceDesign and the 1.7B CustomVoice follow instructions")
    if params.voice and config.task == "VoiceDesign":
        warn("voice", "has no effect: a VoiceDesign checkpoint makes the voice from instructions")
    if config.task != "Base":
        for name in ("ref_text", "x_vector_only_mode"):
            if getattr(params, name):
                warn(name, "has no effect: only a Base checkpoint clones voices")
    elif not params.ref_text and not params.x_vector_only_mode:
        warn("ref_text", "is missing, so the voice is cloned from its speaker embedding alone, which is less faithful")
    if params.verbatim:
        _warn_of_text_sampling(params)


def _warn_of_text_sampling(params: SpeechParams) -> None:
    defaults = SpeechParams()
    for name in ("top_k", "top_p", "repetition_penalty"):
        if getattr(params, name) != getattr(defaults, name):
            warn(name, "has no effect on a voice, which uses the checkpoint's generation_config.json")
    if params.temperature >= GREEDY_BELOW and params.temperature != defaults.temperature:
        warn("temperature", "has no effect on a voice unless it is 0; set voice_temperature")


def choose_speaker(config: TtsConfig, params: SpeechParams) -> str | None:
    speakers = speakers_of(config)
    return choose_voice(params.voice, speakers) if speakers else None


def language_code(config: TtsConfig, params: SpeechParams, speaker: str | None) -> int | None:
    """Returns the code that tells the talker the language. With None, it goes by the text."""
    codes = config.talker.codec_language_id
    language = _language(params, [name for name in codes if "dialect" not in name])
    if speaker and language in ("chinese", AUTO):
        language = config.talker.spk_is_dialect.get(speaker) or language
    return codes.get(language)


def _language(params: SpeechParams, known: list[str]) -> str:
    """Takes a language's name, its ISO 639-1 code, or a locale such as pt-BR."""
    asked = (params.language or AUTO).lower()
    name = LANGUAGE_CODES.get(re.split("[-_]", asked)[0], asked)
    if name == AUTO or name in known:
        return name
    cause = f"the voice does not speak {shown(params.language)}; its languages are {', '.join(known)}"
    if params.verbatim:
        raise invalid("language", cause)
    warn("language", cause)  # It may be meant for the stage that transcribes the question.
    return AUTO
