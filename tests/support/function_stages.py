"""Stages that pass their text on, unless it tells one of them to misbehave, as in `plain hang 7`.

Each call leaves a line in the file that CALLS_LOG names: the stage, the worker's pid, and the texts.
"""

from __future__ import annotations

import asyncio
import ctypes
import itertools
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import omni_backend


def note(stage, *texts):
    with open(os.environ["CALLS_LOG"], "a") as file:
        file.write(f"{stage}|{os.getpid()}|{'|'.join(texts)}\n")


def obey(stage, text):
    match text.split():
        case [name, "hang", *_] if name == stage:
            child = subprocess.Popen(["sleep", "1000"])
            note("child", str(child.pid))
            child.wait()
        case [name, "hold", *_] if name == stage:
            ctypes.PyDLL(None).sleep(1000)  # keeps the GIL
        case [name, "sleep", seconds, *_] if name == stage:
            time.sleep(float(seconds))
        case [name, "crash", *_] if name == stage:
            os._exit(9)
        case [name, "raise", *_] if name == stage:
            raise KeyError("a secret")
        case [name, "exit", *_] if name == stage:
            sys.exit(3)
        case [name, "refuse", *_] if name == stage:
            raise omni_backend.InvalidRequest("not this one")
        case [name, "number", *_] if name == stage:
            return 5
        case [name, "torch"] if name == stage:
            return str("torch" in sys.modules)
    return text


class Plain:
    """Gives a wrong answer if two calls overlap."""

    def __init__(self, device, model):
        note("built", device, model)

    def __call__(self, text: str, times: int = 1) -> str:
        note("plain", text)
        self.answer = obey("plain", text)
        time.sleep(0.002)
        return self.answer * times


def batched(text: list[str]) -> list[str | Exception]:
    note("batched", *text)
    return [omni_backend.InvalidRequest("one of many") if "element" in each else obey("batched", each) for each in text]


async def awaited(text: str) -> str:
    note("awaited", text)
    if text.startswith("awaited wait"):
        try:
            await asyncio.sleep(float(text.split()[2]))
        except asyncio.CancelledError:
            note("cancelled", text)
            raise
    if text == "awaited thread":
        await asyncio.to_thread(time.sleep, 1000)
    return obey("awaited", text)


def words(text: str) -> Iterator[str]:
    note("words", text)
    try:
        if text.startswith("words count"):
            for number in range(int(text.split()[2])):
                yield f"{number} "
                time.sleep(0.05)
        elif text == "words once":  # yields and dies, and yields nothing when it runs again
            mark = Path(os.environ["CALLS_LOG"]).with_name("yielded")
            if not mark.exists():
                mark.touch()
                yield "from the first attempt"
                os._exit(9)
        elif text == "words endless":
            yield from itertools.repeat("word ")
        else:
            yield text
    finally:
        note("closed", text)
