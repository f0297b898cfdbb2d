"""A talker that reads text and its codec divide a CPU's cores between them."""

import pytest

from omni_backend.host.child import CLUSTER_VARIABLE
from omni_backend.models.registry import open_pipeline
from omni_backend.worker import placement


@pytest.mark.parametrize(
    ("settings", "threads"),
    [([], [4, 4]), (["stages.talker.cpu_threads=6"], [6, 4]), (["stages.code2wav.num_replicas=2"], [4, 2])],
)
def test_each_takes_half_of_the_cores(tts_folders, monkeypatch, settings, threads):
    monkeypatch.setattr(placement, "cores", lambda: 8)
    pipeline = open_pipeline("speech", str(tts_folders["custom_voice"]), ["devices=cpu", *settings])
    assert [placement.choose_placement(pipeline, stage, None).threads for stage in ("talker", "code2wav")] == threads


def test_on_a_cluster_each_takes_all_cores_of_its_host(tts_folders, monkeypatch):
    monkeypatch.setattr(placement, "cores", lambda: 8)
    monkeypatch.setenv(CLUSTER_VARIABLE, "1")
    pipeline = open_pipeline("speech", str(tts_folders["custom_voice"]), ["devices=cpu"])
    assert [placement.choose_placement(pipeline, stage, None).threads for stage in ("talker", "code2wav")] == [8, 8]
