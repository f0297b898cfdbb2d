"""Defines the messages that store and delete a voice, and what a voice may be named."""

import unicodedata

from msgspec import Struct

from omni_backend.config.fields import text
from omni_backend.errors import shown

MAX_NAME_BYTES = 64
MAX_RECORDING_BYTES = 10 << 20  # of a stored voice, as in vLLM-Omni
CANNOT_CLONE = "this model cannot clone a voice; the Base checkpoints of Qwen3-TTS can"


class StoreVoice(Struct, frozen=True, tag=True):
    """Asks the speech stage to check and encode a query's `ref_audio`, and then the public model to store it."""

    name: str
    consent: str = ""
    description: str = ""


class DeleteVoice(Struct, frozen=True):
    """Asks a public model to delete a stored voice."""

    name: str


def voice_name(value: object) -> str:
    """Checks the name under which a voice is to be stored."""
    name: str = text(MAX_NAME_BYTES)(value)
    is_plain = name.isprintable() and name == name.strip() and "/" not in name and "\\" not in name
    if not (name and is_plain) or name.startswith("."):
        rule = "printable, without a slash, a dot at the start, or a space at either end"
        raise ValueError(f"must be {rule}, not {shown(name)}")
    text(MAX_NAME_BYTES)(_folded(name))  # A letter may have more bytes in lower case.
    return name


def key_of(name: str) -> str:
    """Returns what all spellings of a name have in common. Raises ValueError if no voice can have the name."""
    return _folded(voice_name(name))


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name.lower())
