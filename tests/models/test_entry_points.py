"""A family from another package."""

import json
import re
import sys
from pathlib import Path

import pytest

from omni_backend.config.pipeline_file import dump_pipeline, load_pipeline
from omni_backend.errors import StartError
from omni_backend.models import registry
from omni_backend.models.registry import open_pipeline
from tests.support.local import assert_nothing_leaks, local

PARROT = """
from omni_backend.kv.sequences import SequenceSpec
from omni_backend.messages import TextOutput
from omni_backend.scheduler.request import RequestSpec
from omni_backend.executor.result import Result
from omni_backend.runners.base import Runner, RunnerSpec


class Parrot(Runner):
    spec = RunnerSpec(kv_layers=(0,), kv_heads=1, head_dim=8, max_model_len=64)

    def prepare(self, add):
        return RequestSpec((SequenceSpec(tuple(add.query.prompt.encode())),), max_new_tokens=1), add.query.prompt

    def forward(self, batch, cache):
        return [prompt[::-1] for _, prompt in batch]

    def advance(self, task, output):
        return Result(0, done=True, output=TextOutput([0], output, len(task), "stop"))


def load(checkpoint, role, placement, config):
    return Parrot()
"""


def install(tmp_path, monkeypatch, entry_point, module=PARROT):
    (package := tmp_path / "site/omni_parrot-1.0.dist-info").mkdir(parents=True)
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: omni-parrot\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text(f"[omni_backend.families]\n{entry_point}\n")
    (package.parent / "omni_parrot.py").write_text(module)
    monkeypatch.syspath_prepend(package.parent)
    monkeypatch.delitem(sys.modules, "omni_parrot", raising=False)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "parrot"}))


def test_an_installed_package_adds_an_architecture(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "parrot"}))
    with pytest.raises(StartError, match="cannot serve the architecture 'parrot'"):
        local("text", tmp_path)
    install(tmp_path, monkeypatch, "text.parrot = omni_parrot")
    with local("text", tmp_path, "kv_cache_memory_bytes=1MiB") as pipeline:
        assert pipeline.submit("a red cat").last()["text_output"][0] == b"tac der a"
        assert_nothing_leaks(pipeline)
    with pytest.raises(StartError, match="load_format: the model of stage ar has no dummy weights"):
        local("text", tmp_path, "load_format=dummy")


def test_a_family_declares_its_own_stages_and_an_export_remembers_them(tmp_path, monkeypatch):
    stages = "{'read': Role.PREFILL, 'paint': Role.DENOISE}"
    declaration = "from omni_backend.config.roles import Role\nfrom omni_backend.runners.family import Family\n"
    declaration += f"FAMILY = Family(('parrot',), {{'image': 'omni_parrot'}}, {stages})"
    install(tmp_path, monkeypatch, "parrot = omni_parrot:FAMILY", declaration)
    pipeline = open_pipeline("image", str(tmp_path), ["stages.paint.max_num_seqs=3"])
    assert [(edge.source, edge.target, edge.type) for edge in pipeline.edges] == [("read", "paint", "kv")]
    (tmp_path / "p.yaml").write_text(dump_pipeline(pipeline))
    assert load_pipeline(str(tmp_path / "p.yaml")) == pipeline


def test_a_file_that_names_only_a_familys_own_stage_has_that_familys_kind(tmp_path, qwen_folder):
    (tmp_path / "p.yaml").write_text(f"model: {qwen_folder}\nstages: {{talker: {{chunk_size: 9}}}}")
    assert list(open_pipeline(str(tmp_path / "p.yaml")).stages) == ["thinker", "talker", "code2wav"]


@pytest.mark.parametrize(
    ("entry_point", "message"), [("parrot = omni_parrot:load", "is not a Family"), ("parrot = no_such", "did not load")]
)
def test_a_broken_entry_point_is_named(tmp_path, monkeypatch, entry_point, message):
    install(tmp_path, monkeypatch, entry_point)
    with pytest.raises(StartError, match=f"'parrot' .*{message}"):
        open_pipeline("text")


def test_nothing_outside_a_familys_folder_imports_it_but_the_benchmarks():
    """Other families may be built on the language models, as many are on Llama or Qwen, and on their image encoders."""
    package = Path(registry.__file__).parents[1]
    for path in package.rglob("*.py"):
        named = set(re.findall(r"omni_backend\.models\.(\w+)", path.read_text())) - {"registry", path.parent.name}
        allowed = {"causal_lm", "vision_lm"} if path.parent.parent.name == "models" else set()
        assert path.parent.name == "bench" or named <= allowed, path
