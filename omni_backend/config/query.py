"""Parses a client's tensors and parameters into a typed message. No later code checks types or ranges again."""

import base64
import binascii
import re
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from omni_backend.config.chat import Message, parse_messages, with_files
from omni_backend.config.fields import FieldError, boolean, checks_of, parse_fields, parse_json
from omni_backend.config.params import (
    FOR_TEXT,
    MAX_PROMPT_BYTES,
    MAX_TEXTS,
    EmbeddingParams,
    ImageParams,
    Params,
    SpeechParams,
    TextParams,
    VideoParams,
    request_checks,
)
from omni_backend.config.request_defaults import ALTERNATIVES, with_defaults
from omni_backend.config.structured import functions_of
from omni_backend.config.values import Value
from omni_backend.config.voice_admin import MAX_RECORDING_BYTES, DeleteVoice, StoreVoice
from omni_backend.errors import shown

MAX_FILES = {"image": 8, "video": 4, "audio": 64}
MAX_FILE_BYTES = 32 << 20
MAX_TEXTS_BYTES = 8 << 20  # of all texts in one request for embeddings
MAX_VERBATIM_CHARACTERS = 4096
MAX_SESSION_ID_CHARACTERS = 256
CODE_IN_ERROR = "code_in_error"  # a request parameter that the Triton model handles, and the stages never see
# The outputs that a request asks for with an input named return_NAME.
RETURNS = ("finish_reason", "cumulative_logprob", "logprobs", "num_input_tokens", "num_output_tokens")
# The parameters for which a checkpoint may have its own defaults.
CHECKPOINT_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")

# Each of these groups of parameters has an effect on only some requests.
_FOR_CHAT = ("tools", "chat_template_kwargs", "add_generation_prompt", "continue_final_message", "truncation")
_FOR_ANSWERS = (*_FOR_CHAT, "response_format", "structured_outputs")
_FOR_EDITS = ("strength", "img_guidance_scale", "max_input_image_size")
_FOR_TRANSCRIPTION = ("translate", "transcription_prompt", "transcription_temperature", "timestamps")
_FOR_EMBEDDINGS = ("dimensions", "normalize", "prompt_token_ids")
_FOR_SCORES = ("use_activation",)
_FOR_DIFFUSION = (
    "height",
    "width",
    "num_inference_steps",
    "guidance_scale",
    "img_guidance_scale",
    "negative_prompt",
    "flow_shift",
    "recaption",
    "step_cache_threshold",
    "preview_every",
    "num_previews",
    "output_format",
    "true_cfg_scale",
    "strength",
)
_DATA_URL_PREFIX = re.compile(rb"\Adata:[\w/+.=; -]{0,64};base64,")

Inputs = Mapping[str, Sequence[object]]  # the elements of each input tensor


class LoadedAdapter(Struct, frozen=True):
    """Locates the files of an adapter that was loaded at run time."""

    folder: str
    version: str  # a hash of the files. Cached pages are keyed by it, because a name can be reused.
    copy: str = ""  # the server's private copy of the files, since those in `folder` may be overwritten


class Tokenize(Struct, frozen=True, tag=True):
    """Asks for the prompt's tokens."""


class ListVoices(Struct, frozen=True, tag=True):
    """Asks for the names of the voices."""


class ListInputs(Struct, frozen=True, tag=True):
    """Asks which combinations of inputs the model takes."""


class Validate(Struct, frozen=True, tag=True):
    """Asks each stage to check the request, and to generate nothing."""


StageAdmin = Tokenize | ListVoices | ListInputs | Validate | StoreVoice


class StageParams(Struct, frozen=True, omit_defaults=True):
    """Holds the parameters of a chain outside the pipeline's main group."""

    params: TextParams | SpeechParams | ImageParams | VideoParams | EmbeddingParams | None = None  # a model's
    given: tuple[str, ...] = ()  # as in `Query`
    arguments: dict[str, Any] = {}  # a function's


class ForGraph(Struct, frozen=True, omit_defaults=True):
    """Holds the part of a request that only the public model reads."""

    outputs: tuple[str, ...] = ()  # those that the client wants, unless it wants all
    inputs: dict[str, Value] = {}  # those for which `Query` has no other field
    stages: dict[str, StageParams] = {}  # by the name of a chain's first stage
    warnings: tuple[str, ...] = ()


class Query(Struct, frozen=True, omit_defaults=True):
    """Holds a checked request that goes through the stages."""

    params: TextParams | SpeechParams | ImageParams | VideoParams | EmbeddingParams
    seed: int  # the one in `params`, or else a random one
    prompt: str = ""
    messages: tuple[Message, ...] = ()
    images: tuple[bytes, ...] = ()
    stream: bool = False
    echo: bool = False  # whether the answer starts with the prompt
    returns: tuple[str, ...] = ()  # the outputs in RETURNS that the request asks for
    id: str = ""  # for logs and traces
    session: str = ""
    end_of_segment: bool = True
    chat: bool = False  # tells the later stages, which get no messages, that the request had some
    given: tuple[str, ...] = ()  # the parameters in CHECKPOINT_DEFAULTS that the request or the pipeline has set
    adapter: LoadedAdapter | None = None
    mask: bytes | None = None  # applies to the first image
    admin: StageAdmin | None = None  # what the stages do in place of generating
    texts: tuple[str, ...] = ()  # what an embedding pipeline embeds or scores
    rerank_query: str | None = None  # if set, each of `texts` gets a score for it, in place of an embedding
    for_graph: ForGraph | None = None
    # The kinds of file that another stage takes too. A model that cannot take them leaves them out, with a warning.
    optional_files: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        """Returns about how many bytes the query's text and files take."""
        files = sum(map(len, self.images)) + len(self.mask or b"")
        text = len(self.prompt) + sum(map(len, self.texts)) + len(self.rerank_query or "")
        for params in self.speech_params:
            files += len(params.ref_audio) + len(params.stored_voice.recording if params.stored_voice else b"")
        return text + files + sum(message.size for message in self.messages)

    @property
    def speech_params(self) -> list[SpeechParams]:
        """Returns the speech parameters of the main group, and those of the graph's other chains."""
        others = self.for_graph.stages.values() if self.for_graph else ()
        candidates = [self.params, *(own.params for own in others)]
        return [params for params in candidates if isinstance(params, SpeechParams)]

    def with_speech_params(self, change: Callable[[SpeechParams], SpeechParams]) -> "Query":
        """Returns the query with `change` applied to each of its `speech_params`."""
        query = replace(self, params=change(self.params)) if isinstance(self.params, SpeechParams) else self
        if self.for_graph is None:
            return query
        stages = dict(self.for_graph.stages)
        for stage, own in stages.items():
            if isinstance(own.params, SpeechParams):
                stages[stage] = replace(own, params=change(own.params))
        return replace(query, for_graph=replace(self.for_graph, stages=stages))

    @property
    def is_verbatim(self) -> bool:
        return isinstance(self.params, SpeechParams) and self.params.verbatim and self.admin is None

    def without_files(self, kind: str) -> "Query":
        """Returns the query without its images, its videos or its audio."""
        field = {"image": "images", "video": "videos", "audio": "audio"}[kind]
        messages = tuple(replace(message, places=(), placed_kinds=(), **{field: ()}) for message in self.messages)
        optional = tuple(other for other in self.optional_files if other != kind)
        return replace(self, images=() if kind == "image" else self.images, messages=messages, optional_files=optional)


class Describe(Struct, frozen=True):
    """Asks a public model for its pipeline's names, adapters and roles."""


class UnloadAdapter(Struct, frozen=True):
    """Asks a public model to forget an adapter that was loaded while it served."""

    name: str | None


class LoadAdapter(Struct, frozen=True):
    """Asks a public model to run a query with a new adapter, and to keep the adapter if the query succeeds."""

    path: str  # inside `lora_folder`
    query: Query  # Its parameter `lora` is the adapter's name.


ClientMessage = Query | Describe | UnloadAdapter | LoadAdapter | DeleteVoice


class RequestForm(NamedTuple):
    """Says what a pipeline expects of its requests."""

    kind: type[Params]
    defaults: Mapping[str, Any] = {}  # from `default_sampling_params`
    needs_text: bool = True
    always_chat: bool = False  # whether `text_input` is a user's message, and not a text to continue
    image_from_stage: bool = False  # whether the model gets an image even if the request has none
    video_without_chat: bool = False  # whether a stage takes the request's video, although the request is no chat


def check_defaults(kind: type[Params], defaults: Mapping[str, Any]) -> None:
    """Raises FieldError if a pipeline's `default_sampling_params` contradict one another."""
    for first, second in ALTERNATIVES:
        if defaults.get(first) and defaults.get(second):
            raise FieldError(second, f"give it or {first}, not both")
    params = kind(**parse_fields(checks_of(kind), defaults))
    if isinstance(params, TextParams):
        if "max_tokens" not in defaults:  # Then each request sets it, so min_tokens cannot be checked against it.
            params = replace(params, min_tokens=0)
        _check_text(params, chat=True, prompt="")


def parse_stage_params(form: RequestForm, own: Mapping[str, Any], stream: bool, optional: Collection[str]) -> Params:
    """Parses and checks the parameters of a model that gets its prompt from the pipeline's graph."""
    parse_fields(checks_of(form.kind), own)
    params = _apply_defaults(form, own, optional, chat=True, has_image=form.image_from_stage)
    if isinstance(params, ImageParams):
        _check_image(params, stream)
    elif isinstance(params, TextParams):
        _check_text(params, chat=True, prompt="")
    else:
        _check_truncation(params)
    return params


def checkpoint_defaults_in(own: Mapping[str, object], defaults: Mapping[str, Any]) -> tuple[str, ...]:
    """Returns the value of `Query.given`."""
    return tuple(name for name in CHECKPOINT_DEFAULTS if own.get(name) is not None or name in defaults)


def parse_values(
    form: RequestForm, tensors: Inputs, values: dict[str, object], decoupled: bool, optional: Collection[str] = ()
) -> ClientMessage:
    """Parses and checks a request. Raises FieldError.

    `values` are its parameters. One that has no effect is refused, unless it is among the `optional` ones.
    """
    kind = form.kind
    # Triton's vLLM backend documents `stream` both as a parameter and as a tensor. The tensor wins.
    stream_parameter = parse_fields({"stream": boolean}, {"stream": values.pop("stream", None)})
    stream = _flag(tensors, "stream", default=stream_parameter.get("stream", decoupled))
    if stream and not decoupled:
        raise FieldError("stream", "this model gives one response; use the model whose name ends in _stream")
    checked = parse_fields(request_checks(kind), values)
    if checked.get("unload_lora"):
        return UnloadAdapter(checked.get("lora"))
    if checked.get("describe"):
        return Describe()
    if "delete_voice" in checked:
        return DeleteVoice(checked["delete_voice"])
    params = _params_of(kind, checked)
    if "store_voice" in checked:
        assert isinstance(params, SpeechParams)
        return _voice_to_store(params, tensors, checked)
    for name in checked.keys() & {"consent", "speaker_description"}:
        raise FieldError(name, "needs store_voice")
    admin = _stage_admin(checked)
    if isinstance(admin, ListVoices):  # It needs no prompt.
        query = Query(params, seed=0, admin=admin)
    elif isinstance(params, EmbeddingParams):
        query = _parse_texts(form, admin, tensors, values)
    else:
        query = _parse_prompted(form, params, admin, tensors, values, optional, stream=stream, decoupled=decoupled)
    if "load_lora" in checked:
        return LoadAdapter(checked["load_lora"], query)
    return query


def _params_of(kind: type[Params], checked: Mapping[str, Any]) -> Params:
    """Makes the sampling parameters, which leave out the administrative ones."""
    return kind(**{name: value for name, value in checked.items() if name in checks_of(kind)})


def _stage_admin(checked: Mapping[str, Any]) -> StageAdmin | None:
    if checked.get("list_voices"):
        return ListVoices()
    if checked.get("list_inputs"):
        return ListInputs()
    if checked.get("tokenize"):
        return Tokenize()
    if checked.get("validate_only"):
        return Validate()
    return None


def _voice_to_store(given: SpeechParams, tensors: Inputs, checked: Mapping[str, Any]) -> Query:
    """Makes the query with which the speech stage prepares to speak in a new voice."""
    recording = parse_reference(tensors)
    if not recording:
        raise FieldError("ref_audio", "is required to store a voice")
    if len(recording) > MAX_RECORDING_BYTES:
        raise FieldError("ref_audio", f"has {len(recording)} bytes, and a stored voice may have {MAX_RECORDING_BYTES}")
    ref_text = given.ref_text.strip()
    params = SpeechParams(
        verbatim=True,
        ref_audio=recording,
        ref_text=ref_text,
        x_vector_only_mode=not ref_text,
        timeout=given.timeout,
        priority=given.priority,
        cache_salt=given.cache_salt,
    )
    admin = StoreVoice(checked["store_voice"], checked.get("consent", ""), checked.get("speaker_description", ""))
    return Query(params, seed=0, messages=(Message("user", "Hello."),), chat=True, admin=admin)


def _parse_prompted(
    form: RequestForm,
    params: Params,
    admin: StageAdmin | None,
    tensors: Inputs,
    values: Mapping[str, object],
    optional: Collection[str],
    stream: bool,
    decoupled: bool,
) -> Query:
    """Parses the inputs of a request that has a prompt, and checks them against its parameters."""
    session = _session_id(tensors, params, decoupled)
    chat = "messages" in tensors or bool(session) or isinstance(params, SpeechParams) or form.always_chat
    if form.defaults or optional:
        has_image = "image" in tensors or form.image_from_stage
        params = _apply_defaults(form, values, optional, chat=chat, has_image=has_image)
    if isinstance(params, ImageParams):
        _check_image(params, stream)

    if "text_input" in tensors and "messages" in tensors:
        raise FieldError("text_input", "give it or messages, not both")
    files = {kind: parse_files(tensors, kind) for kind in MAX_FILES}
    images = files["image"]
    if files["video"] and not (chat or form.video_without_chat):
        raise FieldError("video", "needs messages, so that the chat template can place it")
    has_text = "text_input" in tensors or "messages" in tensors or "prompt_token_ids" in values
    if form.needs_text and not (has_text or files["audio"] or session):
        raise FieldError("text_input", "is required")
    if "mask" in tensors and not images:
        raise FieldError("mask", "needs an image")
    exclude_input = _flag(tensors, "exclude_input_in_output", default=stream or chat)
    if not exclude_input and (stream or chat):
        raise FieldError("exclude_input_in_output", "cannot be false in a stream or with messages")

    prompt = parse_string(tensors, "text_input") if "text_input" in tensors else ""
    messages: tuple[Message, ...] = ()
    if "messages" in tensors:
        messages = parse_messages(parse_string(tensors, "messages"), files)
    elif chat:
        messages = (with_files(Message("user", prompt), files),)
    if isinstance(params, TextParams):
        _check_text(params, chat, prompt)
    if isinstance(params, SpeechParams):
        if isinstance(admin, Tokenize) and (params.verbatim or params.transcribe):
            raise FieldError("tokenize", "cannot go with verbatim or transcribe")
        _check_speech(params, messages, session)
        is_empty = len(messages) == 1 and not (messages[0].content.strip() or messages[0].files)
        if is_empty and form.needs_text and not session:
            raise FieldError("text_input", "is empty")
    return Query(
        params,
        seed=secrets.randbits(32) if params.seed is None else params.seed,
        prompt="" if chat else prompt,
        messages=messages,
        images=() if chat else images,
        stream=stream,
        echo=not exclude_input and not isinstance(params, ImageParams),
        returns=tuple(name for name in RETURNS if _flag(tensors, f"return_{name}", default=False)),
        session=session,
        end_of_segment=_flag(tensors, "end_of_segment", default=True),
        chat=chat,
        given=checkpoint_defaults_in(values, form.defaults),
        mask=_mask(tensors),
        admin=admin,
    )


def _parse_texts(form: RequestForm, admin: StageAdmin | None, tensors: Inputs, values: Mapping[str, object]) -> Query:
    """Parses the inputs of a request to an embedding pipeline."""
    reranks = "query" in tensors
    without_effect = _FOR_EMBEDDINGS if reranks else _FOR_SCORES
    defaults = {name: value for name, value in form.defaults.items() if name not in without_effect}
    checked = parse_fields(request_checks(EmbeddingParams), with_defaults(values, defaults))
    params = _params_of(EmbeddingParams, checked)
    assert isinstance(params, EmbeddingParams)
    _refuse_non_default(params, without_effect, "cannot go with a query" if reranks else "needs a query")
    _refuse_non_default(params, ["n"], "a text has one embedding")
    _check_truncation(params)

    encoded = tensors.get("text_input", ())
    if len(encoded) > MAX_TEXTS:
        raise FieldError("text_input", f"there are {len(encoded)} texts, and the limit is {MAX_TEXTS}")
    size = sum(len(value) for value in encoded if isinstance(value, bytes))
    if size > MAX_TEXTS_BYTES:
        raise FieldError("text_input", f"the texts have {size} bytes in all, and the limit is {MAX_TEXTS_BYTES}")
    if params.prompt_token_ids and (size or params.prompt_name):
        raise FieldError("prompt_token_ids", "cannot go with text_input or prompt_name")
    if form.needs_text and not (len(encoded) or params.prompt_token_ids):
        raise FieldError("text_input", "is required")
    texts = tuple(_decoded("text_input", value) for value in encoded)
    return Query(
        params,
        seed=0,
        images=parse_files(tensors, "image"),
        mask=_mask(tensors),
        texts=() if params.prompt_token_ids else texts,
        rerank_query=parse_string(tensors, "query") if reranks else None,
        admin=admin,
    )


def _apply_defaults(
    form: RequestForm,
    own: Mapping[str, object],
    optional: Collection[str],
    chat: bool,
    has_image: bool,
) -> Params:
    """Adds the pipeline's defaults to a request's `own` parameters.

    A default or an `optional` parameter that has no effect is left out, because the checks would refuse it.
    """
    kind = form.kind
    defaults = form.defaults
    values = parse_fields(request_checks(kind), with_defaults(own, defaults))
    for name in _without_effect(_params_of(kind, values), chat, has_image):
        if own.get(name) is None or name in optional:
            values.pop(name, None)
    params = _params_of(kind, values)
    if isinstance(params, TextParams):
        if "max_tokens" in defaults and own.get("max_tokens") is None and own.get("fit_max_tokens") is None:
            params = replace(params, fit_max_tokens=True)
        if own.get("min_tokens") is None:
            params = replace(params, min_tokens=min(params.min_tokens, params.max_tokens))
    return params


def _without_effect(params: Params, chat: bool, has_image: bool) -> list[str]:
    """Lists the parameters that can have no effect on this request."""
    names: list[str] = []
    if isinstance(params, ImageParams):
        if params.answers:
            names += _FOR_DIFFUSION
        if not params.writes:
            names += FOR_TEXT
        if not has_image:
            names += _FOR_EDITS
        if not params.lora:
            names.append("lora_scale")
    elif not chat:
        names += _FOR_CHAT
    if isinstance(params, SpeechParams):
        if not params.transcribe:
            names += _FOR_TRANSCRIPTION
        if params.verbatim or params.transcribe:
            names += _FOR_ANSWERS
    return names


def _session_id(tensors: Inputs, params: Params, decoupled: bool) -> str:
    if "session_id" not in tensors:
        if "end_of_segment" in tensors:
            raise FieldError("end_of_segment", "needs a session_id")
        return ""
    session = parse_string(tensors, "session_id")
    if not 0 < len(session) <= MAX_SESSION_ID_CHARACTERS:
        raise FieldError("session_id", f"must have 1 to {MAX_SESSION_ID_CHARACTERS} characters")
    if not decoupled:
        raise FieldError("session_id", "conversations are held by the model whose name ends in _stream")
    if getattr(params, "tools", ""):
        raise FieldError("tools", "a conversation keeps only text; send the whole chat as messages")
    if params.n > 1:
        raise FieldError("n", "a turn of a conversation has one answer")
    return session


def _refuse_non_default(params: Struct, names: Sequence[str], cause: str) -> None:
    defaults = type(params)()
    for name in names:
        if getattr(params, name) != getattr(defaults, name):
            raise FieldError(name, cause)


def _check_truncation(params: TextParams | EmbeddingParams) -> None:
    if params.truncate_prompt_tokens == 0:
        raise FieldError("truncate_prompt_tokens", "must be at least 1, or -1 for as many as fit")


def _check_text(params: TextParams, chat: bool, prompt: str) -> None:
    if params.min_tokens > params.max_tokens:
        raise FieldError("min_tokens", f"{params.min_tokens} is more than max_tokens, which is {params.max_tokens}")
    if params.response_format and params.structured_outputs:
        raise FieldError("structured_outputs", "give it or response_format, not both")
    if params.prompt_token_ids and (chat or prompt):
        raise FieldError("prompt_token_ids", "give them, text_input or messages, but only one")
    _check_truncation(params)
    if not chat:
        _refuse_non_default(params, _FOR_CHAT, "needs messages")
    if params.continue_final_message and (params.form or params.tool_choice.demands):
        raise FieldError("continue_final_message", "cannot go with a demanded tool call or form, which starts anew")
    if params.tool_choice.demands and not params.tools:
        raise FieldError("tool_choice", "demands a call, and there are no tools")
    if params.tool_choice.names:
        unknown_tools = set(params.tool_choice.names) - functions_of(params.tools).keys()
        if unknown_tools:
            raise FieldError("tool_choice", f"there is no tool named {min(unknown_tools)}")


def _check_image(params: ImageParams, stream: bool) -> None:
    if params.preview_every and params.num_previews:
        raise FieldError("num_previews", "give it or preview_every, not both")
    if (params.preview_every or params.num_previews) and not stream:
        field = "num_previews" if params.num_previews else "preview_every"
        raise FieldError(field, "previews need a streamed request")
    if params.lora_scale is not None and not params.lora:
        raise FieldError("lora_scale", "needs lora")
    if isinstance(params, VideoParams) and params.seconds and params.num_frames:
        raise FieldError("seconds", "give it or num_frames, not both")
    if params.think and params.recaption:
        raise FieldError("recaption", "give it or think, not both")
    if not params.writes:
        _refuse_non_default(params, FOR_TEXT, "has no effect without think, recaption, or text alone as the modalities")
    if params.answers:
        _refuse_non_default(params, _FOR_DIFFUSION, "has no effect with text alone as the modalities")


def _check_speech(params: SpeechParams, messages: Sequence[Message], session: str) -> None:
    first = messages[0]
    if not params.transcribe:
        _refuse_non_default(params, _FOR_TRANSCRIPTION, "needs transcribe")
    if params.verbatim or params.transcribe:
        _refuse_non_default(params, _FOR_ANSWERS, "cannot go with verbatim or transcribe")
    if params.verbatim and (params.transcribe or "audio" not in params.modalities):
        raise FieldError("verbatim", "cannot go with transcribe, or with modalities without audio")
    if params.segment_index and not (params.verbatim and session):
        raise FieldError("segment_index", "needs verbatim and a session_id")
    if params.verbatim and (len(messages) > 1 or first.files):
        raise FieldError("verbatim", "speaks text_input, and takes no chat, image, video or audio")
    if params.verbatim and len(first.content) > MAX_VERBATIM_CHARACTERS:
        limit = f"the limit for verbatim is {MAX_VERBATIM_CHARACTERS}"
        raise FieldError("text_input", f"has {len(first.content)} characters, and {limit}")
    if params.transcribe and (len(messages) > 1 or first.content or first.visuals() or not first.audio or session):
        raise FieldError("transcribe", "needs audio, and takes no text, image, video or session_id")


def parameter_values(tensors: Inputs, parameters: str) -> dict[str, object]:
    """Merges the Triton request's parameters with the tensor `sampling_parameters`, which wins."""
    given = _json_object("parameters", parameters or "{}")
    values = {name: value for name, value in given.items() if not name.startswith("triton_")}
    for name in (CODE_IN_ERROR, "traceparent"):  # The Triton model acts on these.
        values.pop(name, None)
    if "sampling_parameters" in tensors:
        values |= _json_object("sampling_parameters", parse_string(tensors, "sampling_parameters"))
    return values


def _flag(tensors: Inputs, name: str, default: bool) -> bool:
    return bool(tensors[name][0]) if name in tensors else default


def _json_object(field: str, source: str) -> dict[str, object]:
    value = parse_json(field, source)
    if not isinstance(value, dict):
        raise FieldError(field, f"must be a JSON object, not {shown(value)}")
    return value


def parse_string(tensors: Inputs, name: str) -> str:
    return _decoded(name, tensors[name][0])


def _decoded(name: str, value: object) -> str:
    assert isinstance(value, bytes)  # Triton has checked the tensor's type and shape.
    if len(value) > MAX_PROMPT_BYTES:
        raise FieldError(name, f"has {len(value)} bytes, and the limit is {MAX_PROMPT_BYTES}")
    try:
        return value.decode()
    except UnicodeDecodeError as error:
        raise FieldError(name, f"is not UTF-8: {error.reason} at byte {error.start}") from None


def parse_files(tensors: Inputs, name: str) -> tuple[bytes, ...]:
    values = tensors.get(name, ())
    limit = MAX_FILES.get(name, 1)
    if len(values) > limit:
        raise FieldError(name, f"there are {len(values)}, and the limit is {limit}")
    return tuple(_file(f"{name}[{index}]", value) for index, value in enumerate(values))


def parse_reference(tensors: Inputs) -> bytes:
    """Returns the recording of the voice to clone, which is empty if the request has none."""
    if "ref_audio" not in tensors:
        return b""
    recording = _file("ref_audio", tensors["ref_audio"][0])
    if not recording:
        raise FieldError("ref_audio", "is an empty file")
    return recording


def _mask(tensors: Inputs) -> bytes | None:
    return _file("mask", tensors["mask"][0]) if "mask" in tensors else None


def _file(field: str, value: object) -> bytes:
    assert isinstance(value, bytes)
    if len(value) > MAX_FILE_BYTES:
        raise FieldError(field, f"has {len(value)} bytes, and the limit is {MAX_FILE_BYTES}")
    encoded = _DATA_URL_PREFIX.sub(b"", value).translate(None, b" \t\r\n")
    try:
        return base64.b64decode(encoded, validate=True)
    except binascii.Error as error:
        raise FieldError(field, f"is not base64 ({error}); URLs and paths are not accepted") from None
