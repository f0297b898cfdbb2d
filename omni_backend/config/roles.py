"""What a stage can do, and which stage can follow which."""

from enum import Enum


class Role(Enum):
    GENERATE = "generate"  # reads the prompt and writes text
    PREFILL = "prefill"  # reads the prompt and hands its pages on
    DECODE = "decode"  # takes pages and writes text
    DENOISE = "denoise"  # takes pages or tensors, and draws
    DRAW = "draw"  # reads the prompt and draws, without pages
    ENCODE = "encode"  # reads the prompt and any images, and hands their tensors on
    DIFFUSE = "diffuse"  # takes those tensors, and hands the finished latents on
    RENDER = "render"  # takes latents, and gives the image or the video
    TRANSCRIBE = "transcribe"  # hears audio, and gives its words
    SPEAK = "speak"  # takes text and gives audio
    TALK = "talk"  # takes a language model's embeddings and writes a codec's codes
    VOCODE = "vocode"  # takes codes and gives audio

    @property
    def produces(self) -> bool:
        """Pages, for the next stage. Tensors travel in pages too."""
        return self in (Role.PREFILL, Role.ENCODE, Role.DIFFUSE)

    @property
    def consumes(self) -> bool:
        return self in (Role.DECODE, Role.DENOISE, Role.DIFFUSE, Role.RENDER)

    @property
    def paged(self) -> bool:
        return self not in (Role.DRAW, Role.TRANSCRIBE, Role.SPEAK, Role.VOCODE)


KV, CHUNKS, TEXT, TENSORS = "kv", "chunks", "text", "tensors"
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
FIRST = (Role.DRAW, Role.ENCODE, Role.GENERATE, Role.PREFILL, Role.TRANSCRIBE, Role.SPEAK)
LAST = (Role.DRAW, Role.RENDER, Role.GENERATE, Role.DECODE, Role.DENOISE, Role.TRANSCRIBE, Role.SPEAK, Role.VOCODE)

# Each kind of pipeline, with the stages that it has unless a file names its own.
KINDS = {
    "image": {"ar": Role.PREFILL, "diffusion": Role.DENOISE},
    "text": {"ar": Role.GENERATE},
    "text-split": {"prefill": Role.PREFILL, "decode": Role.DECODE},
    "speech": {"asr": Role.TRANSCRIBE, "ar": Role.GENERATE, "tts": Role.SPEAK},
    "video": {"ar": Role.PREFILL, "diffusion": Role.DENOISE},
}
DRAWING = ("image", "video")  # which the same stages can make


def kind_of(roles: list[Role]) -> str:
    if {Role.DENOISE, Role.DRAW, Role.RENDER} & set(roles):
        return "image"
    if {Role.TRANSCRIBE, Role.SPEAK, Role.VOCODE} & set(roles):
        return "speech"
    return "text-split" if Role.DECODE in roles else "text"
