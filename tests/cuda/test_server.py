"""The GPU's path through the real server and the real NIXL."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

from omni_backend.config.settings import DEFAULT_MODEL
from tests.cuda.conftest import SIMULATED
from tests.cuda.on_gpu import needs_download
from tests.e2e.test_omnigen import CASES
from tests.simulated_cuda.state import FAULT_PREFIX
from tests.support.pictures import judge, largest_error
from tests.support.recovery import EXPLICIT, export_with_neighbour, reload
from tests.support.server import Served, eventually
from tests.support.text import Reference, save_random_model, words

pytestmark = pytest.mark.timeout(900)


@contextmanager
def serving(*arguments, **options):
    with Served(*arguments, **options) as server:
        yield server
        server.assert_nothing_leaks()
        assert server.metric("omni_stage_info", device="cuda:0", kernels="triton") == 2
        assert FAULT_PREFIX not in server.log


def flags(*settings):
    return [f"--set={setting}" for setting in ("devices=0", *settings)]


def test_a_red_circle_on_the_left():
    needs_download(DEFAULT_MODEL)
    # On a real GPU it runs with the default settings.
    smaller = ["kv_cache_memory_bytes=8MiB", "max_model_len=96", "max_num_batched_tokens=128"] if SIMULATED else []
    with serving(*flags(*smaller)) as server:
        (image,) = server.client.image("a red circle on the left", seed=1).images
    assert judge(image) == ("red", "circle", "left")


FEW = ["empty", "an input image"]


@pytest.mark.parametrize("names", [FEW, pytest.param(list(CASES), marks=pytest.mark.long)], ids=["few", "all"])
def test_omnigen_equals_diffusers_alone_on_a_prefix_hit_and_in_a_mixed_batch(omnigen_folder, stock_omnigen, names):
    expected = {name: stock_omnigen(CASES[name][0], seed=1, **CASES[name][1]) for name in names}
    settings = flags(
        "dtype=float32",
        "kv_cache_memory_bytes=16MiB",
        "max_model_len=1024",
        "max_num_batched_tokens=512",
        "stages.diffusion.admission_wait_ms=1000",
    )
    with serving("--model", omnigen_folder, *settings) as server:

        def ask(name):
            prompt, options = CASES[name]
            result = server.client.image(prompt, seed=1, cache_salt=name, **options)
            assert max(largest_error(*pair) for pair in zip(result.images, expected[name], strict=True)) <= 2, name
            return result.stats["stages"]

        for name in names:
            cold = ask(name)
            assert "n" in CASES[name][1] or cold["ar"]["cached_tokens"] == 0  # those of `n` find each other's pages
        with ThreadPoolExecutor(len(names)) as pool:
            for stages in pool.map(ask, names):
                assert stages["ar"]["cached_tokens"] and stages["diffusion"]["cached_tokens"]
        requests_in_steps = server.metric("omni_batch_size_sum", stage="diffusion")
        assert requests_in_steps > server.metric("omni_batch_size_count", stage="diffusion")


@pytest.mark.long
def test_a_killed_or_reloaded_producer_s_memory_comes_back(tmp_path, vocabulary, request):
    """The pools fill the GPU, so a successor cannot start while the consumer still maps the old producer's pool.

    Only a real GPU can show that. The simulated device sees no other process's memory.
    """
    if SIMULATED:
        request.getfixturevalue("set_hardware")(memory_bytes=3 << 30)
    model = save_random_model(tmp_path / "model", "llama", vocabulary)
    settings = flags("block_size=256", "max_num_seqs=2", "max_num_batched_tokens=64")
    repository = export_with_neighbour(tmp_path / "models", "text-split", "--model", model, *settings)
    expected = Reference(model).text(words(40), 3)

    def hand_over_and_measure(salt):
        """Returns the producer's pages, and the GPU's free bytes."""
        assert server.client.text(words(40), max_tokens=3, temperature=0, cache_salt=salt).text == expected
        return server.metric("omni_kv_pages", stage="prefill"), torch.cuda.mem_get_info(0)[0]

    def kill():
        killed = server.signal("text_prefill worker")
        eventually(lambda: (new := server.processes().get("text_prefill worker")) and new.pid != killed, 60)

    with Served("--model-repository", repository, *EXPLICIT, plain=True, name="text") as server:
        pages, free = hand_over_and_measure("first")
        for salt, replace_producer in (
            ("killed", kill),
            ("reloaded", lambda: reload(server, repository, "text_prefill")),
        ):
            replace_producer()
            eventually(server.healthy, 120)
            pages_now, free_now = hand_over_and_measure(salt)
            print(f"{salt}: {pages_now:.0f} pages of {pages:.0f}, and {free_now >> 20} MiB free of {free >> 20}")
            assert pages_now >= 0.99 * pages
            assert free_now >= free - (1 << 30)
        assert FAULT_PREFIX not in server.log
