"""Checks the setting `default_sampling_params` at start, and uses it to fill in what a request leaves out."""

from collections.abc import Collection, Mapping
from typing import Any

from omni_backend.config import structured
from omni_backend.config.fields import Check

SETTING = "default_sampling_params"
# How a client asks for as many tokens as the server allows. The gateway sends it for a chat that has no limit.
UNLIMITED = {"max_tokens": 1 << 20, "fit_max_tokens": True}

# These choose what a request does, or the shape of its answer, so a default would break clients that do not expect it.
ONLY_IN_A_REQUEST = (
    "add_generation_prompt",
    "consent",
    "continue_final_message",
    "delete_voice",
    "describe",
    "fit_max_tokens",
    "list_inputs",
    "list_voices",
    "load_lora",
    "logprobs",
    "modalities",
    "n",
    "num_previews",
    "output_format",
    "place_images",
    "preview_every",
    "profile",
    "prompt_logprobs",
    "prompt_token_ids",
    "segment_index",
    "speaker_description",
    "store_voice",
    "timestamps",
    "tokenize",
    "tool_choice",
    "tools",
    "transcribe",
    "translate",
    "unload_lora",
    "validate_only",
    "verbatim",
)
FORMS = ("response_format", "structured_outputs")
# Each group's parameters exclude one another, so a request that gives one gets no default for the others.
ALTERNATIVES = (FORMS, ("think", "recaption"), ("seconds", "num_frames"))


def default_checks(request_checks: Mapping[str, Check], of_functions: Collection[str]) -> dict[str, Check]:
    """Turns the checks of parameters into those of defaults, which keep the form that a request would send.

    The parameters `of_functions` reach no model, so each may have a default, whatever its name.
    """
    checks = {name: _kept_as_json(check) for name, check in request_checks.items()}
    refusals = dict.fromkeys(ONLY_IN_A_REQUEST, _refuse) | {"ref_text": _refuse_transcript}
    return checks | {name: refuse for name, refuse in refusals.items() if name in checks and name not in of_functions}


def _kept_as_json(check: Check) -> Check:
    def keep(value: object) -> object:
        checked = check(value)
        return checked if isinstance(checked, bool | int | float) else value

    return keep


def _refuse(value: object) -> None:
    raise ValueError("can have no default, since it changes what a request does or the shape of its answer")


def _refuse_transcript(value: object) -> None:
    raise ValueError("can have no default, since it fits only one recording; store it with that voice")


def with_defaults(own: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Adds the defaults to a request's own parameters, whose values have been checked. The request's own win."""
    own = {name: value for name, value in own.items() if value is not None}
    defaults = dict(defaults)
    for group in ALTERNATIVES:
        if any(own.get(name) for name in group):
            defaults = _without(defaults, *group)
    if own.get("tools") or own.get("continue_final_message"):
        defaults = _without(defaults, *FORMS)
    if "load_lora" in own:  # there `lora` is the name to keep the adapter under
        defaults = _without(defaults, "lora")
    if "max_tokens" in defaults and UNLIMITED.items() <= own.items():
        del own["max_tokens"]

    merged = defaults | own
    if "chat_template_kwargs" in defaults and "chat_template_kwargs" in own:
        variables = structured.document(defaults["chat_template_kwargs"])
        merged["chat_template_kwargs"] = variables | structured.document(own["chat_template_kwargs"])
    return merged


def _without(values: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in names}
