import functools
import gc
import os
import signal

import pytest
import torch
from hypothesis import settings

from omni_backend.bench.reference import StockOmniGen, enable_torchvision, save_random_omnigen
from omni_backend.config.settings import DEFAULT_MODEL
from tests.support.namespaces import has_own_shared_memory, isolate_shared_memory

gc.disable()  # until the tests have been imported
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
HAS_TORCHVISION = enable_torchvision()
# A shell's background job ignores SIGINT, and so would the commands that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


# Some tests count all of /dev/shm. Two workers can run those only if each has its own, which takes root.
if "PYTEST_XDIST_WORKER" in os.environ:
    isolate_shared_memory()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "e2e":
            item.add_marker(pytest.mark.system)
        if group := worker_group(item):
            item.add_marker(pytest.mark.xdist_group(group))


def pytest_collection_finish():
    """The libraries' millions of objects all stay. Left to the collector, each pass over them takes half a second."""
    gc.freeze()
    gc.enable()


def pytest_runtest_setup():
    torch.set_flush_denormal(False)  # loading Piper turns it on in this thread, and hypothesis then refuses floats


def worker_group(item):
    """Tests that share a server or a module's fixture go to one worker, so that it is made once."""
    if item.path.parent.name in ("e2e", "launch") and not has_own_shared_memory():
        return "servers"
    if "full_server" in item.fixturenames:
        return "full_server"
    scopes = {fixture.scope for fixtures in item._fixtureinfo.name2fixturedefs.values() for fixture in fixtures}
    return item.path.stem if scopes & {"module", "class"} else None


@pytest.fixture(scope="session", autouse=True)
def own_data_home(tmp_path_factory):
    """Keeps the tests' servers from reading or changing the voices that the user has stored."""
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("data_home"))


@pytest.fixture(scope="session")
def vocabulary():
    """The checkpoint whose tokenizer the random checkpoints get."""
    return DEFAULT_MODEL


@pytest.fixture(scope="session")
def small_vocabulary(tmp_path_factory):
    """In its place, for tests that make many checkpoints. It loads far sooner, and needs no download."""
    from tests.support.text import save_small_tokenizer

    return save_small_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="session")
def omnigen_folder(tmp_path_factory, vocabulary):
    """Its RoPE turns long at 200 positions, so that small requests reach both variants."""
    from safetensors.torch import load_file, save_file

    folder = tmp_path_factory.mktemp("omnigen")
    save_random_omnigen(folder, width=64, layers=2, heads=4, short_rope_limit=200, vocabulary=vocabulary)
    # Freshly initialised attention is nearly uniform, and would hide a wrong position or mask.
    path = folder / "transformer/diffusion_pytorch_model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(path).items()}
    for name, weight in weights.items():
        if ".self_attn." in name:
            weight *= 3
        elif "layernorm" in name:
            weight += 0.2 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(len(name)))
    save_file(weights, path, {"format": "pt"})
    return folder


@pytest.fixture(scope="session")
def stock_omnigen(omnigen_folder):
    assert HAS_TORCHVISION, "the reference needs torchvision: run `make install`"
    return StockOmniGen(omnigen_folder)


@pytest.fixture(scope="session")
def smollm():
    from tests.support.text import Reference

    return Reference()


@pytest.fixture(scope="session")
def qwen_folder(tmp_path_factory, vocabulary):
    from tests.support.qwen import save_random_qwen

    return save_random_qwen(tmp_path_factory.mktemp("qwen"), vocabulary)


@pytest.fixture(scope="session")
def stock_qwen(qwen_folder):
    from tests.support.qwen import StockQwen

    return StockQwen(qwen_folder)


@pytest.fixture(scope="session")
def hear():
    """What transformers' Whisper hears in an audio file."""
    import io

    import soundfile
    import soxr
    from transformers import pipeline

    whisper = pipeline("automatic-speech-recognition", "openai/whisper-tiny")
    return lambda file: whisper(soxr.resample(*soundfile.read(io.BytesIO(file), dtype="float32"), 16000))["text"]


@pytest.fixture(scope="session")
def dit_folder(tmp_path_factory):
    from tests.families import dit

    return functools.cache(lambda name: dit.save(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def dit_adapter(tmp_path_factory, dit_folder):
    from tests.families import dit

    folder = tmp_path_factory.mktemp("adapters")
    return functools.cache(lambda name: dit.save_adapter(folder / f"{name}.safetensors", dit_folder(name)))


@pytest.fixture(scope="session")
def stock_tts():
    from omni_backend.bench.qwen_tts_reference import StockQwenTTS

    with StockQwenTTS() as stock:
        yield stock


@pytest.fixture(scope="session")
def tts_folders(tmp_path_factory, stock_tts):
    from tests.support.qwen3_tts import save_random_tts

    return save_random_tts(tmp_path_factory.mktemp("qwen3_tts"), stock_tts)
