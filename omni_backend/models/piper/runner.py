"""Synthesizes speech with Piper's voices."""

import json
import re
import unicodedata
from pathlib import Path
from typing import Any, NamedTuple

import onnxruntime
from piper import PiperConfig, PiperVoice, SynthesisConfig

from omni_backend.config.params import SpeechParams
from omni_backend.config.roles import Role
from omni_backend.config.settings import StageConfig
from omni_backend.errors import invalid
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.media.audio import at_speed, to_pcm
from omni_backend.messages import AudioOutput
from omni_backend.models.piper.amounts import Amounts, locale_of
from omni_backend.models.piper.files import voice_files
from omni_backend.ops.device import Placement
from omni_backend.runners.speech import SpeechRunner
from omni_backend.runners.voices import choose_voice, warn_of_unused_style

MAX_PHONEMES = 400  # per forward pass, whose memory grows with the square of the length
# Every voice can read letters whose Unicode name starts with one of these words.
COMMON_SCRIPTS = frozenset({"LATIN", "MASCULINE", "FEMININE", "MODIFIER", "MICRO"})


class Voice(NamedTuple):
    name: str
    model: PiperVoice
    style: SynthesisConfig
    speed: float  # applied to the audio afterwards, since durations are not proportional to Piper's length_scale


def _script(letter: str) -> str:
    """Returns the letter's writing system, which is the first word of its Unicode name."""
    name = unicodedata.name(letter, "").partition(" ")[0]
    return "CJK" if name in ("HIRAGANA", "KATAKANA", "KATAKANA-HIRAGANA", "IDEOGRAPHIC") else name


class Speaker(SpeechRunner):
    """Runs a `speak` stage."""

    def __init__(self, files: dict[str, Path], threads: int, config: StageConfig) -> None:
        super().__init__(config)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # the language model needs the cores
        options.add_session_config_entry("session.set_denormal_as_zero", "1")
        self._voices: dict[str, PiperVoice] = {}
        self._languages: dict[str, dict[str, Any]] = {}
        self._amounts: dict[str, Amounts] = {}
        for name, path in files.items():
            session = onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
            voice_config = json.loads(Path(f"{path}.json").read_bytes())
            voice = PiperVoice(session, PiperConfig.from_dict(voice_config))
            language = voice_config.get("language") or {}
            self._voices[name] = voice
            self._languages[name] = language
            locale = locale_of(language.get("code") or voice.config.espeak_voice)
            if locale:
                self._amounts[name] = Amounts(locale)
        self.voices = list(self._voices)
        for voice in self._voices.values():  # warms up, and fails now if a voice cannot work
            voice.phoneme_ids_to_audio(voice.phonemes_to_ids(voice.phonemize("a")[0]))

    def voice(self, params: SpeechParams) -> Voice:
        if params.max_audio_tokens is not None:
            raise invalid("max_audio_tokens", "a Piper voice has no tokens; max_tokens bounds the text")
        warn_of_unused_style(params)
        name = choose_voice(params.voice, self.voices)
        voice = self._voices[name]
        noise = params.voice_temperature or 0.0  # off by default, since onnxruntime's noise cannot be seeded
        style = SynthesisConfig(
            noise_scale=voice.config.noise_scale * noise,
            noise_w_scale=voice.config.noise_w_scale * noise,
        )
        return Voice(name, voice, style, params.speed)

    def unreadable(self, voice: Voice, text: str) -> tuple[float, str]:
        """Returns the share of the text's letters that the voice cannot read, and the cause.

        The voice cannot pronounce a letter of another script. It would describe the letter instead.
        """
        language = self._languages[voice.name]
        if text.isascii() or not language.get("name_native"):
            return 0.0, ""
        known = COMMON_SCRIPTS | {_script(letter) for letter in language["name_native"]}
        foreign = [_script(letter) not in known for letter in text if letter.isalpha()]
        cause = f"the voice {voice.name} speaks {language.get('name_english')}, and cannot read another script"
        return sum(foreign) / max(len(foreign), 1), cause

    def speak(self, voice: Voice, text: str) -> AudioOutput:
        model = voice.model
        rate = model.config.sample_rate
        if amounts := self._amounts.get(voice.name):
            text = amounts.spell(text)
        text = re.sub(r"[\[\]\x00-\x1f]", " ", text)  # Piper would read text in brackets as phonemes
        pcm_parts = []
        for phonemes in model.phonemize(text):
            for start in range(0, len(phonemes), MAX_PHONEMES):
                phoneme_ids = model.phonemes_to_ids(phonemes[start : start + MAX_PHONEMES])
                samples = model.phoneme_ids_to_audio(phoneme_ids, voice.style)
                pcm_parts.append(to_pcm(at_speed(samples, rate, voice.speed)))
        return AudioOutput(b"".join(pcm_parts), rate)


def load(checkpoint: Checkpoint, role: Role, placement: Placement, config: StageConfig) -> Speaker:
    return Speaker(voice_files(checkpoint, config.voices), placement.threads, config)
