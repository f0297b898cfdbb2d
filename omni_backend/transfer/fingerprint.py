"""Makes a stage's fingerprint, which says whose pages it can use. The first part names the checkpoint alone."""

import hashlib

_DIGITS = 16  # of each part


def fingerprint_of(checkpoint_digest: str, page_format: object) -> str:
    format_digest = hashlib.sha256(repr(page_format).encode()).hexdigest()
    return f"{checkpoint_digest[:_DIGITS]}-{format_digest[:_DIGITS]}"


def checkpoint_in(fingerprint: str) -> str:
    return fingerprint.partition("-")[0]
