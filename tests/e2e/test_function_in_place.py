"""Two branches of functions, which `omni serve` runs from the folder that they were written in."""

import os

import numpy as np
import psutil
import pytest
import tritonclient.grpc

from tests.support.server import Served, eventually

PIPELINE = """
name: text
stages:
  left: {function: branches.left}
  right: {function: branches.right}
outputs: {text_output: right.text, length: left.json}
"""
MODULE = """
import asyncio, logging, multiprocessing, os, time
from pathlib import Path

HERE = Path(__file__).parent

async def left(text: str) -> int:
    if text == "hang":
        (HERE / "left started").touch()
        try:
            await asyncio.sleep(1000)
        finally:
            (HERE / "left cancelled").touch()
    return len(text)

def read(name):
    logging.warning("a child reads %s", name)
    return (HERE / f"{name}.txt").read_text()

def right(text: str) -> str:
    if text == "hang":
        (HERE / f"right.{os.getpid()}").touch()
        time.sleep(1000)
    print("right prints")
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(read, [text])
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("branches")
    for name, text in {"pipeline.yaml": PIPELINE, "branches.py": MODULE, "words.txt": "some words"}.items():
        (folder / name).write_text(text)
    with Served(os.path.relpath(folder / "pipeline.yaml"), name="text") as served:
        served.folder = folder
        yield served


def test_a_function_may_read_beside_its_module_print_and_fork(server):
    result = server.client.text("words")
    assert (result.text, result.outputs) == ("some words", {"length": 5})
    eventually(lambda: "right prints" in server.log and "a child reads words" in server.log)


def test_a_cancel_stops_every_branch(server):
    tensor = tritonclient.grpc.InferInput("text_input", [1], "BYTES")
    tensor.set_data_from_numpy(np.array(["hang"], dtype=object))
    with tritonclient.grpc.InferenceServerClient(server.grpc.removeprefix("grpc://")) as client:
        call = client.async_infer("text", [tensor], callback=lambda result, error: None)
        eventually((server.folder / "left started").exists)
        [mark] = eventually(lambda: list(server.folder.glob("right.*")))
        call.cancel()
    eventually((server.folder / "left cancelled").exists)
    eventually(lambda: not psutil.pid_exists(int(mark.suffix[1:])), 30)
    assert server.client.text("words").text == "some words"
