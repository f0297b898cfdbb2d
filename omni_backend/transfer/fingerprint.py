"""Makes a stage's fingerprint, which must match for two stages to exchange pages.

Its first part depends only on the checkpoint.
"""

import hashlib

_DIGITS = 16  # the length of each of the two parts


def fingerprint_of(checkpoint_digest: str, page_format: object) -> str:
    format_digest = hashlib.sha256(repr(page_format).encode()).hexdigest()
    return f"{checkpoint_digest[:_DIGITS]}-{format_digest[:_DIGITS]}"


def checkpoint_in(fingerprint: str) -> str:
    return fingerprint.partition("-")[0]
