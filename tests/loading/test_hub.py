import pytest

from omni_backend.config.pipeline_file import load_pipeline
from omni_backend.errors import StartError
from omni_backend.loading import hub
from omni_backend.loading.checkpoint import Checkpoint


@pytest.fixture
def heads(tmp_path, monkeypatch):
    """The revisions of a hub that stands in for the real one. The last is its newest."""
    heads = ["first"]

    def snapshot(model, revision=None, **patterns):
        assert "@" not in model
        return tmp_path / (revision or heads[-1])

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot)
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda model, name, revision: snapshot(model, revision) / name
    )
    return heads


def test_a_server_and_its_other_hosts_keep_the_revision_that_it_first_saw(heads, tmp_path_factory):
    def revision():
        return Checkpoint.locate("someone/adapter").folder.name

    here, there = (tmp_path_factory.mktemp("pins") for _ in range(2))
    with hub.pinning(here):
        assert revision() == "first"
        heads.append("second")
        assert revision() == "first"
    hub.write_pins(there, hub.read_pins(here))
    with hub.pinning(there):
        assert revision() == "first"
    assert revision() == "second"


def test_a_revision_is_that_of_one_model_and_is_pinned_apart(heads, tmp_path_factory):
    pipeline = load_pipeline("speech", "someone/model", ["revision=v1.0", "stages.asr.revision=refs/pr/2"])
    models = [pipeline.model_of(stage) for stage in pipeline.stages]
    assert models == ["openai/whisper-tiny@refs/pr/2", "someone/model@v1.0", "rhasspy/piper-voices"]
    with hub.pinning(tmp_path_factory.mktemp("pins")):
        assert [Checkpoint.locate(model).folder.name for model in ("someone/model", models[1])] == ["first", "v1.0"]


@pytest.mark.parametrize("key", ["revision", "stages.ar.revision"])
def test_a_folder_has_no_revision(tmp_path, key):
    with pytest.raises(StartError, match=f"{key}: .*is a folder"):
        load_pipeline("text", str(tmp_path), [f"{key}=main"])
