"""Derives a command-line flag for every setting from the settings' structs. The flags are spelled as in vLLM."""

import argparse
import json
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

from omni_backend.config.fields import boolean, checks_of
from omni_backend.config.settings import PipelineConfig, StageConfig
from omni_backend.errors import StartError, shown

log = logging.getLogger(__name__)

_WITHOUT_FLAG = ("model", "role", "version")  # --model is added by hand, and the others mean something only in a file
_VLLM_ALIASES = {
    "tensor_parallel_size": ["-tp"],
    "pipeline_parallel_size": ["-pp"],
    "num_replicas": ["--data-parallel-size", "-dp"],
    "quantization": ["-q"],
}
# vLLM's flags that are usual in its command lines and not needed here, each with the reason.
_NEEDLESS_SWITCHES = {
    "omni": "the checkpoint tells which stages it has",
    "trust_remote_code": "no code from a checkpoint is run",
    "enable_auto_tool_choice": "a model may always choose to call a tool",
    "enable_chunked_prefill": "long prompts are always read in chunks",
    "enable_lora": "lora_modules and lora_folder turn adapters on",
}
_NEEDLESS_OPTIONS = {
    "tool_call_parser": "the format of tool calls follows from the chat template",
    "reasoning_parser": "the format of reasoning follows from the chat template",
}


class _Override(argparse.Action):
    """Adds a setting to the list that `--set` fills, so that the last one on the command line wins."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        override = f"{self.option_strings[0]}={self.text_of(values, option_string)}"
        namespace.set = [*namespace.set, override]

    def text_of(self, values: Any, flag: str) -> str:
        return values


class _Switch(_Override, argparse.BooleanOptionalAction):
    def text_of(self, values: Any, flag: str) -> str:
        return "false" if flag.startswith("--no-") else "true"


class _Names(_Override):
    def text_of(self, values: Sequence[str], flag: str) -> str:
        return json.dumps(values, ensure_ascii=False)


class _Adapters(_Override):
    """Takes each adapter in either of vLLM's forms: NAME=PATH, or a JSON object with `name` and `path`."""

    def text_of(self, values: Sequence[str], flag: str) -> str:
        return json.dumps(dict(map(self._name_and_path, values)), ensure_ascii=False)

    def _name_and_path(self, value: str) -> tuple[str, str]:
        try:
            if value.startswith("{"):
                adapter = json.loads(value)
                return str(adapter["name"]), str(adapter["path"])
            name, path = value.split("=", 1)
        except (ValueError, KeyError):
            raise argparse.ArgumentError(self, f"expected NAME=PATH, not {shown(value)}") from None
        return name, path


class _Needless(argparse.Action):
    """Warns that the flag has no effect. Its `const` is the reason."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        log.warning("%s has no effect: %s", self.option_strings[0], self.const)


def settings_parser() -> argparse.ArgumentParser:
    """Makes a parser whose result has `model`, and `set`, which is the list of overrides for `open_pipeline`."""
    parser = argparse.ArgumentParser(add_help=False)
    group = parser.add_argument_group("settings", "The manual's page settings.md describes each.")
    group.add_argument("--model", metavar="ID_OR_FOLDER", help="the checkpoint; its family is detected")
    group.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="a setting by its dotted key, as for one stage"
    )
    for setting in setting_names():
        _add_flag(group, setting, _VLLM_ALIASES.get(setting, []), **_options_for(setting))
    for name, reason in _NEEDLESS_SWITCHES.items():
        _add_flag(group, name, [], action=_Needless, const=reason, nargs=0, help=argparse.SUPPRESS)
    for name, reason in _NEEDLESS_OPTIONS.items():
        _add_flag(group, name, [], action=_Needless, const=reason, help=argparse.SUPPRESS)
    return parser


def setting_names() -> list[str]:
    """Lists the settings that have a flag."""
    names = {*PipelineConfig.__struct_fields__, *StageConfig.__struct_fields__}
    return sorted(names.difference(_WITHOUT_FLAG))


def _options_for(setting: str) -> dict[str, Any]:
    check = (checks_of(PipelineConfig) | checks_of(StageConfig)).get(setting)
    if setting == "served_model_name":
        return {"action": _Names, "nargs": "+", "metavar": "NAME"}
    if setting == "lora_modules":
        return {"action": _Adapters, "nargs": "+", "metavar": "NAME=PATH"}
    if check is boolean:
        return {"action": _Switch}
    return {"action": _Override, "metavar": "VALUE" if check else "JSON"}


def _add_flag(group: argparse._ArgumentGroup, name: str, aliases: Sequence[str], **options: Any) -> None:
    group.add_argument("--" + name.replace("_", "-"), *aliases, default=argparse.SUPPRESS, **options)


def with_dashes(arguments: Sequence[str]) -> list[str]:
    """Rewrites flags that are spelled with underscores, such as `--max_model_len`, which vLLM takes too."""
    rewritten = list(arguments)
    for index, argument in enumerate(arguments):
        if argument == "--":
            break
        flag, equals, value = argument.partition("=")
        if flag.startswith("--") and " " not in flag:
            rewritten[index] = flag.replace("_", "-") + equals + value
    return rewritten


def as_flags(settings: Mapping[str, Any]) -> list[str]:
    """Turns settings that are Python values into flags. A name that is no setting is left for `--set` to refuse."""
    flags = []
    for name, value in settings.items():
        flag = "--" + name.replace("_", "-")
        if value is None:
            continue
        if name in _NEEDLESS_SWITCHES:
            flags.append(flag)
        elif name in _NEEDLESS_OPTIONS or any(flag in aliases for aliases in _VLLM_ALIASES.values()):
            flags.append(f"{flag}={value}")
        else:
            flags.append(f"--set={name}={_as_yaml(name, value)}")
    return flags


def _as_yaml(name: str, value: Any) -> str:
    if name == "devices" and isinstance(value, list | tuple):
        value = ",".join(map(str, value))
    try:
        return json.dumps(value, ensure_ascii=False, default=os.fspath)
    except (TypeError, ValueError):
        raise StartError(f"{name}: must be made of strings, numbers, lists and dicts, not {shown(value)}") from None
