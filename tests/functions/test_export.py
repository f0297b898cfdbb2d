import pickle
import shutil

import msgspec
import pytest

from omni_backend.config.pipeline_file import load_pipeline
from omni_backend.errors import StartError
from omni_backend.functions import sources
from omni_backend.functions.declaration import signature_of_function
from omni_backend.launch.export import export
from omni_backend.launch.replica_spec import ReplicaSpec, source_of
from omni_backend.models.registry import open_pipeline

TAKEN = {
    "my_stages.py": """
import importlib, json
import helpers
from tools import sharpen
from loose.used import NAME
def f(text: str) -> str:
    import late
    return importlib.import_module("named").NAME
""",
    "helpers.py": "import deeper; names = [__file__, 'x.json', '/prompts', '.env', '.', '', '../outside', 'a' * 300]",
    "x.json": "{}",
    "prompts/a.txt": "",
    "deeper.py": "import helpers",
    "late.py": "name = 'notes.txt'",
    "named.py": "",
    "tools/__init__.py": "",
    "tools/sharpen.py": "from . import other",
    "tools/other.py": "import for_tools",
    "tools/data/words.txt": "words",
    "for_tools.py": "",
    "loose/used.py": "from .near import NAME",
    "loose/near.py": "NAME = 1",
}
LEFT = ["unused.py", "notes.txt", ".env", "tools/.token", "tools/__pycache__/a.pyc", "loose/unused.py", "json/a.json"]


@pytest.fixture
def pipeline(tmp_path):
    files = TAKEN | dict.fromkeys(LEFT, "") | {"p.yaml": "name: p\nstages: {s: {function: my_stages.f}}"}
    sources.write_source_files({name: text.encode() for name, text in files.items()}, tmp_path / "original")
    return open_pipeline(str(tmp_path / "original/p.yaml"), None, [])


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def test_an_export_has_what_the_module_imports_and_can_be_moved(pipeline, tmp_path):
    export([pipeline], tmp_path / "export")
    shutil.rmtree(tmp_path / "original")
    (tmp_path / "export").rename(tmp_path / "moved")
    assert files_in(tmp_path / "moved/p/1/functions") == TAKEN
    stage = load_pipeline(str(tmp_path / "moved/p/pipeline.yaml")).stages["s"]
    assert signature_of_function(stage) == pipeline.stages["s"].signature


def test_another_export_keeps_a_backup_of_what_it_replaces(pipeline, tmp_path):
    export([pipeline], tmp_path / "export")
    (tmp_path / "original/helpers.py").write_text("")
    export([pipeline], tmp_path / "export")
    files = files_in(tmp_path / "export/p/1/functions")
    assert (files["helpers.py"], files["helpers.py.1.bak"]) == ("", TAKEN["helpers.py"])
    assert "deeper.py" not in files and "deeper.py.1.bak" in files


def test_a_host_of_a_cluster_gets_the_modules(pipeline, tmp_path):
    spec = ReplicaSpec(msgspec.json.encode(pipeline), "s", 1, source_of(pipeline, pipeline, "s"), "cpu", b"")
    shutil.rmtree(tmp_path / "original")
    export([pickle.loads(pickle.dumps(spec)).on_this_host(tmp_path / "host")], tmp_path / "export", spec.replica)
    assert files_in(tmp_path / "export/p/1/functions") == TAKEN and (tmp_path / "export/p_s_1").is_dir()


def test_a_large_data_file_is_refused_only_where_it_would_be_copied(pipeline, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "MAX_BYTES", 1000)
    (tmp_path / "original/x.json").write_bytes(bytes(1000))
    with pytest.raises(StartError, match="keep weights outside"):
        export([pipeline], tmp_path / "export")
    export([pipeline], tmp_path / "export", copy_functions=False)
    stage = load_pipeline(str(tmp_path / "export/p/pipeline.yaml")).stages["s"]
    assert stage.function_folder == str(tmp_path / "original") and sources.source_digest(stage)


def test_a_package_with_too_much_data_is_refused(pipeline, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "MAX_BYTES", 1000)
    (tmp_path / "original/tools/weights.bin").write_bytes(bytes(1000))
    with pytest.raises(StartError, match=r"tools/weights\.bin; keep weights outside"):
        export([pipeline], tmp_path / "export")
