"""Defines the roles that a stage can have. A role is a name for a declaration of inputs and outputs."""

from collections.abc import Collection, Mapping
from enum import Enum
from typing import NamedTuple

from omni_backend.config.signature import Port, Type


class Role(Enum):
    GENERATE = "generate"
    PREFILL = "prefill"
    DECODE = "decode"
    DENOISE = "denoise"
    DRAW = "draw"
    ENCODE = "encode"
    DIFFUSE = "diffuse"
    RENDER = "render"
    TRANSCRIBE = "transcribe"
    SPEAK = "speak"
    SYNTHESIZE = "synthesize"
    TALK = "talk"
    VOCODE = "vocode"
    EMBED = "embed"
    FUNCTION = "function"  # a user's Python function or class
    TRITON_MODEL = "triton_model"  # another model in the same Triton

    @property
    def is_model(self) -> bool:
        """Tells whether the stage loads a checkpoint, with one of our model families."""
        return self not in (Role.FUNCTION, Role.TRITON_MODEL)

    @property
    def produces(self) -> bool:
        """Tells whether the stage hands pages to the next stage. Tensors travel in pages too."""
        return self in (Role.PREFILL, Role.ENCODE, Role.DIFFUSE)

    @property
    def consumes(self) -> bool:
        return self in (Role.DECODE, Role.DENOISE, Role.DIFFUSE, Role.RENDER)

    @property
    def paged(self) -> bool:
        return self.is_model and self not in (Role.DRAW, Role.SPEAK, Role.VOCODE, Role.EMBED)


class Declaration(NamedTuple):
    """Lists a stage's inputs and outputs. If several of its inputs are not values, the stage takes one of them."""

    inputs: Mapping[str, Port]
    outputs: Mapping[str, Port]


def _ports(*ports: Port) -> dict[str, Port]:
    return {port.type.value: port for port in ports}


_TEXT = Port(Type.TEXT)
_STREAMED_TEXT = Port(Type.TEXT, streams=True)
_STREAMED_AUDIO = Port(Type.AUDIO, streams=True)
_OPTIONAL_IMAGE = Port(Type.IMAGE, optional=True)
_MESSAGES = Port(Type.MESSAGES)
_KV = Port(Type.KV)
_EMBEDDINGS = Port(Type.EMBEDDINGS)
_LATENTS = Port(Type.LATENTS)
_CODES = Port(Type.CODES, streams=True)
_HIDDEN_STATES = Port(Type.HIDDEN_STATES, optional=True, streams=True)
_CHAT = _ports(_TEXT, _OPTIONAL_IMAGE, Port(Type.VIDEO, optional=True), _MESSAGES)
_DIFFUSION_PROMPT = _ports(_TEXT, _OPTIONAL_IMAGE)
_IMAGE = _ports(Port(Type.IMAGE))

_DECLARATIONS = {
    Role.GENERATE: Declaration(_CHAT, _ports(_STREAMED_TEXT, _HIDDEN_STATES)),
    Role.PREFILL: Declaration(_CHAT, _ports(_KV)),
    Role.DECODE: Declaration(_ports(_KV), _ports(_STREAMED_TEXT)),
    Role.DENOISE: Declaration(_ports(_KV, _EMBEDDINGS), _IMAGE),
    Role.DRAW: Declaration(_DIFFUSION_PROMPT, _IMAGE),
    Role.ENCODE: Declaration(_DIFFUSION_PROMPT, _ports(_EMBEDDINGS)),
    Role.DIFFUSE: Declaration(_ports(_EMBEDDINGS), _ports(_LATENTS)),
    Role.RENDER: Declaration(_ports(_LATENTS), _IMAGE),
    Role.TRANSCRIBE: Declaration(_ports(Port(Type.AUDIO, optional=True), _MESSAGES), _ports(_TEXT, _MESSAGES)),
    Role.SPEAK: Declaration(_ports(_STREAMED_TEXT), _ports(_STREAMED_AUDIO)),
    Role.SYNTHESIZE: Declaration(_ports(_STREAMED_TEXT), _ports(_CODES)),
    Role.TALK: Declaration(_ports(Port(Type.HIDDEN_STATES, streams=True)), _ports(_CODES)),
    Role.VOCODE: Declaration(_ports(_CODES), _ports(_STREAMED_AUDIO)),
    Role.EMBED: Declaration(_ports(_TEXT), {"embedding": Port(Type.TENSOR, "FP32")}),
}

TEXT_ROLES = (Role.GENERATE, Role.PREFILL, Role.DECODE)
SPEECH_ROLES = (Role.SPEAK, Role.SYNTHESIZE, Role.TALK, Role.VOCODE)
TEXT_TO_SPEECH_ROLES = (Role.SPEAK, Role.SYNTHESIZE)  # the speech roles whose input is text
VOICE_ROLES = (*TEXT_TO_SPEECH_ROLES, Role.TALK)  # the speech roles that choose the voice
DIFFUSION_ROLES = (Role.DENOISE, Role.DRAW, Role.ENCODE, Role.DIFFUSE, Role.RENDER)

# The types of edges. On all but the first, data goes directly from one stage to the next.
TEXT = "text"
KV = "kv"
CHUNKS = "chunks"
TENSORS = "tensors"
HANDOFFS = {KV, TENSORS}  # the edges along which pages move
DIRECT_EDGES = {*HANDOFFS, CHUNKS}

# Each kind of pipeline, with the stages that it has unless a file names its own.
KINDS = {
    "image": {"ar": Role.PREFILL, "diffusion": Role.DENOISE},
    "text": {"ar": Role.GENERATE},
    "text-split": {"prefill": Role.PREFILL, "decode": Role.DECODE},
    "speech": {"asr": Role.TRANSCRIBE, "ar": Role.GENERATE, "tts": Role.SPEAK},
    "video": {"ar": Role.PREFILL, "diffusion": Role.DENOISE},
    "embedding": {"encoder": Role.EMBED},
}
DRAWING = ("image", "video")  # the kinds of diffusion pipeline, which have the same stages


def declaration_of(role: Role, kind: str) -> Declaration:
    """Returns what a model's stage declares, in a chain of the given kind."""
    inputs, outputs = _DECLARATIONS[role]
    if role is Role.PREFILL and kind in DRAWING:
        inputs = _DIFFUSION_PROMPT
    if kind == "video" and outputs == _IMAGE:
        outputs = _ports(Port(Type.VIDEO))
    return Declaration(inputs, outputs)


def edge_type_of(port: Port) -> str:
    """Returns the type of the edge on which an output goes directly to the next stage."""
    if port.streams:
        return CHUNKS
    return KV if port.type is Type.KV else TENSORS


def only_transcribes(roles: Collection[Role]) -> bool:
    return set(roles) == {Role.TRANSCRIBE}


def only_speaks(roles: Collection[Role]) -> bool:
    return bool(roles) and all(role in SPEECH_ROLES for role in roles)


def kind_of(roles: Collection[Role]) -> str:
    """Returns the kind of a chain of models' stages. The roles alone do not tell video from image."""
    if Role.EMBED in roles:
        return "embedding"
    if any(role in DIFFUSION_ROLES for role in roles):
        return "image"
    if any(role is Role.TRANSCRIBE or role in SPEECH_ROLES for role in roles):
        return "speech"
    return "text-split" if Role.DECODE in roles else "text"
