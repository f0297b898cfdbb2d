"""A family from another package."""

import json

import pytest

from omni_backend.errors import StartError
from tests.support.local import assert_nothing_leaks, local

PARROT = """
from omni_backend.kv.rows import RowSpec
from omni_backend.messages import Token
from omni_backend.scheduler.request import Job
from omni_backend.worker.result import Result
from omni_backend.worker.runner import Runner


class Parrot(Runner):
    layers, heads, head_dim, max_model_len = (0,), 1, 8, 64

    def prepare(self, add):
        return Job((RowSpec(tuple(add.query.prompt.encode())),), max_new_tokens=1), add.query.prompt

    def forward(self, batch, cache):
        return [prompt[::-1] for _, prompt in batch]

    def advance(self, task, output):
        return Result(0, done=True, output=Token(0, output, len(task), "stop"))


def load(checkpoint, role, placement, config):
    return Parrot()
"""


def test_an_installed_package_adds_an_architecture(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "parrot"}))
    with pytest.raises(StartError, match="cannot serve the architecture 'parrot'"):
        local("text", tmp_path)
    (package := tmp_path / "site/omni_parrot-1.0.dist-info").mkdir(parents=True)
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: omni-parrot\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text("[omni_backend.families]\ntext.parrot = omni_parrot\n")
    (package.parent / "omni_parrot.py").write_text(PARROT)
    monkeypatch.syspath_prepend(package.parent)
    with local("text", tmp_path, "kv_cache_memory_bytes=1MiB") as pipeline:
        assert pipeline.submit("a red cat").last()["text_output"][0] == b"tac der a"
        assert_nothing_leaks(pipeline)
