"""Qwen3-TTS gives the results of `qwen-tts` on the GPU's path too."""

from dataclasses import replace

import pytest

from tests.cuda.conftest import SIMULATED
from tests.cuda.on_gpu import on_gpu, replays, watch_waits
from tests.cuda.test_memory import with_budgets
from tests.support.qwen3_tts import ASKS, assert_same_samples
from tests.support.sound import samples_of, sounds_in

pytestmark = pytest.mark.timeout(900)

SMALL = ("kv_cache_memory_bytes=2MiB", "max_model_len=128", "max_num_seqs=2", "max_num_batched_tokens=32")


@pytest.mark.parametrize(
    "names",
    [
        ("clone, long text", "x-vector"),
        pytest.param(("instructed", "streaming"), marks=pytest.mark.long),
        pytest.param(("design", "design, streaming"), marks=pytest.mark.long),
    ],
    ids=lambda names: names[0],
)
def test_a_batch_equals_the_reference_and_waits_once_in_a_step(tts_folders, stock_tts, monkeypatch, names):
    asks = [replace(ASKS[name], frames=3 + index) for index, name in enumerate(names)]
    steps = watch_waits(monkeypatch)
    with on_gpu("speech", tts_folders[asks[0].checkpoint], *SMALL) as pipeline:
        for ask, responses in zip(asks, [ask.submit(pipeline) for ask in asks], strict=True):
            assert_same_samples(samples_of(*sounds_in(responses)), ask.stock(stock_tts, tts_folders)[1])
        assert replays(pipeline, "talker")
    if SIMULATED:
        assert {len(waits) for waits in steps} == {1}


@pytest.mark.long
@pytest.mark.simulated
def test_encoding_the_longest_recordings_keeps_within_the_budget(tts_folders):
    settings = ["max_model_len=512", "max_num_batched_tokens=128", "max_num_seqs=4"]
    with with_budgets("speech", tts_folders["base"], *settings) as pipeline:
        asks = [replace(ASKS["x-vector"], clone=(30, seed), frames=2) for seed in range(3)]
        for responses in [ask.submit(pipeline) for ask in asks]:
            responses.last()
