"""Reads the settings of Qwen3-TTS's talker. transformers has no class for them."""

from dataclasses import dataclass
from typing import Any

from transformers import Qwen3Config

from omni_backend.errors import StartError, shown
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.runners.talker.sampling import TalkerSampling

# The kinds of checkpoint, by their `tts_model_type`. A request's `task_type` has these names for them.
TASKS = {"custom_voice": "CustomVoice", "voice_design": "VoiceDesign", "base": "Base"}
CODEC = "qwen3_tts_tokenizer_12hz"
MIN_FRAMES = 2

# `qwen-tts` uses these where generation_config.json has none.
_GENERATION_DEFAULTS = {
    "do_sample": True,
    "temperature": 0.9,
    "top_k": 50,
    "top_p": 1.0,
    "repetition_penalty": 1.05,
    "subtalker_dosample": True,
    "subtalker_temperature": 0.9,
    "subtalker_top_k": 50,
    "subtalker_top_p": 1.0,
    "max_new_tokens": 2048,
}


@dataclass(frozen=True, kw_only=True)
class TtsConfig:
    task: str  # one of the values of `TASKS`
    takes_instructions: bool
    talker: Any  # a Qwen3Config that also has the talker's own fields, such as `codec_bos_id` and `spk_id`
    predictor: Any
    # The text tokens that stand before the text, after it, and wherever there is no text.
    text_start: int
    text_end: int
    text_pad: int
    sampling: TalkerSampling
    max_frames: int


def read_config(checkpoint: Checkpoint) -> TtsConfig:
    config = checkpoint.read_json("config.json")
    if config.get("tokenizer_type") != CODEC:
        raise StartError(f"model: its codec is {shown(config.get('tokenizer_type'))}, and only {CODEC} is served")
    task = TASKS.get(config.get("tts_model_type", ""))
    if task is None:
        raise StartError(f"model: its tts_model_type is {shown(config.get('tts_model_type'))}, not {', '.join(TASKS)}")
    talker = _decoder_config(config["talker_config"])
    generation = _GENERATION_DEFAULTS | checkpoint.optional_json("generation_config.json")
    is_small = config.get("tts_model_size") == "0b6"
    return TtsConfig(
        task=task,
        takes_instructions=task == "VoiceDesign" or (task == "CustomVoice" and not is_small),
        talker=talker,
        predictor=_decoder_config(config["talker_config"]["code_predictor_config"]),
        text_start=config["tts_bos_token_id"],
        text_end=config["tts_eos_token_id"],
        text_pad=config["tts_pad_token_id"],
        sampling=_sampling(generation, talker.codec_eos_token_id),
        max_frames=int(generation["max_new_tokens"]) - 1,  # The reference makes no frame of its last token.
    )


def _decoder_config(saved: dict[str, Any]) -> Any:
    """Returns a transformer's settings as Qwen3's.

    The talker's config asks for M-RoPE. All three of its axes always have the same position, which is plain RoPE.
    """
    rope = {"rope_type": "default"} | (saved.get("rope_scaling") or {}) | {"rope_theta": saved["rope_theta"]}
    rope = {name: value for name, value in rope.items() if name not in ("interleaved", "mrope_section")}
    left_out = ("model_type", "rope_scaling", "rope_theta", "code_predictor_config")
    fields = {name: value for name, value in saved.items() if name not in left_out and value is not None}
    return Qwen3Config(**fields, rope_parameters=rope)


def _sampling(generation: dict[str, Any], end_code: int) -> TalkerSampling:
    return TalkerSampling(
        temperature=generation["temperature"] if generation["do_sample"] else 0.0,
        top_k=generation["top_k"],
        top_p=generation["top_p"],
        repetition_penalty=generation["repetition_penalty"],
        predictor_temperature=generation["subtalker_temperature"] if generation["subtalker_dosample"] else 0.0,
        predictor_top_k=generation["subtalker_top_k"],
        predictor_top_p=generation["subtalker_top_p"],
        min_frames=MIN_FRAMES,
        end_code=end_code,
    )
