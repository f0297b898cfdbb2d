"""Declares the sampling parameters and their limits. A value of None leaves the choice to the model family."""

import functools
from typing import Annotated

from msgspec import Struct

from omni_backend.config import structured
from omni_backend.config.fields import Check, boolean, checks_of, choice, integer, number, text
from omni_backend.config.structured import StructuredOutput, ToolChoice
from omni_backend.config.voice_admin import MAX_NAME_BYTES, voice_name
from omni_backend.errors import shown

MAX_PROMPT_BYTES = 1 << 20
MAX_TIMEOUT = 86_400
MAX_SIDE = 4096
MAX_FRAMES = 1001
MAX_VIDEO_PIXELS = 1 << 28  # summed over all frames, which allows 291 frames at 1280x720
MAX_LOSSLESS_PIXELS = 1 << 26
MAX_BIASES = 1024
MAX_STOP_STRINGS = 16
MAX_STOP_BYTES = 256
MAX_VOICE_TEXT_BYTES = 8192
MAX_TOKEN_ID = 2**31 - 1
MAX_TEXTS = 2048  # in one request for embeddings, as in OpenAI's API
# The parameters of an image request that apply only to the text that it may generate.
FOR_TEXT = ("max_tokens", "temperature", "top_p", "top_k", "logprobs")


def _stop_strings(value: object) -> tuple[str, ...]:
    strings = value if isinstance(value, list) else [value]
    if len(strings) > MAX_STOP_STRINGS or "" in strings:
        raise ValueError(f"must be a string or a list of at most {MAX_STOP_STRINGS} strings, none of them empty")
    return tuple(map(text(MAX_STOP_BYTES), strings))


def _token_ids(max_count: int) -> Check:
    def check(value: object) -> tuple[int, ...]:
        tokens = structured.document(value)
        if not isinstance(tokens, list) or len(tokens) > max_count or not all(map(_is_token_id, tokens)):
            raise ValueError(f"must be a list of at most {max_count} token ids")
        return tuple(tokens)

    return check


def _token_id_lists(value: object) -> tuple[tuple[int, ...], ...]:
    lists = structured.document(value)
    if not isinstance(lists, list) or len(lists) > MAX_TEXTS or not all(isinstance(each, list) for each in lists):
        raise ValueError(f"must be a list of at most {MAX_TEXTS} lists of token ids")
    return tuple(map(_token_ids(1 << 20), lists))


def _is_token_id(value: object) -> bool:
    return type(value) is int and 0 <= value <= MAX_TOKEN_ID


def _logit_bias(value: object) -> tuple[tuple[int, float], ...]:
    biases = structured.document(value)
    if not isinstance(biases, dict) or len(biases) > MAX_BIASES:
        raise ValueError(f"must map at most {MAX_BIASES} token ids to numbers")
    check_token = integer(0, MAX_TOKEN_ID)
    check_bias = number(-100, 100)
    checked = {check_token(token): check_bias(bias) for token, bias in biases.items()}
    return tuple(checked.items())


def _modalities(*known: str) -> Check:
    def check(value: object) -> tuple[str, ...]:
        names = value.split(",") if isinstance(value, str) else value
        if not isinstance(names, list) or not names or any(name not in known for name in names):
            raise ValueError(f"must be a list of {', '.join(known)} or both, not {shown(value)}")
        return tuple(names)

    return check


class CommonParams(Struct, frozen=True, tag=True, omit_defaults=True):
    seed: Annotated[int | None, integer(0, 2**64 - 1)] = None
    n: Annotated[int, integer(1, 16)] = 1
    priority: Annotated[int, integer(-(2**31), 2**31 - 1)] = 0
    timeout: Annotated[float | None, number(0, MAX_TIMEOUT, above=True)] = None
    cache_salt: Annotated[str, text(1024)] = ""
    profile: Annotated[bool, boolean] = False
    lora: Annotated[str | None, text(64)] = None


class TextParams(CommonParams, frozen=True):
    max_tokens: Annotated[int, integer(1, 1 << 20)] = 16
    fit_max_tokens: Annotated[bool, boolean] = False
    min_tokens: Annotated[int, integer(0, 1 << 20)] = 0
    temperature: Annotated[float, number(0, 100)] = 1.0
    top_p: Annotated[float, number(0, 1)] = 1.0
    top_k: Annotated[int, integer(-1, 2**31 - 1)] = 0
    min_p: Annotated[float, number(0, 1)] = 0.0
    stop: Annotated[tuple[str, ...], _stop_strings] = ()
    ignore_eos: Annotated[bool, boolean] = False
    logprobs: Annotated[int | None, integer(0, 20)] = None
    presence_penalty: Annotated[float, number(-2, 2)] = 0.0
    frequency_penalty: Annotated[float, number(-2, 2)] = 0.0
    repetition_penalty: Annotated[float, number(0.01, 100)] = 1.0
    logit_bias: Annotated[tuple[tuple[int, float], ...], _logit_bias] = ()
    stop_token_ids: Annotated[tuple[int, ...], _token_ids(256)] = ()
    include_stop_str_in_output: Annotated[bool, boolean] = False
    skip_special_tokens: Annotated[bool, boolean] = True
    prompt_logprobs: Annotated[int | None, integer(0, 20)] = None
    prompt_token_ids: Annotated[tuple[int, ...], _token_ids(1 << 20)] = ()
    add_special_tokens: Annotated[bool | None, boolean] = None
    truncate_prompt_tokens: Annotated[int | None, integer(-1, 1 << 24)] = None
    response_format: Annotated[StructuredOutput | None, structured.response_format] = None
    structured_outputs: Annotated[StructuredOutput | None, structured.structured_outputs] = None
    # The rest apply only to a request with messages.
    tools: Annotated[str, structured.tools] = ""
    tool_choice: Annotated[ToolChoice, structured.tool_choice] = ToolChoice()
    parallel_tool_calls: Annotated[bool, boolean] = True
    separate_reasoning: Annotated[bool, boolean] = False
    chat_template_kwargs: Annotated[str, structured.json_object] = "{}"
    add_generation_prompt: Annotated[bool, boolean] = True
    continue_final_message: Annotated[bool, boolean] = False
    truncation: Annotated[str, choice("auto", "disabled")] = "disabled"

    @property
    def form(self) -> StructuredOutput | None:
        """Returns the constraint on the output, from whichever of the two parameters has one."""
        return self.response_format or self.structured_outputs


class ImageParams(CommonParams, frozen=True):
    height: Annotated[int | None, integer(16, MAX_SIDE)] = None
    width: Annotated[int | None, integer(16, MAX_SIDE)] = None
    num_inference_steps: Annotated[int | None, integer(1, 1000)] = None
    guidance_scale: Annotated[float | None, number(0, 100)] = None
    img_guidance_scale: Annotated[float | None, number(0, 100)] = None
    true_cfg_scale: Annotated[float | None, number(0, 100)] = None
    negative_prompt: Annotated[str | None, text(MAX_PROMPT_BYTES)] = None
    strength: Annotated[float | None, number(0, 1, above=True)] = None
    lora_scale: Annotated[float | None, number(-10, 10)] = None
    max_input_image_size: Annotated[int | None, integer(16, 1024)] = None
    place_images: Annotated[bool, boolean] = False
    step_cache_threshold: Annotated[float, number(0, 1)] = 0.0
    think: Annotated[bool, boolean] = False
    recaption: Annotated[bool, boolean] = False
    modalities: Annotated[tuple[str, ...], _modalities("image", "text")] = ("image",)
    system_prompt: Annotated[str | None, text(MAX_PROMPT_BYTES)] = None
    max_tokens: Annotated[int | None, integer(1, 1 << 20)] = None
    temperature: Annotated[float | None, number(0, 100)] = None
    top_p: Annotated[float | None, number(0, 1)] = None
    top_k: Annotated[int | None, integer(-1, 2**31 - 1)] = None
    logprobs: Annotated[int | None, integer(0, 20)] = None
    flow_shift: Annotated[float | None, number(0, 100, above=True)] = None
    preview_every: Annotated[int, integer(0, 1000)] = 0
    num_previews: Annotated[int, integer(0, 16)] = 0
    output_format: Annotated[str, choice("png", "jpeg", "webp")] = "png"

    @property
    def answers(self) -> bool:
        """Tells whether the request asks for text alone, and no image."""
        return "image" not in self.modalities

    @property
    def writes(self) -> bool:
        """Tells whether the model generates text, before the image or in place of it."""
        return self.think or self.recaption or self.answers


class VideoParams(ImageParams, frozen=True):
    num_frames: Annotated[int | None, integer(1, MAX_FRAMES)] = None
    seconds: Annotated[float | None, number(0, 600, above=True)] = None
    fps: Annotated[float | None, number(1, 120)] = None
    guidance_scale_2: Annotated[float | None, number(0, 100)] = None
    output_format: Annotated[str, choice("mp4", "webm", "apng")] = "mp4"


class StoredVoice(Struct, frozen=True, omit_defaults=True):
    """Holds what the public model found in its folder under the name in a request's `voice`."""

    recording: bytes = b""
    ref_text: str = ""
    problem: str = ""  # why the voice's file cannot be used


class SpeechParams(TextParams, frozen=True):
    max_tokens: Annotated[int, integer(1, 1 << 20)] = 256
    voice: Annotated[str | None, text(MAX_NAME_BYTES)] = None
    stored_voice: StoredVoice | None = None  # A runner never gets it, but `ref_audio` and `ref_text` in its place.
    speed: Annotated[float, number(0.25, 4)] = 1.0
    voice_temperature: Annotated[float | None, number(0, 2)] = None
    max_audio_tokens: Annotated[int | None, integer(1, 1 << 20)] = None
    instructions: Annotated[str, text(MAX_VOICE_TEXT_BYTES)] = ""
    task_type: Annotated[str | None, choice("CustomVoice", "VoiceDesign", "Base")] = None
    ref_audio: bytes = b""  # a recording of the voice to clone. It comes from the input tensor of this name.
    ref_text: Annotated[str, text(MAX_VOICE_TEXT_BYTES)] = ""  # what is said in `ref_audio`
    x_vector_only_mode: Annotated[bool, boolean] = False  # clones from the speaker embedding alone
    non_streaming_mode: Annotated[bool | None, boolean] = None  # puts the whole text into the talker's prompt
    verbatim: Annotated[bool, boolean] = False
    segment_index: Annotated[int, integer(0, 1 << 20)] = 0  # its place in a `verbatim` text that is streamed in
    transcribe: Annotated[bool, boolean] = False
    language: Annotated[str | None, text(64)] = None
    translate: Annotated[bool, boolean] = False
    transcription_prompt: Annotated[str, text(8192)] = ""
    transcription_temperature: Annotated[float, number(0, 2)] = 0.0
    timestamps: Annotated[str | None, choice("segment", "word")] = None
    modalities: Annotated[tuple[str, ...], _modalities("text", "audio")] = ("text", "audio")


class EmbeddingParams(CommonParams, frozen=True):
    dimensions: Annotated[int | None, integer(1, 1 << 20)] = None
    normalize: Annotated[bool | None, boolean] = None
    use_activation: Annotated[bool, boolean] = True
    prompt_name: Annotated[str | None, text(256)] = None
    prompt_token_ids: Annotated[tuple[tuple[int, ...], ...], _token_id_lists] = ()
    truncate_prompt_tokens: Annotated[int | None, integer(-1, 1 << 24)] = None
    truncation: Annotated[str, choice("auto", "disabled")] = "auto"


Params = TextParams | ImageParams | EmbeddingParams
PARAMS_OF_KIND: dict[str, type[Params]] = {
    "text": TextParams,
    "text-split": TextParams,
    "speech": SpeechParams,
    "image": ImageParams,
    "video": VideoParams,
    "embedding": EmbeddingParams,
}

# Parameters that ask for administration, and the kinds of request that may have each. They never reach a model:
# `parse_values` turns them into messages of their own.
_ADMIN_PARAMETERS: dict[str, tuple[type[CommonParams], Check]] = {
    "describe": (CommonParams, boolean),
    "load_lora": (CommonParams, text(4096)),
    "unload_lora": (CommonParams, boolean),
    "list_inputs": (CommonParams, boolean),
    "tokenize": (TextParams, boolean),
    "list_voices": (SpeechParams, boolean),
    "store_voice": (SpeechParams, voice_name),
    "consent": (SpeechParams, text(1024)),
    "speaker_description": (SpeechParams, text(1024)),
    "delete_voice": (SpeechParams, text(MAX_NAME_BYTES)),
    "validate_only": (VideoParams, boolean),
}


@functools.cache
def request_checks(kind: type[CommonParams]) -> dict[str, Check]:
    """Returns a check for each parameter that a request of this kind may have, also for the administrative ones."""
    admin_checks = {name: check for name, (base, check) in _ADMIN_PARAMETERS.items() if issubclass(kind, base)}
    return checks_of(kind) | admin_checks
