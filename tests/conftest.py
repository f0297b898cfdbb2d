import functools
import os

import pytest
import torch
from hypothesis import settings

from omni_backend.bench.reference import StockOmniGen, enable_torchvision, save_random_omnigen

if not torch.cuda.is_available():  # before anything imports Triton's language; the servers inherit it
    os.environ["TRITON_INTERPRET"] = "1"
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
HAS_TORCHVISION = enable_torchvision()

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that start a server stay in one worker, since some count all of /dev/shm."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group("servers" if item.path.parent.name in ("e2e", "launch") else "others"))


@pytest.fixture(scope="session")
def omnigen_folder(tmp_path_factory):
    """Its RoPE turns long at 200 positions, so that small requests reach both variants."""
    from safetensors.torch import load_file, save_file

    assert HAS_TORCHVISION, "the reference needs torchvision: run `make install`"
    folder = tmp_path_factory.mktemp("omnigen")
    save_random_omnigen(folder, width=64, layers=2, heads=4, short_rope_limit=200)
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
    return StockOmniGen(omnigen_folder)


@pytest.fixture(scope="session")
def smollm():
    from tests.support.text import Reference

    return Reference()


@pytest.fixture(scope="session")
def qwen_folder(tmp_path_factory):
    from tests.support.qwen import save_random_qwen

    return save_random_qwen(tmp_path_factory.mktemp("qwen"))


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
