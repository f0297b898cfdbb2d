"""Defines the parts of `make gpu`: what each one runs, and what the report shows of it."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

from tools.gpu_check.process import Outcome
from tools.gpu_check.report import quoted, table

OMNI = [sys.executable, "-m", "omni_backend.launch"]
MAX_SHOWN_FAILURES = 5  # for each part


@dataclass(frozen=True)
class Setup:
    scratch: Path  # an empty folder for one part
    small: bool


@dataclass(frozen=True)
class Part(ABC):
    purpose: str
    max_minutes: float = field(default=5, kw_only=True)  # so that a part that hangs leaves time for the others
    environment: Mapping[str, str] = field(default_factory=dict, kw_only=True)

    @abstractmethod
    def command(self, setup: Setup) -> list[str]: ...

    @abstractmethod
    def details(self, setup: Setup, outcome: Outcome) -> str:
        """Returns the part's section of the report."""


@dataclass(frozen=True)
class Doctor(Part):
    def command(self, setup: Setup) -> list[str]:
        # The configs are written by the part's own process, so that a failed import fails only this part.
        program = (
            "import pathlib, sys; from omni_backend.bench import published; from omni_backend.launch import cli; "
            f"published.qwen3_8b(pathlib.Path(sys.argv[-1]), small={setup.small}); cli.main()"
        )
        return [sys.executable, "-c", program, "doctor", "text-split", "--model", str(setup.scratch)]

    def details(self, setup: Setup, outcome: Outcome) -> str:
        return quoted(outcome.stdout if outcome.passed else outcome.stdout + outcome.stderr)


@dataclass(frozen=True)
class Tests(Part):
    """Runs some of the tests in tests/cuda. Without a GPU they run on the simulated device."""

    selection: tuple[str, ...]  # pytest's arguments

    def command(self, setup: Setup) -> list[str]:
        options = ["--tb=short", "--continue-on-collection-errors", f"--junitxml={setup.scratch}/results.xml"]
        options += ["--override-ini=junit_logging=system-out", "-p", "no:cacheprovider"]
        return [sys.executable, "-m", "pytest", *options, *self.selection]

    def details(self, setup: Setup, outcome: Outcome) -> str:
        try:
            cases = ElementTree.parse(setup.scratch / "results.xml").iter("testcase")
        except (OSError, ElementTree.ParseError):  # pytest has crashed or been killed
            return quoted(outcome.stdout + outcome.stderr)
        rows = []
        failures = []
        for case in cases:
            name = case.get("name")
            if name is None:  # this test was interrupted
                continue
            failure = next((each for each in case if each.tag in ("failure", "error")), None)
            skipped = case.find("skipped")
            if failure is not None:
                result = "FAILED"
                printed = quoted(case.findtext("system-out", ""))  # such as a server's log
                failures.append(f"`{name}` failed:\n\n{quoted(failure.text or '')}\n\n{printed}")
            elif skipped is not None:
                result = f"skipped: {skipped.get('message')}"
            else:
                result = "passed"
            rows.append((f"`{name}`", result, f"{float(case.get('time', 0)):.1f}"))
        return "\n\n".join([table(("Check", "Result", "Seconds"), rows), *failures[:MAX_SHOWN_FAILURES]])


@dataclass(frozen=True)
class Benchmark(Part):
    """Runs one part of `omni bench gpu`."""

    name: str

    def command(self, setup: Setup) -> list[str]:
        size = ["--small", "--rounds=1"] if setup.small else []
        return [*OMNI, "bench", "gpu", f"--part={self.name}", *size]

    def details(self, setup: Setup, outcome: Outcome) -> str:
        if not outcome.passed:
            return quoted(outcome.stderr)  # it has the results of the rounds that did finish
        markdown, _, _ = outcome.stdout.strip().rpartition("\n")  # the last line repeats the figures as JSON
        return markdown.strip()


def _files(*names: str) -> tuple[str, ...]:
    return tuple(f"tests/cuda/test_{name}.py" for name in names)


def _benchmark(name: str, target: str) -> Benchmark:
    return Benchmark(f"The target on an H100 is {target}.", name)


# From the most important to the least.
PARTS: dict[str, Part] = {
    "doctor": Doctor("The devices, Triton, each kernel at an 8B model's shapes, and NIXL's rate.", max_minutes=3),
    "image": Tests("Prompt to image through the real server, against diffusers.", _files("server")),
    "sharing": Tests(
        "Two stages share one copy of the weights, which cannot be written, and outlasts a worker and the holder.",
        (*_files("shared_weights"), "-m", "not simulated"),
    ),
    "omnigen": _benchmark("omnigen", "125 ms"),
    "dense": _benchmark("dense", "6.0 ms for one client, and 11 ms for 64"),
    "restart": Tests(
        "A producer is killed and then reloaded, and its memory must come back.",
        (*_files("server"), "-m", "long", "-k", "producer"),
    ),
    "handoff": _benchmark("handoff", "3 ms"),
    "flux": _benchmark("flux", "130 ms"),
    "families": Tests(
        "Every family and feature, against the CPU.",
        _files("families", "whisper", "transformers_backend_gpu", "video_input", "embedding", "diffusers_backend_gpu"),
        max_minutes=8,
    ),
    "blocks": Tests(
        "The blocks in each dtype, graphs, overlap, the published shapes, and errors at the start.",
        _files("blocks", "graphs", "dit_steps", "overlap", "talker", "window_pages", "qwen3_5", "start"),
        max_minutes=8,
    ),
    "speech": Tests(
        "The codec, Qwen3-TTS, Qwen3-ASR and Whisper's encoder, against the CPU or the reference.",
        _files("codec", "qwen3_tts", "qwen3_asr", "whisper_encoder"),
    ),
    "experts": _benchmark("experts", "12.5 ms"),
    "awq": Benchmark("An 8B model in 4 bits, with its share of the card's limit.", "awq"),
    "recurrent": Benchmark("Qwen3.5-9B, with its share of the card's limit.", "recurrent"),
    "transformers": Benchmark(
        "The transformers backend, whose token should take as long as in `dense`.", "transformers"
    ),
    "voice": _benchmark("voice", "120 ms, also for 32 callers"),
    "tts": _benchmark("tts", "15 ms to the first audio, and 1,300 audio seconds a second"),
    "qwen-image": _benchmark("qwen-image", "235 ms"),
    "bagel": _benchmark("bagel", "1.1 s"),
    "cosmos3": _benchmark("cosmos3", "0.70 s"),
    "z-image": _benchmark("z-image", "0.85 s"),
    "sdxl": Benchmark("The diffusers backend, whose step should take no longer than diffusers' own.", "sdxl"),
    "handoff-cached": Benchmark(
        "The handoff with UCX's cache of mapped pools, which we turn off. This shows what that costs.",
        "handoff",
        environment={"UCX_CUDA_IPC_CACHE": "y"},
    ),
    "features": Tests("A sample of the families with pairs of features.", _files("features"), max_minutes=8),
    "kernels": Tests(
        "Each kernel on random shapes, against its plain op.",
        _files("attention", "kernels", "recurrent_kernels", "weight_kernels", "grouped_kernels", "sampler"),
        max_minutes=15,
    ),
}
