"""Parses the arguments of `omni bench`, runs a suite, and prints its figures."""

import argparse
import dataclasses
import json
import os
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NamedTuple

from omni_backend.bench.contest import Disagreement, kernel_table, table
from omni_backend.bench.options import Options
from omni_backend.config.fields import integer
from omni_backend.errors import StartError, shown


class Suite(NamedTuple):
    parts: tuple[str, ...]
    options: set[str]  # the fields of Options that have an effect on it


_SERVER = {"dtype", "device", "settings", "rounds"}
_IMAGE = {"clients", "size", "steps"}
_TEXT = {"clients", "tokens"}
SUITES = {
    "image": Suite(
        ("throughput", "latency", "mixed", "cosmos3", "flux", "qwen-image", "sdxl"),
        _SERVER | _IMAGE | {"model", "peer", "skip"},
    ),
    "text": Suite(("throughput", "latency", "adapter", "backend"), _SERVER | _TEXT | {"model", "peer", "skip"}),
    "int4": Suite(("throughput", "latency"), _SERVER | _TEXT | {"model"}),
    "speech": Suite(("first", "callers"), _SERVER | {"model", "clients", "peer"}),
    "transcription": Suite(
        ("single", "together", "long", "errors"), {"model", "clients", "settings", "rounds", "small"}
    ),
    "streamed_text": Suite((), {"rounds", "settings"}),
    "tts": Suite((), _SERVER | _TEXT | {"model", "small", "skip"}),
    "embedding": Suite(("batches", "single"), _SERVER | {"model", "clients"}),
    "host": Suite(("whole", "streamed", "gateway", "busy"), _TEXT | {"settings", "rounds", "peer"}),
    "handoff": Suite(("1", "16", "128", "1000"), {"rounds", "settings"}),
    "overhead": Suite(("image", "text"), _SERVER | _IMAGE | _TEXT),
    "gateway": Suite(("image", "text"), _SERVER | _IMAGE | _TEXT),
    "map": Suite((), _SERVER | {"model", "tokens", "prompts"}),
    "batch": Suite((), _SERVER | {"model", "tokens", "prompts"}),
    "function": Suite(("text", "small", "large"), {"rounds", "settings"}),
    "scheduler": Suite((), {"rounds"}),
    "load": Suite((), _SERVER | _IMAGE | {"model", "plot"}),
    "overload": Suite(("image", "text", "sketch"), _SERVER | _IMAGE | _TEXT),
    "interference": Suite(
        ("parts", "schemas", "compiling", "image", "prompt", "tools", "grammar", "burst"),
        _SERVER | {"peer"},
    ),
    "scaling": Suite(("prompt", "area", "concurrency", "idle"), _SERVER | _IMAGE | _TEXT),
    "replicas": Suite(("scaling", "routing", "plan"), _IMAGE | _TEXT | {"dtype", "settings", "rounds"}),
    "quality": Suite(("quantization", "steps"), {"dtype", "device", "rounds", "size", "steps", "tokens"}),
    "gpu": Suite(
        (
            "omnigen",
            "bagel",
            "cosmos3",
            "flux",
            "qwen-image",
            "z-image",
            "sdxl",
            "handoff",
            "dense",
            "transformers",
            "awq",
            "experts",
            "recurrent",
            "voice",
            "tts",
        ),
        {"small", "settings", "rounds"},
    ),
    "worker": Suite((), _TEXT | {"dtype", "device", "rounds"}),
}
SKIPPABLE_PEERS = {
    "image": ("diffusers", "enforce_eager"),
    "text": ("llama.cpp", "transformers"),
    "tts": ("float32", "bfloat16"),  # qwen-tts runs in each
}
SUITE_DEFAULTS: dict[str, dict[str, Any]] = {
    "replicas": {"rounds": 2, "clients": 4, "steps": 10, "tokens": 32},  # each replica has only one core
    "gpu": {"rounds": 3},  # so that each part takes less than five minutes
    "interference": {"rounds": 3},
    "int4": {"dtype": "bfloat16"},  # llama.cpp's keys and values have 16 bits too
    "tts": {"rounds": 3, "dtype": "bfloat16", "clients": 8, "tokens": 50},
    "host": {"clients": 256, "tokens": 256},
    "transcription": {"rounds": 3, "clients": 8, "dtype": "bfloat16"},  # the dtype is only for the machine's peak
    "map": {"rounds": 3, "tokens": 8},
    "batch": {"rounds": 3, "tokens": 8},
}
_COUNTS = {
    "rounds": "timed rounds, whose median counts",
    "clients": "requests at once",
    "size": "an image's side",
    "steps": "denoising steps",
    "tokens": "tokens in, and tokens out; in the tts suite, audio frames",
    "prompts": "prompts in a round of the map and batch suites",
}


def _parser() -> argparse.ArgumentParser:
    parts = "; ".join(f"{name}: {', '.join(suite.parts)}" for name, suite in SUITES.items() if suite.parts)
    skippable = "; ".join(f"{name}: {', '.join(peers)}" for name, peers in SKIPPABLE_PEERS.items())
    parser = argparse.ArgumentParser(prog="omni bench", argument_default=argparse.SUPPRESS)
    parser.add_argument("suite", nargs="?", choices=SUITES, default="worker", help="default: worker")
    parser.add_argument("--part", dest="parts", action="append", help=f"run only this part of a suite ({parts})")
    parser.add_argument("--model", help="a checkpoint in place of the suite's own")
    parser.add_argument("--device", choices=("cpu", "cuda"), help="for us and the peers (default: cpu)")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), help="for us and the peers (default: float32)")
    parser.add_argument("--set", dest="settings", action="append", metavar="KEY=VALUE", help="a setting of our server")
    parser.add_argument(
        "--small", action="store_true", help="run the gpu, transcription or tts suite in small sizes on a CPU"
    )
    parser.add_argument("--peer", metavar="OMNI", help="the omni command of another release, to run beside ours")
    parser.add_argument("--skip", action="append", metavar="PEER", help=f"leave out this peer ({skippable})")
    parser.add_argument("--plot", metavar="FILE", help="where the load suite saves its plot")
    count = integer(1, 10_000)
    count.__name__ = "count"  # for argparse's error message
    for name, meaning in _COUNTS.items():
        defaults = [f"default: {getattr(Options, name)}"]
        defaults += [f"{suite}: {values[name]}" for suite, values in SUITE_DEFAULTS.items() if name in values]
        parser.add_argument(f"--{name}", type=count, help=f"{meaning} ({'; '.join(defaults)})")
    return parser


def _parse(arguments: Sequence[str]) -> tuple[str, Options]:
    """Returns the suite's name and its options."""
    parser = _parser()
    given: dict[str, Any] = vars(parser.parse_args(arguments))
    name = given.pop("suite")
    suite = SUITES[name]
    parts = tuple(given.pop("parts", suite.parts))
    for option in sorted(given.keys() - suite.options):
        flag = "--set" if option == "settings" else f"--{option}"
        parser.error(f"{flag}: has no effect on the {name} suite")
    for part in sorted(set(parts) - set(suite.parts)):
        parser.error(f"--part: the {name} suite has {', '.join(suite.parts) or 'none'}, not {shown(part)}")
    skip = tuple(given.get("skip", ()))
    for peer in skip:
        if peer not in SKIPPABLE_PEERS[name]:
            parser.error(f"--skip: the {name} suite has {', '.join(SKIPPABLE_PEERS[name])}, not {shown(peer)}")
    given.update(settings=tuple(given.get("settings", ())), parts=parts, skip=skip)
    if name == "gpu" and not given.get("small"):
        given.update(device="cuda", dtype="bfloat16")
    values = SUITE_DEFAULTS.get(name, {}) | given
    return name, Options(**values)


def main(arguments: Sequence[str]) -> None:
    suite, options = _parse(arguments)
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if suite == "overhead":  # it runs stages in this process, so OpenMP must be set up as in a stage's process
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    from omni_backend.bench.reference import enable_torchvision

    enable_torchvision()
    from omni_backend.bench.machine import check_device, measure_machine

    check_device(options)
    try:
        figures = list(import_module(f"omni_backend.bench.{suite}").run(options))
    except Disagreement as error:
        raise StartError(str(error)) from None
    machine = measure_machine(options)
    print(f"{machine}; {options.dtype}; median of {options.rounds}\n\n{table(figures, machine)}\n")
    for figure in figures:
        if figure.kernels:
            print(f"{kernel_table(figure)}\n")
    report = {"machine": machine, "options": options, "figures": figures}
    print(json.dumps(report, default=dataclasses.asdict))
