"""Tells a file's media type from its content."""

import filetype

UNKNOWN = "application/octet-stream"
# filetype has older names for these than the gateway's responses do.
_USUAL_NAMES = {"audio/x-wav": "audio/wav", "audio/x-flac": "audio/flac"}


def media_type_of(file: bytes) -> str:
    guessed: str = filetype.guess_mime(file) or UNKNOWN
    return _USUAL_NAMES.get(guessed, guessed)
