"""Defines the roles that a stage can have, and which role can follow which."""

from enum import Enum


class Role(Enum):
    GENERATE = "generate"  # prompt -> text
    PREFILL = "prefill"  # prompt -> KV pages
    DECODE = "decode"  # KV pages -> text
    DENOISE = "denoise"  # KV pages or embeddings -> image or video
    DRAW = "draw"  # prompt -> image or video, in one stage without pages
    ENCODE = "encode"  # prompt and input images -> embeddings
    DIFFUSE = "diffuse"  # embeddings -> denoised latents
    RENDER = "render"  # latents -> image or video
    TRANSCRIBE = "transcribe"  # audio -> text
    SPEAK = "speak"  # text -> audio
    TALK = "talk"  # a language model's embeddings -> a codec's codes
    VOCODE = "vocode"  # codes -> audio
    EMBED = "embed"  # texts -> embeddings, or their scores for a query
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
        return self.is_model and self not in (Role.DRAW, Role.TRANSCRIBE, Role.SPEAK, Role.VOCODE, Role.EMBED)


KV = "kv"
CHUNKS = "chunks"
TEXT = "text"
TENSORS = "tensors"
HANDOFFS = {KV, TENSORS}  # the edges along which pages move
EDGE_TYPES = {
    (Role.PREFILL, Role.DECODE): KV,
    (Role.PREFILL, Role.DENOISE): KV,
    (Role.ENCODE, Role.DENOISE): TENSORS,
    (Role.ENCODE, Role.DIFFUSE): TENSORS,
    (Role.DIFFUSE, Role.RENDER): TENSORS,
    (Role.TRANSCRIBE, Role.GENERATE): TEXT,
    (Role.TRANSCRIBE, Role.PREFILL): TEXT,
    (Role.GENERATE, Role.SPEAK): CHUNKS,
    (Role.DECODE, Role.SPEAK): CHUNKS,
    (Role.GENERATE, Role.TALK): CHUNKS,
    (Role.TALK, Role.VOCODE): CHUNKS,
}
_ALONE = (Role.DRAW, Role.GENERATE, Role.TRANSCRIBE, Role.SPEAK, Role.EMBED)  # each can be a pipeline's only stage
FIRST = (*_ALONE, Role.ENCODE, Role.PREFILL)
LAST = (*_ALONE, Role.RENDER, Role.DECODE, Role.DENOISE, Role.VOCODE)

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


def kind_of(roles: list[Role]) -> str:
    if Role.EMBED in roles:
        return "embedding"
    if {Role.DENOISE, Role.DRAW, Role.RENDER} & set(roles):
        return "image"
    if {Role.TRANSCRIBE, Role.SPEAK, Role.VOCODE} & set(roles):
        return "speech"
    return "text-split" if Role.DECODE in roles else "text"
