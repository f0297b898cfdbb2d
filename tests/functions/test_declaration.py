import functools
import sys
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Optional, TypeVar

import numpy as np
import psutil
import pytest
import torch
from numpy.typing import NDArray
from PIL import Image
from typing_extensions import TypeAliasType

from omni_backend.config.chat import Message
from omni_backend.config.settings import StageConfig
from omni_backend.config.signature import Signature
from omni_backend.functions import declaration
from omni_backend.functions.annotations import declaration_of
from omni_backend.functions.declaration import signature_of_function
from omni_backend.functions.media_types import Audio, Video

T = TypeVar("T")
Array = TypeAliasType("Array", NDArray[T], type_params=(T,))


@dataclass
class Rated:
    passed: bool
    score: float
    crop: "Image.Image | None"


class Pair(NamedTuple):
    first: str
    sound: Audio


def decorated(function):
    @functools.wraps(function)
    def wrapper(*arguments, **keywords):
        return function(*arguments, **keywords)

    return wrapper


def upscale(image: Image.Image, scale: int = 2, mode: Literal["a", "b"] = "a", gain=1.0) -> Image.Image: ...
def check(text: str | None = None, mask: Optional[Image.Image] = None, limit: int | None = None) -> bool: ...  # noqa: UP045
def rate(image: list[Image.Image], text: list[str | None], strict: bool = False) -> list[Rated | Exception]: ...
def store(audio: Audio, video: Video, tags: Sequence[str], score: float) -> None: ...
def embed(values: np.ndarray, ids: Array[np.int64]) -> NDArray[np.float32]: ...
def retrieve(text: str) -> list[dict[str, Any]]: ...
async def extend(messages: list[Message]) -> list[Message]: ...


@decorated
def words(text: "str") -> Iterator["str"]:
    yield text


class Speaker:
    def __init__(self, device, model, extra=1): ...

    async def __call__(self, text: str) -> AsyncIterator[Pair]:
        yield


class Network(torch.nn.Module):
    def __init__(self, device): ...

    @torch.no_grad()
    def forward(self, values: torch.Tensor) -> torch.Tensor: ...


class Static:
    @staticmethod
    def __call__(text: str) -> str: ...


@functools.lru_cache
def cached(text: str) -> str: ...


SIGNATURES = {
    Network: Signature({"values": "tensor"}, {"tensor": "tensor"}, takes_device=True),
    Static: Signature({"text": "text"}, {"text": "text"}),
    cached: Signature({"text": "text"}, {"text": "text"}),
    upscale: Signature(
        {"image": "image"}, {"image": "image"}, {"scale": "integer", "mode": "string", "gain": "number"}
    ),
    check: Signature({"text": "optional text", "mask": "optional image"}, {"passed": "json"}, {"limit": "integer"}),
    rate: Signature(
        {"image": "image", "text": "optional text"},
        {"passed": "json", "score": "json", "crop": "optional image"},
        {"strict": "boolean"},
        batched=True,
    ),
    store: Signature({"audio": "audio", "video": "video", "tags": "json", "score": "json"}),
    embed: Signature({"values": "tensor", "ids": "INT64"}, {"tensor": "FP32"}),
    retrieve: Signature({"text": "text"}, {"json": "json"}),
    extend: Signature({"messages": "messages"}, {"messages": "messages"}),
    words: Signature({"text": "text"}, {"text": "streamed text"}),
    Speaker: Signature({"text": "text"}, {"first": "streamed text", "sound": "streamed audio"}, takes_device=True),
}


@pytest.mark.parametrize("target", SIGNATURES, ids=lambda target: target.__name__)
def test_the_annotations_are_the_declaration(target):
    assert declaration_of(target).signature == SIGNATURES[target]
    assert declaration_of(target).is_async == (target in (extend, Speaker))


def no_annotation(text) -> str: ...
def no_result(text: str): ...
def variadic(*texts: str) -> str: ...
def mixed(text: str, documents: list[str]) -> str: ...
def one_for_all(text: list[str]) -> str: ...
def several_images(text: str) -> list[Image.Image]: ...
def module(image: Image) -> str: ...
def anything(value: Any) -> str: ...
def undefined(value: "Missing") -> str: ...  # noqa: F821


def untyped_generator(text: str) -> str:
    yield text


def batched_generator(text: list[str]) -> Iterator[str]:
    yield text


class NotCalled: ...


class Demanding:
    def __init__(self, path): ...
    def __call__(self, text: str) -> str: ...


CAUSES = {
    no_annotation: "text has no annotation",
    no_result: "no return annotation",
    variadic: "keyword arguments",
    mixed: "documents is a list.*and text is not",
    one_for_all: r"must return list\[",
    several_images: r"its result has the type list\[PIL.Image.Image\]",
    module: "write Image.Image",
    anything: "value has the type Any",
    undefined: "annotation of value cannot be evaluated.*Missing",
    untyped_generator: "it is a generator",
    batched_generator: "a generator serves one request",
    NotCalled: "no method __call__",
    Demanding: "only device and model, and not path",
}


@pytest.mark.parametrize("target", CAUSES, ids=lambda target: target.__name__)
def test_a_wrong_function_is_refused_with_the_cause(target):
    with pytest.raises(ValueError, match=CAUSES[target]):
        declaration_of(target)


def signature_in(folder, source, module="my_stages"):
    (folder / f"{module}.py").write_text(source)
    return signature_of_function(StageConfig(function=f"{module}.f", function_folder=str(folder)))


def test_inspecting_leaves_nothing_behind_and_sees_an_edit(tmp_path):
    source = "from __future__ import annotations\nprint('loading')\ndef f(text: str) -> {}: ...\n"
    assert signature_in(tmp_path, source.format("str")).outputs == {"text": "text"}
    assert signature_in(tmp_path, source.format("int")).outputs == {"json": "json"}
    assert "my_stages" not in sys.modules
    assert [path.name for path in tmp_path.iterdir()] == ["my_stages.py"]


@pytest.mark.parametrize(
    ("module", "source", "cause"),
    [
        ("my_stages", "\nimport absent", r"cannot import my_stages.f: ModuleNotFoundError.*my_stages.py, line 2"),
        ("my_stages", "import os; os._exit(7)", "ended its process, with the status 7"),
        ("my_stages", "class f:\n def __init__(s, model): ...\n def __call__(s) -> str: ...", "requires model"),
        ("types", "def f() -> str: ...", "rename it"),
    ],
    ids=["import", "exit", "model", "name"],
)
def test_a_wrong_module_is_refused_with_the_cause(tmp_path, module, source, cause):
    with pytest.raises(ValueError, match=cause):
        signature_in(tmp_path, source, module)


def test_an_import_that_hangs_is_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(declaration, "IMPORT_SECONDS", 0.5)
    before = psutil.Process().children()
    with pytest.raises(ValueError, match="has not ended"):
        signature_in(tmp_path, "import time; time.sleep(1000)")
    assert psutil.Process().children() == before
