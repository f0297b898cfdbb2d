"""Every family gives the CPU's results on the GPU's path. The tests in tests/models hold the CPU's to the references.

CI runs a fixed sample, which has every family and every feature. `make long` runs the whole matrix.
"""

import functools

import numpy as np
import pytest
import torch

from tests.cuda.conftest import SIMULATED
from tests.cuda.on_gpu import on_gpu, replays, watch_waits
from tests.cuda.scenarios import SCENARIOS
from tests.families import dit
from tests.support.local import local

pytestmark = pytest.mark.timeout(900)

BFLOAT16 = "dtype=bfloat16"
SECOND_GPU = "devices=1"
EAGER = "enforce_eager=true"  # plain torch on the GPU, without kernels or graphs
OFFLOAD = "cpu_offload=true"
FP8 = "dtype=bfloat16 quantization=fp8"
THREE_STAGES = " ".join([*dit.THREE, "kv_cache_memory_bytes=4MiB"])


def ranks(kind, stage=None):
    """Splits a stage in two, with its first rank on the second GPU."""
    prefix = f"stages.{stage}." if stage else ""
    return f"{prefix}{kind}_parallel_size=2 {prefix}devices=1,0"


# Each is a scenario, and the settings that only the GPU's run has.
SAMPLE = [
    ("llama", ""),
    ("qwen2, some layers sliding", SECOND_GPU),
    ("qwen3_moe", ranks("tensor")),
    ("phi3, partial rope", EAGER),
    ("qwen3", FP8),
    ("fp8 block-wise experts", ""),
    ("fp8 by channel", BFLOAT16),
    ("awq", BFLOAT16),
    ("gptq_desc_act", ranks("tensor")),
    ("mxfp4", ""),
    ("sampling", ""),
    ("text-split", "stages.decode.devices=1"),
    ("adapters", ""),
    ("qwen3-vl", ""),
    ("gemma3", ""),
    ("gpt-oss", ""),
    ("omnigen", f"{BFLOAT16} {SECOND_GPU}"),
    ("bagel", ""),
    ("bagel edit", EAGER),
    ("hunyuan_image3", ""),
    ("hunyuan_image3 edit", EAGER),
    ("sensenova", ""),
    ("sensenova edit", EAGER),
    ("cosmos3", ""),
    ("flux", f"{OFFLOAD} {SECOND_GPU}"),
    ("klein", EAGER),
    ("qwen", FP8),
    ("qwen-edit", ""),
    ("z-image", f"{BFLOAT16} {THREE_STAGES}"),
    ("wan22-image", ranks("sequence")),
    ("whole sdxl", SECOND_GPU),
    ("qwen3-omni", ""),
]
MATRIX = [(name, settings) for name in SCENARIOS for settings in ("", BFLOAT16)]
MATRIX += [(name, OFFLOAD) for name in ("flux", "klein", "qwen", "z-image", "wan", "wan22-image")]
MATRIX += [(name, FP8) for name in ("omnigen", "cosmos3", "flux", "klein", "z-image", "wan")]
MATRIX += [(name, ranks(dit.SPLITS[name])) for name in dit.BUILDERS]
MATRIX += [(name, EAGER) for name in ("omnigen", "bagel", "hunyuan_image3", "sensenova", "cosmos3")]
MATRIX += [("qwen3", ranks(kind)) for kind in ("tensor", "sequence", "pipeline")]
MATRIX += [("omnigen", ranks(kind, "diffusion")) for kind in ("tensor", "cfg", "sequence", "pipeline")]
MATRIX += [
    ("bagel", ranks("sequence", "ar")),
    ("bagel", ranks("tensor", "diffusion")),
    ("hunyuan_image3", ranks("expert", "diffusion")),
    ("fp8 blocks that ranks cut", ranks("tensor")),
    ("gpt-oss", ranks("expert")),
    ("gpt-oss", FP8),
    ("mxfp4", ranks("tensor")),
    ("mxfp4", EAGER),
    ("gptq_desc_act", EAGER),
    ("a fixed adapter", ranks("tensor")),
    ("qwen3-omni", SECOND_GPU),
    ("qwen3-omni", ranks("tensor", "talker")),
]
CASES = SAMPLE + [pytest.param(*case, marks=pytest.mark.long) for case in MATRIX if case not in SAMPLE]

WAIT_FOR_THE_STEP = "worker/worker.py:collect"
# Beside that one, the host may wait only inside these functions.
OTHER_WAITS = {
    # Once for each request: its prompt's or its images' encoders, which are their libraries' own.
    "runners/dit/stages.py:_begin",
    "runners/dit/encoder.py:encode",
    "runners/dit/tensor_pages.py:serialize",
    "runners/prefill.py:_span_embeddings",
    "models/vision_lm/encoders.py:encode",
    "models/gemma3/encoder.py:encode",
    "models/qwen3_omni/thinker.py:_encode",
    "models/qwen3_omni/thinker.py:_embed",
    # Once for each layout of a diffusion transformer's small steps: torch waits before it captures a graph.
    "runners/graphs.py:_capture",
    # Only without kernels: which experts in 4 or 8 bits have tokens, so that only those are dequantized.
    "ops/experts.py:_multiply_one_by_one",
    # The noise scheduler, when the step is over and no other has been launched.
    "runners/diffusion.py:advance",
    # Only for a request that asks for it: whether to reuse a step, and the token that a grammar's next mask needs.
    "runners/step_cache.py:holds_for",
    "sampling/sampler.py:on_host",
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory, vocabulary):
    @functools.cache
    def save(name):
        folder = tmp_path_factory.mktemp("checkpoint")
        SCENARIOS[name].save(folder, vocabulary)
        return folder

    return save


def for_this_machine(settings):
    """With only one GPU, a case runs on that one and without ranks."""
    if torch.cuda.device_count() > 1:
        return settings
    return [setting for setting in settings if "devices=" not in setting and "_parallel_size=" not in setting]


def assert_equal(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        if isinstance(ours, list):
            assert ours == theirs
        elif ours.dtype.kind == "i":
            assert dit.largest_error(ours, theirs) <= 1
        else:
            np.testing.assert_allclose(ours, theirs, atol=1e-3, rtol=0)


def assert_close_in_16_bits(found, expected):
    """Rounding moves every pixel and score a little, and may change a later token and all that follows from it."""
    ours, theirs = found[0], expected[0]
    if isinstance(ours, list):
        assert ours[0] == theirs[0]
    else:
        assert np.abs(ours - theirs).mean() < theirs.std() / 8


@pytest.mark.parametrize(("name", "gpu_settings"), CASES)
def test_it_gives_the_cpus_results_and_waits_once_in_a_step(checkpoint, monkeypatch, name, gpu_settings):
    if "fp8" in gpu_settings and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no fp8")
    dit.small_edits(monkeypatch)
    scenario, folder = SCENARIOS[name], checkpoint(name)
    in_16_bits = BFLOAT16 in gpu_settings
    settings = [setting.format(folder) for setting in scenario.settings]
    if in_16_bits:  # in which a seed gives other noise
        settings.append(BFLOAT16)
    with local(scenario.kind, folder, *settings) as pipeline:
        expected = scenario.ask(pipeline)

    steps = watch_waits(monkeypatch)
    with on_gpu(scenario.kind, folder, *settings, *for_this_machine(gpu_settings.split())) as pipeline:
        found = scenario.ask(pipeline)
        if EAGER not in gpu_settings:
            assert all(replays(pipeline, stage) for stage in scenario.graphs)
    if in_16_bits:
        assert_close_in_16_bits(found, expected)
    else:
        assert_equal(found, expected)
    if SIMULATED:
        assert steps
        for waits in steps:
            assert [functions[0] for functions in waits if OTHER_WAITS.isdisjoint(functions)] == [WAIT_FOR_THE_STEP]
