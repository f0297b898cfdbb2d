"""A talker that reads text and its codec divide a CPU's cores between them."""

import pytest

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
