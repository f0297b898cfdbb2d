"""Reads and fills in a stage's `prompt`, such as "Describe in one sentence: {text}"."""

from collections.abc import Mapping
from string import Formatter

from omni_backend.config.fields import text
from omni_backend.config.params import MAX_PROMPT_BYTES
from omni_backend.errors import shown

_ADVICE = "a field is a name in braces, such as {text}, and a brace by itself is written twice"


def prompt_template(value: object) -> str:
    """Checks the setting `prompt`."""
    template: str = text(MAX_PROMPT_BYTES)(value)
    fields_of(template)
    return template


def fields_of(template: str) -> list[str]:
    """Returns the names of a template's fields, each once."""
    try:
        parts = list(Formatter().parse(template))
    except ValueError as error:
        raise ValueError(f"{error}; {_ADVICE}") from None
    names = []
    for _, name, format_spec, conversion in parts:
        if name is None:
            continue
        if not name.isidentifier() or format_spec or conversion:
            raise ValueError(f"has the field {shown(name)}; {_ADVICE}")
        names.append(name)
    return list(dict.fromkeys(names))


def fill(template: str, texts: Mapping[str, str]) -> str:
    """Puts the texts into the template's fields. Braces inside the texts stay as they are."""
    return template.format_map(texts)
