"""Reads the language that a request names."""

from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE


def language_code(language: str) -> str:
    """Returns the code for a language's English name, code or locale, as `pt` for `Portuguese` or `pt_BR`."""
    name = language.lower()
    return str(TO_LANGUAGE_CODE.get(name) or name.replace("_", "-").partition("-")[0])
