"""`omni bench`."""

import argparse
import dataclasses
import json
import os
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from omni_backend.bench.contest import Disagreement, kernel_table, table
from omni_backend.bench.options import Options
from omni_backend.config.fields import integer
from omni_backend.errors import StartError, shown

_IMAGE = {"model", "clients", "size", "steps"}
_TEXT = {"model", "clients", "tokens"}
_SERVER = {"dtype", "device", "settings", "rounds"}
_PEERS = {"peer", "skip"}
SKIPPABLE_PEERS = {"image": ("diffusers", "enforce_eager"), "text": ("llama.cpp", "transformers")}
# Each suite's parts, and the options that it honours.
SUITES = {
    "image": (("throughput", "latency", "mixed", "cosmos3", "flux", "qwen-image"), _SERVER | _IMAGE | _PEERS),
    "text": (("throughput", "latency", "adapter"), _SERVER | _TEXT | _PEERS),
    "speech": (("first", "callers"), _SERVER | {"model", "clients", "peer"}),
    "host": (("whole", "streamed", "gateway", "busy"), {"settings", "rounds", "clients", "tokens", "peer"}),
    "handoff": (("1", "16", "128", "1000"), {"rounds", "settings"}),
    "overhead": (("image", "text"), _SERVER | (_IMAGE | _TEXT) - {"model"}),
    "gateway": (("image", "text"), _SERVER | (_IMAGE | _TEXT) - {"model"}),
    "scheduler": ((), {"rounds"}),
    "load": ((), _SERVER | _IMAGE | {"plot"}),
    "overload": (("image", "text", "sketch"), _SERVER | (_IMAGE | _TEXT) - {"model"}),
    "interference": (
        ("parts", "schemas", "compiling", "image", "prompt", "tools", "grammar", "burst"),
        _SERVER | {"peer"},
    ),
    "scaling": (("prompt", "area", "concurrency", "idle"), _SERVER | (_IMAGE | _TEXT) - {"model"}),
    "replicas": (("scaling", "routing", "plan"), _SERVER - {"device"} | (_IMAGE | _TEXT) - {"model"}),
    "quality": (("quantization", "steps"), {"dtype", "device", "rounds", "size", "steps", "tokens"}),
    "gpu": (
        ("omnigen", "bagel", "cosmos3", "flux", "qwen-image", "z-image", "handoff", "dense", "experts", "voice"),
        {"small", "settings", "rounds"},
    ),
    "worker": ((), {"dtype", "device", "rounds", "clients", "tokens"}),
}
# A replica there has only one core, and each part of the gpu suite is to take under five minutes.
OWN_DEFAULTS: dict[str, dict[str, Any]] = {
    "replicas": {"rounds": 2, "clients": 4, "steps": 10, "tokens": 32},
    "gpu": {"rounds": 3},
    "interference": {"rounds": 3},
    "host": {"clients": 256, "tokens": 256},
}


def _parse(arguments: Sequence[str]) -> tuple[str, Options]:
    count = integer(1, 10_000)
    count.__name__ = "count"  # for argparse's error message
    parts = "; ".join(f"{suite}: {', '.join(names)}" for suite, (names, _) in SUITES.items() if names)
    parser = argparse.ArgumentParser(prog="omni bench", argument_default=argparse.SUPPRESS)
    parser.add_argument("suite", nargs="?", choices=SUITES, default="worker", help="default: worker")
    parser.add_argument("--part", dest="parts", action="append", help=f"run only this part of a suite ({parts})")
    parser.add_argument("--model", help="a checkpoint in place of the suite's own")
    parser.add_argument("--device", choices=("cpu", "cuda"), help="for us and the peers (default: cpu)")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), help="the same (default: float32)")
    parser.add_argument("--set", dest="settings", action="append", metavar="KEY=VALUE", help="a setting of our server")
    parser.add_argument("--small", action="store_true", help="run the gpu suite in small sizes on a CPU")
    parser.add_argument("--peer", metavar="OMNI", help="the omni command of another release, to run beside ours")
    skippable = "; ".join(f"{suite}: {', '.join(names)}" for suite, names in SKIPPABLE_PEERS.items())
    parser.add_argument("--skip", action="append", metavar="PEER", help=f"leave out this peer ({skippable})")
    parser.add_argument("--plot", metavar="FILE", help="where the load suite draws its plot")
    for name, meaning in (
        ("rounds", "timed rounds, whose median counts"),
        ("clients", "requests at once"),
        ("size", "an image's side"),
        ("steps", "denoising steps"),
        ("tokens", "tokens in, and tokens out"),
    ):
        own = "".join(f"; {suite}: {values[name]}" for suite, values in OWN_DEFAULTS.items() if name in values)
        parser.add_argument(f"--{name}", type=count, help=f"{meaning} (default: {getattr(Options, name)}{own})")
    given: dict[str, Any] = vars(parser.parse_args(arguments))
    suite = given.pop("suite")
    chosen = tuple(given.pop("parts", ()))
    known, honoured = SUITES[suite]
    for name in sorted(given.keys() - honoured):
        parser.error(f"--{name.removesuffix('tings')}: has no effect on the {suite} suite")
    for part in sorted(set(chosen) - set(known)):
        parser.error(f"--part: the {suite} suite has {', '.join(known) or 'none'}, not {shown(part)}")
    skip = tuple(given.get("skip", ()))
    for peer in skip:
        if peer not in SKIPPABLE_PEERS[suite]:
            parser.error(f"--skip: the {suite} suite has {', '.join(SKIPPABLE_PEERS[suite])}, not {shown(peer)}")
    given.update(settings=tuple(given.get("settings", ())), parts=chosen or known, skip=skip)
    if suite == "gpu" and not given.get("small"):
        given.update(device="cuda", dtype="bfloat16")
    return suite, Options(**OWN_DEFAULTS.get(suite, {}) | given)


def main(arguments: Sequence[str]) -> None:
    suite, options = _parse(arguments)
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if suite == "overhead":  # as in a stage's process
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    if suite != "worker":  # which needs only torch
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
