"""A function's share of a GPU in the memory plan."""

import os

import pytest

from omni_backend.bench import published
from omni_backend.models.registry import open_pipeline
from omni_backend.worker.estimate import plan_pipelines
from omni_backend.worker.function_device import show_only
from tests.simulated_cuda.state import H100_BYTES
from tests.support.server import ROOT

pytestmark = pytest.mark.simulated


def test_a_functions_share_is_kept_from_the_pools(tmp_path, set_hardware):
    model = published.qwen3_8b(tmp_path)

    def plan(function):
        path = tmp_path / "p.yaml"
        stage = f"{{function_folder: {ROOT}/tests/support, function: function_stages.{function}}}"
        path.write_text(f"name: p\nmodel: {model}\nstages: {{ar: {{role: generate}}, own: {stage}}}")
        return plan_pipelines([open_pipeline(str(path), None, [])])

    set_hardware(gpus=1, memory_bytes=H100_BYTES)
    without = plan("words")
    assert list(without) == ["p_ar"]
    for function, share in (("Plain, model: m", 0.1), ("words, gpu_memory_utilization: 0.3", 0.3)):
        (ar,), (own,) = plan(function).values()
        assert (own.weights, own.pool) == (int(share * H100_BYTES), 0)
        assert ar.pool == pytest.approx(without["p_ar"][0].pool - own.budget, rel=1e-3)

    set_hardware(gpus=3, memory_bytes=H100_BYTES)
    found = plan('words, devices: "1,2", num_replicas: 2')
    assert [found[name][0].gpu for name in ("p_own", "p_own_1")] == [1, 2]


@pytest.mark.parametrize(("visible", "gpu", "shown"), [("", 1, "1"), ("4,6", 1, "6"), ("4,6", None, "")])
def test_a_function_sees_only_its_own_gpu(monkeypatch, visible, gpu, shown):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    show_only(gpu)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == shown
